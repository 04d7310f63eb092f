"""The recipes on the standard task: acceptance length against training seconds, and the whole bill.

Each baseline's rate is chosen on the validation split; the test sets are scored only afterwards. If
it is interrupted, it goes on where it was. Run it from the project's folder:

    python benchmarks/recipes.py DATA_FOLDER

The table and the plot go to results/standard-task/. Where FP8 training is not possible, `--skip`
its arms.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import runs
import seaborn as sns
import standard_task
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from standard_task import HOME, TESTS, Task

from dflash.config import DrafterConfig
from dflash.drafter.recipe import RECIPES
from dflash.planning.experiment import Experiment
from dflash.planning.records import EvaluateRecord, TrainRecord
from dflash.training.metrics import read_metrics


class Arm(NamedTuple):
    lengths: list[int]  # of its runs, in steps
    settings: dict[str, Any]
    text: float = 1.0  # its share of the task's prompts


def an_arm(lengths: list[int], recipe: str, text: float = 1.0, **changes: Any) -> Arm:
    """`changes` are keys of `drafter` or of `train`."""
    drafter = {key: changes.pop(key) for key in DrafterConfig.model_fields if key in changes}
    return Arm(lengths, {"drafter": drafter, "train": {"recipe": recipe, **changes}}, text)


BASELINES = ("paper", "muon")
TUNING_SHARE = 1 / 5  # of a baseline's steps
dspark, dflash2 = (partial(an_arm, architecture=name) for name in ("dspark", "dflash2"))
ARMS = {
    "paper": an_arm([7000], "paper"),
    "muon": an_arm([3500], "muon"),
    "fast": an_arm([200, 400, 800, 1600], "fast"),
    "fast-dflash2": dflash2([800], "fast"),
    "fast-dspark": dspark([700], "fast"),
    "faster": an_arm([700], "faster"),
    "faster-dspark": dspark([700], "faster"),
    "faster-dspark-3-layers": dspark([1000], "faster", layers=3),
    "faster-dspark-wide-rows": dspark([680], "faster", row_tokens=10240),
    "fast-half-text": an_arm([800], "fast", 1 / 2),
    "faster-dflash2-third-text": dflash2([860], "faster", 1 / 3, row_slots=8192),
    "fast-fp8-training": an_arm([1600], "fast", fp8=True),
    "fast-fp8-shards": Arm([800], {"train": {"recipe": "fast"}, "capture": {"fp8": True}}),
    "muon-fp8-training": an_arm([3500], "muon", fp8=True),
}
PLOTTED = (*BASELINES, "fast", "fast-dflash2")
PRICE, SCORE = "seconds at 8B", "acceptance length"


class Run(NamedTuple):
    arm: str
    steps: int
    lr: float | str = "auto"
    seed: int = 0

    def of(self, task: Task, rule: str) -> Experiment:
        arm = ARMS[self.arm]
        train = arm.settings["train"] | {"steps": self.steps, "lr": self.lr}
        own: dict[str, Any] = {"seed": self.seed, "train": train}
        if arm.text < 1:
            own["data"] = {"share": arm.text}
        return task.run("-".join(map(str, self)), arm.settings | own, rule)


def figures(experiment: Experiment) -> dict[str, Any]:
    evaluated = EvaluateRecord.read(experiment.paths)
    slots = np.mean([evaluated.datasets[name].slot_acceptance for name in TESTS], 0)
    return {
        "seconds": read_metrics(experiment.paths.metrics)[-1]["seconds"],
        PRICE: runs.seconds_at_8b(experiment),
        **standard_task.scores(experiment),
        SCORE: standard_task.score(experiment),
        "validation": TrainRecord.read(experiment.paths).val_acceptance_length,
        **{f"slot {slot}": share for slot, share in enumerate(slots.tolist(), 1)},  # for served.py
    }


def best_rate(task: Task, recipe: str) -> float:
    """From the recipe's own, halve or double the rate until neither helps."""
    steps = task.steps(ARMS[recipe].lengths[-1] * TUNING_SHARE)
    best, scores = RECIPES[recipe].lr, dict[float, float]()
    while rates := [lr for lr in (best / 2, best, best * 2) if lr not in scores]:
        for lr in rates:
            paths = Run(recipe, steps, lr).of(task, "train").paths
            scores[lr] = TrainRecord.read(paths).val_acceptance_length
        best = max(scores, key=scores.__getitem__)
    print(f"{recipe}, {steps} steps: validation by rate {scores}", flush=True)
    return best


def plan(task: Task, arms: list[str], rates: dict[str, float], seeds: int) -> list[Run]:
    """Longest first, or a run would go on from a shorter one's checkpoint."""
    return [
        Run(arm, task.steps(steps), rates.get(_recipe(arm), "auto"), seed)
        for arm in arms
        for steps in sorted(ARMS[arm].lengths, reverse=True)
        for seed in range(seeds)
    ]


def _recipe(arm: str) -> str:
    return ARMS[arm].settings["train"]["recipe"]


def seconds_to_reach(score: float, curve: pd.DataFrame) -> float:
    """An arm's seconds at this score, interpolated on a log scale. NaN beyond its runs."""
    curve = curve.sort_index()
    curve = curve[curve[SCORE] >= curve[SCORE].cummax()]  # on little text, longer may be worse
    return float(np.exp(np.interp(score, curve[SCORE], np.log(curve["seconds"]), np.nan, np.nan)))


def plot(means: pd.DataFrame) -> None:
    sns.set_theme(style="whitegrid", palette="colorblind")
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    plotted = means.reset_index().query("arm in @PLOTTED")
    sns.lineplot(plotted, x="seconds", y=SCORE, hue="arm", marker="o", ax=axes)
    for arm in means.index.unique("arm").intersection(BASELINES):
        seconds, score = means.loc[arm, ["seconds", SCORE]].iloc[0]
        ours = seconds_to_reach(score, means.loc["fast"])
        print(
            f"fast reaches {arm}'s {score:.2f} in {ours:.1f} s, {seconds / ours:.1f} times sooner"
        )
        axes.plot([ours, seconds], [score, score], ":", color="grey", zorder=1)
    axes.set(xscale="log", xlabel="GPU seconds in training steps")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    figure.savefig(HOME / "recipes.svg", metadata={"Date": None})


def main() -> None:
    parser = standard_task.parser("Compare the recipes on the standard task.")
    parser.add_argument("--seeds", type=int, default=2)
    extras = [arm for arm in ARMS if arm != "fast"]
    parser.add_argument("--skip", nargs="+", default=[], choices=extras, help="arms to leave out")
    options = parser.parse_args()
    task, arms = Task(options), [arm for arm in ARMS if arm not in options.skip]
    rates = {one: best_rate(task, one) for one in BASELINES if one in map(_recipe, arms)}
    planned = plan(task, arms, rates, options.seeds)
    table = pd.DataFrame([run._asdict() | figures(run.of(task, "report")) for run in planned])
    table.to_csv(HOME / "recipes.csv", index=False, float_format="%.4g")
    means = table.drop(columns=["seed", "lr"]).groupby(["arm", "steps"], sort=False).mean()
    print(means.filter(regex="^(?!slot)").round(2).to_string())
    plot(means)


if __name__ == "__main__":
    main()
