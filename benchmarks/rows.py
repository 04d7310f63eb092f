"""Time a production overlay's training rows, with random weights. Prints a line of JSON.

It needs no target, and so a fraction of the time and memory of production.py.

    python benchmarks/rows.py 8b|27b|30b-moe [OVERLAY...]
"""

import argparse
import statistics
from functools import partial
from pathlib import Path

import shapes
import torch
import workload
from production import OVERLAYS
from workload import GPU

from dflash.drafter.recipe import choose_schedule
from dflash.drafter.spec import design_drafter
from dflash.planning.overlays import read_config
from dflash.target.spec import shape_of
from dflash.training.step import build_trainer

LENGTH, PROMPT = 780, 180  # of a document, about as the cost model takes the target's own


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the rows of a production overlay.")
    parser.add_argument("shape", choices=OVERLAYS)
    parser.add_argument("overlays", type=Path, nargs="*", help="laid over the shape's")
    options = parser.parse_args()
    own = (Path(f"config/{name}.yaml") for name in ("config", OVERLAYS[options.shape]))
    config = read_config([*own, *options.overlays])
    spec = design_drafter(config.drafter, shape_of(shapes.config(options.shape)), spare_token=16)
    target = workload.random_embedding_and_head(spec)
    trainer, collator = build_trainer(config, spec, target, None, GPU)

    schedule, seconds, updates = choose_schedule(config), {}, []
    for phase in schedule.phases:
        row = partial(trainer.accumulate, collator.random(phase, LENGTH, PROMPT))
        row()  # it compiles
        seconds[phase] = workload.median_seconds(row)
        updates.append(workload.seconds(lambda: trainer.update(lr=0.0)))
    mean = statistics.fmean(seconds[schedule.phase_at(n + 1)] for n in range(schedule.steps))
    workload.show(
        row_ms=round(mean * 1e3),
        by_block_size={phase.block_size: round(own * 1e3) for phase, own in seconds.items()},
        update_ms=round(min(updates) * 1e3),
        peak_gib=round(torch.cuda.max_memory_allocated() / 2**30, 1) if GPU else None,
    )


if __name__ == "__main__":
    main()
