"""What the drafters of recipes.py would gain on vLLM, at the 8B shape. Prints lines of JSON.

Weights are random, so vLLM is told how often to accept each slot: as often as that arm's drafter
was accepted on the standard task. Everything else is a real server's work, prefill included.

    python benchmarks/served.py results/standard-task/recipes.csv FOLDER --vllm ENV/bin/vllm
"""

import argparse
import json
import shlex
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import runs
import shapes
from recipes import ARMS

from dflash.config import DrafterConfig, EngineConfig
from dflash.engines.deployment import Deployment
from dflash.engines.engine import Program
from dflash.engines.vllm import Vllm
from dflash.formats.config import serving_config
from dflash.measure.figures import summarise
from dflash.measure.load import Measurement, Workload, measure_server
from dflash.planning.records import Decoded
from dflash.system.files import write_json

COMPARED = {  # arms, and their draft lengths
    "faster": [15, 7],
    "faster-dspark": [15, 7],
    "faster-dspark-3-layers": [15, 7],
}
CONTEXT = 2048
WORKLOAD = Workload(
    {"random": [Decoded(prompt, [], 192) for prompt, _ in shapes.requests(96)]},
    stop_tokens=frozenset(),
    concurrency=[1, 32],
    least_prompts=4,
)


class Design(NamedTuple):
    """All that a verify step's time depends on."""

    architecture: str
    layers: int
    drafts: int


Rates = dict[str, list[float]]  # for each arm, the share of verify steps that accept each slot


def designs(table: Path) -> dict[Design, Rates]:
    means = pd.read_csv(table).groupby("arm").mean(numeric_only=True).filter(like="slot")
    found = defaultdict[Design, Rates](dict)
    for arm, lengths in COMPARED.items():
        drafter = DrafterConfig.model_validate(ARMS[arm].settings["drafter"])
        for drafts in lengths:
            design = Design(drafter.architecture, drafter.layers, drafts)
            found[design][arm] = means.loc[arm].tolist()[:drafts]
    return found


def serve(
    engine: EngineConfig, program: Program, folder: Path, design: Design | None, rates: list[float]
) -> Measurement:
    """With no `design`, the target alone."""
    home, more = folder / "-".join(map(str, design or ["plain"])), ["--load-format", "dummy"]
    shapes.write("8b", home / "target")
    if design:
        drafter = DrafterConfig(
            architecture=design.architecture, layers=design.layers, sliding_window=0
        )
        (home / "drafter").mkdir(exist_ok=True)
        write_json(home / "drafter/config.json", serving_config(runs.spec_at_8b(drafter)))
        drafting = {
            "method": design.architecture,
            "model": str(home / "drafter"),
            "num_speculative_tokens": design.drafts,
            "rejection_sample_method": "synthetic",
            "synthetic_acceptance_rates": rates,
        }
        more += ["--speculative-config", json.dumps(drafting)]
    launcher = Vllm("vllm", engine.model_copy(update={"args": [*more, *engine.args]}), 1, home)
    load = WORKLOAD.concurrency[-1]
    alone = Deployment(str(home / "target"), None, False, home, home, 0, CONTEXT, load)
    return measure_server(launcher, program, alone, WORKLOAD, home / "vllm.log")


def show(design: Design, arms: Rates, plain: Measurement, drafted: Measurement) -> None:
    """Few requests draw another acceptance than was asked for, so the speed-up is scaled to it."""
    for run in summarise("vllm", "", "", WORKLOAD, plain, {design.drafts: drafted}).runs:
        step = run.acceptance_length / run.speedup  # in plain steps
        for arm, rates in arms.items():
            figures = {
                "plain_tokens_per_s": run.plain_tokens_per_s,
                "step": step,
                "acceptance_length": 1 + sum(rates),
                "speedup": (1 + sum(rates)) / step,
            }
            line = {"arm": arm, "drafts": design.drafts, "concurrency": run.concurrency}
            print(json.dumps(line | {k: round(v, 3) for k, v in figures.items()}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Serve the recipes' drafters at the 8B shape.")
    parser.add_argument("table", type=Path, help="the recipes.csv of recipes.py")
    parser.add_argument("folder", type=Path, help="for the configs and the logs")
    parser.add_argument("--vllm", required=True, help="its program")
    parser.add_argument("--args", type=shlex.split, default=[], help="more for `vllm serve`")
    options = parser.parse_args()
    engine = EngineConfig(command=[options.vllm], args=options.args)
    compared, program = designs(options.table), Vllm("vllm", engine, 1, options.folder).find(None)
    plain = serve(engine, program, options.folder, None, [])
    for design, arms in compared.items():
        rates = next(iter(arms.values()))
        show(design, arms, plain, serve(engine, program, options.folder, design, rates))


if __name__ == "__main__":
    main()
