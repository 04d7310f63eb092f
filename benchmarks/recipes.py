"""The recipes on the standard task: acceptance length against training seconds, and the whole bill.

Each baseline's rate is chosen on the validation split; the test sets are scored only afterwards. If
it is interrupted, it goes on where it was. Run it from the project's folder:

    python benchmarks/recipes.py DATA_FOLDER

The table and the plot go to results/standard-task/. Where FP8 training is not possible, `--skip`
its arms.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import runs
import seaborn as sns
import standard_task
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from standard_task import HOME, Task

from dflash.drafter.recipe import RECIPES
from dflash.planning.experiment import Experiment
from dflash.planning.records import EvaluateRecord, TrainRecord
from dflash.training.metrics import read_metrics


class Arm(NamedTuple):
    lengths: list[int]  # of its runs, in steps
    settings: dict[str, Any]
    text: float = 1.0  # its share of the task's prompts


BASELINES = ("paper", "muon")
TUNING_SHARE = 1 / 5  # of a baseline's steps
ARMS = {
    "paper": Arm([7000], {"train": {"recipe": "paper"}}),
    "muon": Arm([3500], {"train": {"recipe": "muon"}}),
    "fast": Arm([200, 400, 800, 1600], {}),
    "fast-half-text": Arm([800, 900], {}, text=1 / 2),
    "fast-quarter-text": Arm([1200, 2400], {}, text=1 / 4),
    "fast-3-layers": Arm([1200], {"drafter": {"layers": 3}}),
    "fast-dflash2": Arm([800], {"drafter": {"architecture": "dflash2"}}),
    "fast-dspark": Arm([700, 800], {"drafter": {"architecture": "dspark"}}),
    "fast-dspark-half-text": Arm([600, 800], {"drafter": {"architecture": "dspark"}}, text=1 / 2),
    "fast-dspark-third-text": Arm([600, 750], {"drafter": {"architecture": "dspark"}}, text=1 / 3),
    "fast-dspark-3-layers": Arm([1000], {"drafter": {"architecture": "dspark", "layers": 3}}),
    "fast-dspark-block-8": Arm([700], {"drafter": {"architecture": "dspark", "block_size": 8}}),
    "fast-fp8-training": Arm([1600], {"train": {"fp8": True}}),
    "fast-fp8-shards": Arm([800], {"capture": {"fp8": True}}),
    "muon-fp8-training": Arm([3500], {"train": {"recipe": "muon", "fp8": True}}),
}
TIMED_STEPS, TIMED_PROMPTS = 800, 4  # with the first seed
TIMED_ARMS = ("fast", "fast-dflash2", "fast-dspark")
PRICE, SCORE = "seconds at 8B", "acceptance length"


class Run(NamedTuple):
    arm: str
    steps: int
    lr: float | str = "auto"
    seed: int = 0

    def of(self, task: Task, rule: str) -> Experiment:
        arm = ARMS[self.arm]
        train = arm.settings.get("train", {}) | {"steps": self.steps, "lr": self.lr}
        own: dict[str, Any] = {"seed": self.seed, "train": train}
        if arm.text < 1:
            own["data"] = {"share": arm.text}
        if self.arm in TIMED_ARMS and (self.seed, self.steps) == (0, task.steps(TIMED_STEPS)):
            own["evaluate"] = {"timed_prompts": TIMED_PROMPTS}
        return task.run("-".join(map(str, self)), arm.settings | own, rule)


def figures(experiment: Experiment) -> dict[str, Any]:
    return {
        "seconds": read_metrics(experiment.paths.metrics)[-1]["seconds"],
        PRICE: runs.seconds_at_8b(experiment),
        **standard_task.scores(experiment),
        SCORE: standard_task.score(experiment),
        "speed-up": EvaluateRecord.read(experiment.paths).speedup,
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
    return ARMS[arm].settings.get("train", {}).get("recipe", "fast")


def cost_to_reach(score: float, curve: pd.DataFrame, cost: str) -> float:
    """Between two of an arm's runs, on a log scale of cost. NaN beyond them."""
    curve = curve.sort_index()
    curve = curve[curve[SCORE] >= curve[SCORE].cummax()]  # on little text, longer may be worse
    return float(np.exp(np.interp(score, curve[SCORE], np.log(curve[cost]), np.nan, np.nan)))


def plot(means: pd.DataFrame) -> None:
    sns.set_theme(style="whitegrid", palette="colorblind")
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    plotted = means.reset_index().query("~arm.str.contains('fp8|text|layers|block')")
    sns.lineplot(plotted, x="seconds", y=SCORE, hue="arm", marker="o", ax=axes)
    for arm in means.index.unique("arm").intersection(BASELINES):
        seconds, score = means.loc[arm, ["seconds", SCORE]].iloc[0]
        ours = cost_to_reach(score, means.loc["fast"], "seconds")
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
    parser.add_argument("--goal", type=float, default=3.12, help="an acceptance length to price")
    extras = [arm for arm in ARMS if arm != "fast"]
    parser.add_argument("--skip", nargs="+", default=[], choices=extras, help="arms to leave out")
    options = parser.parse_args()
    task, arms = Task(options), [arm for arm in ARMS if arm not in options.skip]
    rates = {one: best_rate(task, one) for one in BASELINES if one in map(_recipe, arms)}
    planned = plan(task, arms, rates, options.seeds)
    table = pd.DataFrame([run._asdict() | figures(run.of(task, "report")) for run in planned])
    table.to_csv(HOME / "recipes.csv", index=False, float_format="%.4g")
    means = table.drop(columns=["seed", "lr"]).groupby(["arm", "steps"], sort=False).mean()
    print(means.round(2).to_string())
    plot(means)
    prices = pd.Series({arm: cost_to_reach(options.goal, means.loc[arm], PRICE) for arm in arms})
    print(f"{PRICE} to reach {options.goal}:\n{prices.dropna().sort_values().round().to_string()}")


if __name__ == "__main__":
    main()
