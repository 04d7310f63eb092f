"""The curve behind `estimate --budget`, and one budget's plan against others. Prints lines of JSON.

    python benchmarks/budget.py DATA_FOLDER [OVERLAY...] [--budget GPU_HOURS | --passes 4]

With a budget, the plan is run as a user would run it, and timed, so begin in an empty working
folder. Three plans with other amounts of text follow. Without one, the standard task is trained
with several shares of its text and numbers of passes, and the curve is fitted to those runs.
"""

import itertools
import json
import math
import time

import numpy as np
import runs
import standard_task
from standard_task import Task

from dflash.commands.estimate import model_without_text
from dflash.commands.guess import guess_supply
from dflash.planning.budget import Plan, effective_tokens, plans_within
from dflash.planning.records import GenerateRecord

OTHER_TEXT = (0.5, 0.75, 1.2)  # times the plan's


def fit(task: Task, shares: list[float], all_passes: list[float]) -> None:
    points, longest_first = [], sorted(all_passes, reverse=True)  # so none goes on from another
    for share, passes in itertools.product(shares, longest_first):
        settings = {"data": {"share": share}, "train": {"epochs": passes}}
        experiment = task.run(f"curve-{share}-{passes}", settings, "evaluate")
        tokens = GenerateRecord.read(experiment.paths).tokens
        points.append((tokens, passes, score := standard_task.score(experiment)))
        line = {"tokens": tokens, "passes": passes, "score": score}
        print(json.dumps(line | standard_task.scores(experiment)), flush=True)
    for fading in (1, 2, 3, 4, 6, 8, 12, 16, 32):
        logs = [math.log(effective_tokens(tokens, passes, fading)) for tokens, passes, _ in points]
        (slope, _), (squares,), *_ = np.polyfit(logs, [one[-1] for one in points], 1, full=True)
        error = math.sqrt(squares / len(points))
        print(json.dumps({"fading": fading, "slope": slope, "error": error}))


def check(task: Task, budget: float, gpu: str | None) -> None:
    model = model_without_text(task.overlays, gpu)[1]
    supply = guess_supply(model.experiment, model.target.max_positions, images=False)
    best, *others = plans_within(budget, model, supply)

    def show(plan: Plan, score: float, **more: float) -> None:
        print(json.dumps(plan.overlay | {"passes": plan.passes, "score": score} | more), flush=True)

    start = time.perf_counter()
    experiment = runs.run_workflow("budget", best.overlay, task.overlays, "all")
    spent = max(1, experiment.gpus) * (time.perf_counter() - start) / 3600
    show(best, standard_task.score(experiment), gpu_hours=spent, of_the_budget=spent / budget)
    for factor in OTHER_TEXT:
        wanted = factor * best.model.text.kept
        plan = others[np.argmin([abs(one.model.text.kept - wanted) for one in others])]
        show(plan, standard_task.score(task.run(f"budget-{factor:.2f}", plan.overlay, "evaluate")))


def main() -> None:
    parser = standard_task.parser("Fit the curve of `estimate --budget`, or check a plan.")
    parser.add_argument("--budget", type=float, help="in GPU-hours")
    parser.add_argument("--gpu", help="to plan for, if not this machine's")
    parser.add_argument(
        "--passes", type=float, nargs="+", default=[10, 4, 1.5], help="of the curve"
    )
    parser.add_argument("--shares", type=float, nargs="+", default=[1, 0.5, 0.25], help="of text")
    options = parser.parse_args()
    if options.budget:
        check(Task(options), options.budget, options.gpu)
    else:
        fit(Task(options), options.shares, options.passes)


if __name__ == "__main__":
    main()
