"""Time generate and capture, and again after a fifth more rows are put in the middle of the file.

Then write all replies afresh, and compare. Prints one line of JSON for each of the three.

    python benchmarks/more_data.py NEW_FOLDER [OVERLAY ...] [--rows 10000]
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import runs
import torch
from transformers import AutoModelForCausalLM

from dflash.planning.experiment import Experiment
from dflash.planning.records import CaptureRecord, GenerateRecord

THINGS = ("pens", "apples", "chairs", "books", "lamps", "tickets", "eggs")


def write_prompts(numbers: list[int]) -> None:
    prompts = (f"A shop has {n} {THINGS[n % 7]} and sells {n % 97}. What is left?" for n in numbers)
    Path("prompts.jsonl").write_text("".join(json.dumps({"prompt": p}) + "\n" for p in prompts))


def seconds(experiment: Experiment) -> dict[str, float]:
    times = {
        one.stage: one.read(experiment.paths).seconds for one in (GenerateRecord, CaptureRecord)
    }
    return times | {"both": sum(times.values())}


def states_gib() -> float:
    """Counts a hard-linked file once."""
    found = (path.stat() for path in Path("results/cache").glob("capture-*/shard-*.arrow"))
    return sum({one.st_ino: one.st_size for one in found}.values()) / 2**30


@torch.inference_mode()
def partings(target: Path, texts: list[np.ndarray], others: list[np.ndarray]) -> list[float]:
    """Where two texts first differ: how far apart transformers, in fp32, has the two logits."""
    model, gaps = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32), []
    for one, other in zip(texts, others, strict=True):
        if not np.array_equal(one, other):
            at = next(i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
            logits = model(torch.tensor(one[None, :at]), logits_to_keep=1).logits[0, -1]
            gaps.append(abs(float(logits[one[at]] - logits[other[at]])))
    return gaps


def show(name: str, **figures: float) -> None:
    rounded = {key: round(value, 3) for key, value in figures.items()}
    print(json.dumps({"run": name} | rounded), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time generate and capture as the data grows.")
    parser.add_argument("folder", type=Path, help="a new one, for the data and the results")
    parser.add_argument("overlays", type=Path, nargs="*")
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--reply-tokens", type=int, default=128)
    options = parser.parse_args()
    overlays, rows = [path.resolve() for path in options.overlays], options.rows
    init = [sys.executable, "-m", "dflash", "init", options.folder]
    subprocess.run(init, check=True, stdout=sys.stderr)
    os.chdir(options.folder)
    data = {"sources": ["prompts.jsonl"], "self_prompts": 0, "max_new_tokens": options.reply_tokens}
    settings = {"data": data, "topology": {"mode": "cached"}}

    write_prompts([*range(rows)])
    first = seconds(runs.run_workflow("first", settings, overlays, "capture"))
    show("first", **first, states_gib=states_gib())

    write_prompts([*range(rows // 2), *range(rows, rows + rows // 5), *range(rows // 2, rows)])
    grown = runs.run_workflow("grown", settings, overlays, "capture")
    again = seconds(grown)
    show("grown", **again, share=again["both"] / first["both"], states_gib=states_gib())

    reused = [one.tokens.copy() for one in runs.corpus(grown)]
    cold = runs.run_workflow("grown", settings, overlays, "generate", "-R", "generate")
    gaps = partings(cold.target_folder, reused, [one.tokens for one in runs.corpus(cold)])
    show("cold", replies=len(reused), differ=len(gaps), widest_parting=max(gaps, default=0.0))


if __name__ == "__main__":
    main()
