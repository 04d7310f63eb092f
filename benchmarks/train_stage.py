"""Time the workflow's own train stage on the standard workload, reading real shards.

The target has Qwen3-8B's widths but only six layers, since the drafter's work depends on widths
alone. Needs about 30 GB in FOLDER, and goes on from what is there. Prints one line of JSON, to set
beside step.py's.

    python benchmarks/train_stage.py FOLDER [--until capture]
"""

import argparse
import json
import multiprocessing
import random
import shutil
import string
import subprocess
import sys
from pathlib import Path

import yaml

from dflash.training.metrics import read_metrics

ROOT = Path(__file__).resolve().parent.parent
ROWS, STEPS, SETTLED = 16, 30, 5


def set_up(folder: Path) -> None:
    """A target whose tokens are letters, and conversations of exactly the workload's lengths."""
    import workload
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    letters = Tokenizer(models.BPE({c: i for i, c in enumerate(string.ascii_letters + ".")}, []))
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=letters, eos_token=".", chat_template=template
    )
    tokenizer.save_pretrained(folder / "target")
    workload.random_target(layers=6).save_pretrained(folder / "target")
    rng = random.Random(0)
    with (folder / "chats.jsonl").open("w") as file:
        for _ in range(ROWS * workload.SEQUENCES + 1):  # the last is held out
            text = "".join(rng.choices(string.ascii_letters, k=workload.LENGTH - 1)) + "."
            row = {"prompt": text[: workload.PROMPT], "response": text[workload.PROMPT :]}
            print(json.dumps(row), file=file)
    data = {"replies": "keep", "max_length": workload.LENGTH, "validation_fraction": 1e-9}
    rows = {"row_tokens": workload.ROW_TOKENS, "row_slots": max(128, workload.ROW_SLOTS)}
    config = {
        "name": "stage",
        "dtype": "bfloat16",
        "target": {"model": "target"},
        "data": {"sources": ["chats.jsonl"], **data},
        "drafter": {"target_layers": [0, 1, 2, 3, 4], "mask_token_id": 100},
        "train": {"recipe": "paper", "steps": STEPS, "log_every": 1, **rows},
        "topology": {"mode": "cached"},
    }
    shutil.copytree(ROOT / "workflow", folder / "workflow", dirs_exist_ok=True)
    (folder / "config").mkdir()
    (folder / "config/config.yaml").write_text(yaml.safe_dump(config))


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the train stage at the Qwen3-8B shape.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--until", choices=["capture", "train"], default="train")
    options = parser.parse_args()
    folder = options.folder
    if not (folder / "config").exists():
        with multiprocessing.get_context("spawn").Pool(1) as pool:  # which gives the GPU back
            pool.apply(set_up, [folder])
    command = [sys.executable, "-m", "snakemake", options.until, "--cores", "all"]
    subprocess.run(command, cwd=folder, check=True, stdout=sys.stderr)
    if options.until == "train":
        lines = read_metrics(folder / "results/stage/metrics.jsonl")[SETTLED:]
        rate = len(lines) / sum(1 / line["tokens_per_s"] for line in lines)
        print(json.dumps({"tokens_per_s": round(rate), "steps": len(lines)}))


if __name__ == "__main__":
    main()
