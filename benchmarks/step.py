"""Time the product's training step on the standard workload. Prints one line of JSON.

    python benchmarks/step.py [--precision bf16|fp8] [--head dflash2]

The work is that of peer_step.py: all anchors, all slots, the full vocabulary, clipping and AdamW.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import workload
from workload import DEVICE, GPU, SPEC

from dflash.catalog.heads import HEADS
from dflash.drafter.recipe import RECIPES, Phase, Recipe, Schedule
from dflash.drafter.spec import DrafterSpec
from dflash.system.device import use_compile_cache
from dflash.training.loader import Batch, Collator
from dflash.training.step import Trainer, new_drafter

LR = 6e-4


def build(spec: DrafterSpec, recipe: Recipe, fp8: bool) -> Trainer:
    torch.manual_seed(0)
    target = workload.random_embedding_and_head(spec)
    return Trainer(new_drafter(spec, recipe, target.head), target, recipe, compiled=GPU, fp8=fp8)


def standard_row(phase: Phase, context: int | None = None) -> Batch:
    """Four sequences with 512 anchors each, or one of `context` tokens with as many in all."""
    tokens = context or workload.ROW_TOKENS
    collator = Collator(SPEC, tokens, workload.ROW_SLOTS, DEVICE, torch.bfloat16)
    batch = collator.random(phase, context or workload.LENGTH, workload.PROMPT)
    if context:
        return batch
    rng = np.random.default_rng(0)
    by_sequence = np.split(batch.row.anchors(), workload.SEQUENCES)
    count = workload.ANCHORS * workload.BLOCK // phase.block_size
    anchors = np.concatenate([rng.choice(part, count, False) for part in by_sequence])
    return collator.anchored(batch.row, batch.states[0], np.sort(anchors), phase)


def measure(trainer: Trainer, batch: Batch, rows: int) -> None:
    def step() -> None:
        for _ in range(rows):
            trainer.accumulate(batch)
        assert trainer.update(LR).applied

    def update_seconds() -> float:
        trainer.accumulate(batch)
        return workload.seconds(lambda: trainer.update(LR))

    first, median = workload.seconds(step), workload.median_seconds(step)
    workload.show(
        step_ms=round(median * 1e3),
        tokens_per_s=round(rows * batch.row.length / median),
        peak_gib=round(torch.cuda.max_memory_allocated() / 2**30, 1) if GPU else None,
        update_ms=round(min(update_seconds() for _ in range(3)) * 1e3),
        tflop=round(rows * batch.flops / 1e12, 1),
        first_step_s=round(first),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Time a training step on the standard workload.")
    parser.add_argument("--precision", choices=["bf16", "fp8"], default="bf16")
    parser.add_argument(
        "--recipe",
        choices=["paper", "fast", "faster"],
        default="paper",
        help="fast and faster: their first, lightest rows",
    )
    parser.add_argument("--head", choices=HEADS, default=SPEC.architecture)
    parser.add_argument("--rows", type=int, default=1, help="rows in a step")
    parser.add_argument("--context", type=int, help="one sequence of this many tokens")
    parser.add_argument("--cache", type=Path, help="keep compiled code here between runs")
    options = parser.parse_args()
    if options.precision == "fp8" and not GPU:
        parser.error("FP8 training needs a GPU")
    with tempfile.TemporaryDirectory() as cold:
        use_compile_cache(options.cache or Path(cold))
        recipe = RECIPES[options.recipe]
        row = standard_row(Schedule(recipe, 1, workload.BLOCK).phases[0], options.context)
        spec = replace(SPEC, architecture=options.head, head=dict(HEADS[options.head].sizes))
        measure(build(spec, recipe, options.precision == "fp8"), row, options.rows)


if __name__ == "__main__":
    main()
