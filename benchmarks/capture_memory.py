"""The peak memory of the capture stage, at a number of shards of text and at ten times as many.

    python benchmarks/capture_memory.py SCRATCH_FOLDER [--shards 170]

A shard weighs 3 MB, as in a production run. So that a CPU can do it, the target is tiny, documents
are short, and the weight is padding that capture reads. Run it from the project's folder.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from dflash.tokens.shards import SHARD_DOCUMENTS, Document, shard_path, write_shard


def run(stage: str) -> float:
    """Gives the peak of its largest process, in MiB."""
    process = subprocess.Popen([sys.executable, "-m", f"dflash.{stage}", "mine.json"])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{stage} failed.")
    return usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description="Capture's peak memory at two sizes.")
    parser.add_argument("folder", type=Path, help="a new one; it needs 6 GB at the default size")
    parser.add_argument("--shards", type=int, default=170)
    options = parser.parse_args()
    shutil.copytree("config", options.folder / "config")
    os.chdir(options.folder)
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=2, **shape))
    for part in (model, tokenizer):
        part.save_pretrained("target")
    tokens, padding = np.arange(4, dtype=np.int32), " " * (3 * 2**20 // SHARD_DOCUMENTS)
    write_shard(
        Path("shard"), [Document(tokens, tokens > 0, conversation=padding)] * SHARD_DOCUMENTS
    )
    for shards in (options.shards, 10 * options.shards):
        data = {"self_prompts": shards * SHARD_DOCUMENTS}
        settings = {"target": {"model": "target"}, "data": data, "topology": {"gpus": 0}}
        Path("mine.json").write_text(json.dumps(settings))
        for stage in ("validate", "warmup", "prepare"):
            run(stage)
        keys = json.loads(Path("results/smollm2/stages/experiment.json").read_text())["keys"]
        (folder := Path(f"results/cache/generate-{keys['generate']}")).mkdir()
        for number in range(shards):
            shard_path(folder, number).hardlink_to("shard")
        run("generate")
        print(json.dumps({"shards": shards, "peak_mib": round(run("capture"))}), flush=True)
        shutil.rmtree(f"results/cache/capture-{keys['capture']}")


if __name__ == "__main__":
    main()
