"""The recipes on the standard task: acceptance length against seconds of training.

Every run is an ordinary experiment of this workflow, so they share a capture, and a benchmark that
is interrupted goes on where it was. Each baseline's rate is chosen on the validation split; the
test sets are scored only afterwards. Run it from the project's folder:

    python benchmarks/recipes.py DATA_FOLDER

DATA_FOLDER holds gsm8k_train.jsonl, gsm8k_test.jsonl, humaneval.jsonl and mt_bench.jsonl. The table
and the plot go to results/standard-task/. Where FP8 training is not possible, `--skip` its arms.
"""

import argparse
import json
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from dflash.data.reader import Tally, read_conversations
from dflash.data.template import Template
from dflash.drafter.recipe import RECIPES
from dflash.planning.overlays import read_config
from dflash.sources import model_folder
from dflash.training.metrics import read_metrics

TASK, HOME = Path(__file__).with_name("standard-task.yaml"), Path("results/standard-task")
TESTS, LONGEST_PROMPT, TRAINING_PROMPTS = ("gsm8k_test", "humaneval", "mt_bench"), 128, 4096
BASELINES = ("paper", "muon")
TUNING_SHARE = 1 / 5  # of a baseline's steps
ARMS: dict[str, tuple[list[int], dict[str, Any]]] = {  # lengths of run, and settings
    "paper": ([7000], {"train": {"recipe": "paper"}}),
    "muon": ([3500], {"train": {"recipe": "muon"}}),
    "fast": ([200, 400, 800, 1600], {}),
    "fast-dflash2": ([800], {"drafter": {"architecture": "dflash2"}}),
    "fast-fp8-training": ([1600], {"train": {"fp8": True}}),
    "fast-fp8-shards": ([800], {"capture": {"fp8": True}}),
    "muon-fp8-training": ([3500], {"train": {"recipe": "muon", "fp8": True}}),
}
TIMED, TIMED_PROMPTS = [("fast", 800), ("fast-dflash2", 800)], 4  # with the first seed


@dataclass(frozen=True)
class Run:
    arm: str
    steps: int
    lr: float | str = "auto"
    seed: int = 0
    timed_prompts: int = 0

    @property
    def home(self) -> Path:
        return HOME.parent / f"{self.arm}-{self.steps}-{self.lr}-{self.seed}"

    def config(self) -> Path:
        settings = ARMS[self.arm][1]
        train = settings.get("train", {}) | {"steps": self.steps, "lr": self.lr}
        own = {"name": self.home.name, "seed": self.seed, "train": train}
        path = HOME / f"{self.home.name}.json"
        path.write_text(
            json.dumps(settings | own | {"evaluate": {"timed_prompts": self.timed_prompts}})
        )
        return path

    def last_metrics(self) -> dict[str, Any]:
        return read_metrics(self.home / "metrics.jsonl")[-1]

    def figures(self) -> dict[str, Any]:
        summary = json.loads((self.home / "summary.json").read_text())
        scores = [summary["datasets"][name]["acceptance_length"] for name in TESTS]
        return {
            **{key: getattr(self, key) for key in ("arm", "steps", "lr", "seed")},
            "seconds": self.last_metrics()["seconds"],
            **dict(zip(TESTS, scores, strict=True)),
            "acceptance length": statistics.mean(scores),
            "speed-up": summary["speedup"],
        }


def run_all(runs: list[Run], rule: str, overlays: list[Path]) -> None:
    for run in runs:
        files = map(str, [TASK, *overlays, run.config()])
        command = [sys.executable, "-m", "snakemake", rule, "--cores", "all", "--configfile"]
        subprocess.run([*command, *files], check=True)


def write_sources(folder: Path, overlays: list[Path]) -> Path:
    """An overlay that names the task's part of the public files."""
    target = read_config([Path("config/config.yaml"), TASK, *overlays]).target
    template = Template(model_folder(target.model, target.revision), target.thinking)
    lines = (folder / "gsm8k_train.jsonl").read_bytes().splitlines(keepends=True)
    (HOME / "gsm8k_train.jsonl").write_bytes(b"".join(lines[:TRAINING_PROMPTS]))
    for name in TESTS:
        chats = read_conversations(folder / f"{name}.jsonl", lambda chat: chat, Tally())
        asked = (chat.before(chat.reply_turns()[0]) for chat in chats)
        short = (one for one in asked if len(template.prompt(one)) <= LONGEST_PROMPT)
        rows = (json.dumps({"messages": one.messages}) + "\n" for one in short)
        (HOME / f"{name}.jsonl").write_text("".join(rows))
    settings = {
        "data": {"sources": [str(HOME / "gsm8k_train.jsonl")]},
        "evaluate": {"sources": [str(HOME / f"{name}.jsonl") for name in TESTS]},
    }
    (HOME / "sources.json").write_text(json.dumps(settings))
    return HOME / "sources.json"


def best_rate(recipe: str, steps: int, overlays: list[Path]) -> float:
    """From the recipe's own, halve or double the rate until neither helps."""
    best, scores = RECIPES[recipe].lr, dict[float, float]()
    while runs := [Run(recipe, steps, lr) for lr in (best / 2, best, best * 2) if lr not in scores]:
        run_all(runs, "train", overlays)
        scores |= {float(run.lr): run.last_metrics()["val_acceptance_length"] for run in runs}
        best = max(scores, key=scores.__getitem__)
    print(f"{recipe}, {steps} steps: validation by rate {scores}", flush=True)
    return best


def plan(rates: dict[str, float], seeds: int, scale: float) -> list[Run]:
    return [
        Run(
            arm,
            max(1, round(steps * scale)),
            rates.get(settings.get("train", {}).get("recipe"), "auto"),
            seed,
            TIMED_PROMPTS if seed == 0 and (arm, steps) in TIMED else 0,
        )
        for arm, (lengths, settings) in ARMS.items()
        for steps in lengths
        for seed in range(seeds)
    ]


def seconds_to_reach(score: float, curve: pd.DataFrame) -> float:
    """Between two of a recipe's runs, on a log scale of time. NaN beyond them."""
    logs = np.log(curve["seconds"])
    return float(np.exp(np.interp(score, curve["acceptance length"], logs, np.nan, np.nan)))


def show(table: pd.DataFrame) -> None:
    table.to_csv(HOME / "recipes.csv", index=False, float_format="%.4g")
    means = table.drop(columns=["seed", "lr"]).groupby(["arm", "steps"], sort=False).mean()
    print(means.round(2).to_string())
    sns.set_theme(style="whitegrid", palette="colorblind")
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    plotted = means.reset_index().query("~arm.str.contains('fp8')")
    sns.lineplot(plotted, x="seconds", y="acceptance length", hue="arm", marker="o", ax=axes)
    for arm in BASELINES:
        seconds, score = means.loc[arm, ["seconds", "acceptance length"]].iloc[0]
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
    parser = argparse.ArgumentParser(description="Compare the recipes on the standard task.")
    parser.add_argument("data", type=Path, help="the folder of the four public files")
    parser.add_argument("overlays", type=Path, nargs="*", help="laid over standard-task.yaml")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--scale", type=float, default=1.0, help="of all steps, for a quick check")
    extras = [arm for arm in ARMS if arm not in (*BASELINES, "fast")]
    parser.add_argument("--skip", nargs="+", default=[], choices=extras, help="arms to leave out")
    options = parser.parse_args()
    HOME.mkdir(parents=True, exist_ok=True)
    overlays = [write_sources(options.data, options.overlays), *options.overlays]
    share = TUNING_SHARE * options.scale
    rates = {
        arm: best_rate(arm, max(1, round(ARMS[arm][0][-1] * share)), overlays) for arm in BASELINES
    }
    runs = [run for run in plan(rates, options.seeds, options.scale) if run.arm not in options.skip]
    run_all(runs, "report", overlays)
    show(pd.DataFrame([run.figures() for run in runs]))


if __name__ == "__main__":
    main()
