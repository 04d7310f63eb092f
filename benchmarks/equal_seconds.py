"""On the standard task: the other recipes for as many seconds as `fast` takes; then FP8.

Run it from the project's folder, with the GPU to itself. For another width, name an overlay that
sets `target.model`. Prints one line of JSON for each run.

    python benchmarks/equal_seconds.py DATA_FOLDER [OVERLAY...] [--steps 400]
"""

import json
from typing import Any

import standard_task
from standard_task import Task

from dflash.planning.records import TrainRecord, WarmupRecord
from dflash.training.metrics import read_metrics


def train(task: Task, **settings: Any) -> float:
    """Gives the seconds of its steps."""
    paths = task.run("equal-seconds", {"train": settings}, "train").paths
    seconds = read_metrics(paths.metrics)[-1]["seconds"]
    score = TrainRecord.read(paths).val_acceptance_length
    print(json.dumps(settings | {"seconds": round(seconds, 1), "validation": score}), flush=True)
    return seconds


def main() -> None:
    parser = standard_task.parser("Compare the recipes at equal seconds.")
    parser.add_argument("--steps", type=int, default=400, help="of fast")
    options = parser.parse_args()
    task = Task(options)
    steps = {"fast": task.steps(options.steps)}
    seconds = train(task, recipe="fast", steps=steps["fast"])
    for recipe in ("muon", "paper"):
        warmed = task.run("equal-seconds", {"train": {"recipe": recipe}}, "warmup")
        rates = WarmupRecord.read(warmed.paths).rates
        step = task.config.train.rows_per_step * rates.train_row + rates.update
        steps[recipe] = max(1, round(seconds / step))
        train(task, recipe=recipe, steps=steps[recipe])
    for recipe in ("fast", "muon") if warmed.gpus else ():
        train(task, recipe=recipe, steps=steps[recipe], fp8=True)


if __name__ == "__main__":
    main()
