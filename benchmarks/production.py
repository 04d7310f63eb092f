"""Take a production shape from validate to export on one GPU, beside what estimate foretold.

It runs the shape's own overlay, with its rows at full size, on random weights and little data.
Conversations have the lengths of shapes.py, and the target writes the end of each. Prints a line of
JSON for each stage, and one for the peak memory.

    python benchmarks/production.py 8b|27b|30b-moe FOLDER [OVERLAY...] [--target FOLDER]
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import shapes
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer, PretrainedConfig

from dflash.planning.experiment import Experiment
from dflash.planning.paths import RESULTS, SAVED
from dflash.planning.records import TrainRecord, WarmupRecord
from dflash.system.files import read_json, write_json

OVERLAYS = {"8b": "qwen3-8b", "27b": "qwen3.6-27b", "30b-moe": "qwen3-30b-a3b"}
STAGES = ("validate", "warmup", "prepare", "generate", "capture", "train", "export")
LAYER = re.compile(r"(?<=\.layers\.)\d+")
EMBEDDING_STD = 20.0  # else random layers magnify rounding, until warmup refuses the target
COMMAND = [sys.executable, "-m", "dflash"]


def write_weights(config: PretrainedConfig, folder: Path) -> None:
    """Drawing all would take minutes. So later layers are the first ones, with values moved."""
    config.save_pretrained(folder)
    shallow = AutoConfig.from_pretrained(folder)
    text, layers = shallow.get_text_config(), config.get_text_config().num_hidden_layers
    kinds = getattr(text, "layer_types", None) or ["full_attention"]
    text.num_hidden_layers = period = kinds.index("full_attention") + 1
    text.layer_types = kinds[:period]
    kind = getattr(transformers, config.architectures[0])
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = kind._from_config(shallow, dtype=torch.bfloat16)
    model.get_input_embeddings().weight.data.normal_(std=EMBEDDING_STD)
    model.cpu().save_pretrained(folder)
    torch.cuda.empty_cache()
    config.save_pretrained(folder)
    first = (folder / "model.safetensors").rename(folder / "model-0.safetensors")
    drawn = load_file(first)
    homes = dict.fromkeys(drawn, first.name)
    for start in range(period, layers, period):
        moved = {
            LAYER.sub(str(start + int(layer[0])), name): weight.roll(start)
            for name, weight in drawn.items()
            if (layer := LAYER.search(name))
        }
        save_file(moved, path := folder / f"model-{start}.safetensors", {"format": "pt"})
        homes |= dict.fromkeys(moved, path.name)
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": homes})


def write_prompts(path: Path, target: Path, count: int, reply: int) -> None:
    """Of words that are one token each."""
    tokenizer, rng = AutoTokenizer.from_pretrained(target), np.random.default_rng(0)
    texts = map(tokenizer.decode, range(len(tokenizer)))
    words = [text for text in texts if re.fullmatch(r" [a-z]+", text)]
    chat = [{"role": "user", "content": ""}]
    framing = len(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])
    sizes = (max(8, len(tokens) - framing - reply) for tokens in shapes.conversations(count))
    rows = ({"prompt": "".join(rng.choice(words, size))} for size in sizes)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def set_up(options: argparse.Namespace, folder: Path) -> list[str]:
    """Gives the overlays."""
    target = (options.target or folder / "target").resolve()
    if not (folder / "config").exists():
        subprocess.run([*COMMAND, "init", folder], check=True, stdout=sys.stderr)
    if not (target / "model.safetensors.index.json").exists():
        AutoTokenizer.from_pretrained(options.tokenizer).save_pretrained(target)
        write_weights(shapes.config(options.shape), target)
    write_prompts(folder / "prompts.jsonl", target, options.count, options.reply)
    little = {
        "name": options.shape,
        "target": {"model": str(target)},
        "data": {"sources": ["prompts.jsonl"], "self_prompts": 0, "max_new_tokens": options.reply},
        "train": {"steps": 13, "rows_per_step": 4, "log_every": 1},  # each phase has a step
        "topology": {"mode": "cached", "gpus": 1, "targets": "auto", "drafters": "auto"},
        "evaluate": {"held_out": 0},
        "bench": {"engine": "none"},
    }
    if options.log:  # as a user would run it, for one pass
        little["data"] = {"sources": [str(options.log.resolve())], "self_prompts": 0}
        little["train"] = {"epochs": 1, "rows_per_step": 4, "log_every": 1}
    write_json(folder / "little.json", little)
    own = [str(path.resolve()) for path in options.overlays]
    return [f"config/{OVERLAYS[options.shape]}.yaml", "little.json", *own]


def show(folder: Path, name: str) -> None:
    paths = Experiment.model_validate_json((folder / RESULTS / name / SAVED).read_bytes()).paths
    foretold = read_json(folder / "estimate.json")["stages"]
    for stage in STAGES:
        record = read_json(folder / paths.record(stage))
        figures = {
            "seconds": round(record["seconds"]),
            "estimated": round(3600 * foretold[stage]["hours"]),
            "tokens_per_s": round(record.get("tokens_per_s") or 0) or None,
            "engine": record.get("engine"),
        }
        print(json.dumps({"shape": name, "stage": stage} | figures))
    records = (kind.load(folder / paths.record(kind.stage)) for kind in (WarmupRecord, TrainRecord))
    peaks = {record.stage: record.peak_gib for record in records}
    print(
        json.dumps(
            {"shape": name, "peak_gib": peaks | {"estimated": foretold["train"]["peak_gib"]}}
        )
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Run the workflow at a production shape.")
    parser.add_argument("shape", choices=OVERLAYS)
    parser.add_argument("folder", type=Path, help="a working folder; it goes on from what is there")
    parser.add_argument("overlays", type=Path, nargs="*", help="laid over the shape's")
    parser.add_argument("--target", type=Path, help="where to keep the weights, if not in FOLDER")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--count", type=int, default=640, help="conversations")
    parser.add_argument(
        "--reply", type=int, default=256, help="tokens that the target adds to each"
    )
    parser.add_argument("--log", type=Path, help="such as traffic.py writes, in place of those")
    parser.add_argument("--dry-run", action="store_true", help="stop after the estimate")
    options = parser.parse_args()
    overlays = set_up(options, folder := options.folder)
    if not (folder / "estimate.json").exists():
        command = [*COMMAND, "estimate", *overlays, "--gpu", "h100", "--json"]
        (folder / "estimate.json").write_bytes(subprocess.check_output(command, cwd=folder))
    if not options.dry_run:
        command = [sys.executable, "-m", "snakemake", "export", "--cores", "all", "--configfile"]
        subprocess.run([*command, *overlays], cwd=folder, check=True, stdout=sys.stderr)
        show(folder, options.shape)


if __name__ == "__main__":
    main()
