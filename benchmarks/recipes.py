"""The recipes on the standard task: acceptance length against seconds of training.

Every run is an ordinary experiment of this workflow, so all share one capture, and a benchmark that
is interrupted goes on where it was. Each recipe's rate is chosen on the validation split; the test
sets are scored only afterwards. Run it from the project's folder:

    python benchmarks/recipes.py DATA_FOLDER

DATA_FOLDER holds gsm8k_train.jsonl, gsm8k_test.jsonl, humaneval.jsonl and mt_bench.jsonl. The table
and the plot go to results/standard-task/.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure

from dflash.config import RECIPE_RATES
from dflash.training.metrics import read_metrics

HOME = Path("results/standard-task")
TESTS = ("gsm8k_test", "humaneval", "mt_bench")
ARMS = [  # recipe, architecture, lengths of run
    ("paper", "dflash", [7000]),
    ("muon", "dflash", [3500]),
    ("fast", "dflash", [350, 550, 700, 1700]),
    ("fast", "dflash2", [1700]),
]
TUNING_STEPS, RATE_FACTORS = 700, (0.5, 1, 2)


def run(name: str, rule: str, overlays: list[Path], **settings: Any) -> Path:
    own = HOME / f"{name}.json"
    own.write_text(json.dumps({"name": name, **settings}))
    files = [Path(__file__).with_name("standard-task.yaml"), *overlays, own]
    command = [sys.executable, "-m", "snakemake", rule, "--cores", "all", "--configfile", *files]
    subprocess.run(list(map(str, command)), check=True)
    return HOME.parent / name


def sources(folder: Path) -> Path:
    lines = (folder / "gsm8k_train.jsonl").read_bytes().splitlines(keepends=True)
    (HOME / "gsm8k_train.jsonl").write_bytes(b"".join(lines[:4096]))
    settings = {
        "data": {"sources": [str(HOME / "gsm8k_train.jsonl")]},
        "evaluate": {"sources": [str(folder / f"{name}.jsonl") for name in TESTS]},
    }
    (HOME / "sources.json").write_text(json.dumps(settings))
    return HOME / "sources.json"


def best_rate(recipe: str, steps: int, overlays: list[Path]) -> float:
    def validated(lr: float) -> float:
        train = {"recipe": recipe, "steps": steps, "lr": lr}
        home = run(f"tune-{recipe}-{lr:g}", "train", overlays, train=train)
        return read_metrics(home / "metrics.jsonl")[-1]["val_acceptance_length"]

    return max((RECIPE_RATES[recipe] * factor for factor in RATE_FACTORS), key=validated)


def figures(home: Path) -> dict[str, float]:
    summary = json.loads((home / "summary.json").read_text())
    scores = [scores["acceptance_length"] for scores in summary["datasets"].values()]
    return {
        "seconds": read_metrics(home / "metrics.jsonl")[-1]["seconds"],
        "acceptance length": statistics.mean(scores),
        "speed-up": summary["speedup"],
    }


def plot(table: pd.DataFrame) -> None:
    sns.set_theme(style="whitegrid", palette="colorblind")
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    sns.lineplot(table, x="seconds", y="acceptance length", hue="arm", marker="o", ax=axes)
    axes.set(xscale="log", xlabel="seconds in training steps")
    figure.savefig(HOME / "recipes.svg", metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare the recipes on the standard task.")
    parser.add_argument("data", type=Path, help="the folder of the four public files")
    parser.add_argument("overlays", type=Path, nargs="*", help="laid over standard-task.yaml")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--scale", type=float, default=1.0, help="of all steps, for a quick check")
    options = parser.parse_args()
    HOME.mkdir(parents=True, exist_ok=True)
    overlays, rows = [sources(options.data), *options.overlays], []
    tuning = max(1, round(TUNING_STEPS * options.scale))
    rates = {recipe: best_rate(recipe, tuning, overlays) for recipe in RECIPE_RATES}
    for recipe, architecture, lengths in ARMS:
        for steps in sorted({max(1, round(length * options.scale)) for length in lengths}):
            for seed in range(options.seeds):
                train = {"recipe": recipe, "steps": steps, "lr": rates[recipe]}
                name = f"{recipe}-{architecture}-{steps}-{seed}"
                drafter = {"architecture": architecture}
                home = run(name, "report", overlays, seed=seed, train=train, drafter=drafter)
                arm = {"arm": f"{recipe}, {architecture}", "steps": steps, "lr": rates[recipe]}
                rows.append(arm | {"seed": seed} | figures(home))
    table = pd.DataFrame(rows)
    table.to_csv(HOME / "recipes.csv", index=False)
    means = table.drop(columns="seed").groupby(["arm", "steps"], as_index=False).mean()
    plot(means)
    print(means.to_string(index=False))


if __name__ == "__main__":
    main()
