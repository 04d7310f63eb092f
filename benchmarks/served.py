"""What the drafters of recipes.py would gain on vLLM, at the 8B shape. Prints lines of JSON.

Weights are random, so vLLM is told how often to accept each slot: as often as that arm's drafter
was accepted on the standard task. Everything else is a real server's work, prefill included.

    python benchmarks/served.py results/standard-task/recipes.csv FOLDER --vllm ENV/bin/vllm
"""

import argparse
import json
import shlex
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import shapes
from recipes import ARMS
from synthetic import SyntheticVllm, deployed

from dflash.config import DrafterConfig, EngineConfig
from dflash.measure.load import Measurement, measure_server
from dflash.measure.workload import CONFIRMING, Workload
from dflash.planning.records import Decoded

COMPARED = {  # arms, and their draft lengths
    "faster": [15, 7],
    "faster-dspark": [15, 7],
    "faster-dspark-3-layers": [15, 7],
}
CONTEXT = 2048
WORKLOAD = Workload(
    {"random": [Decoded(prompt, [], 192) for prompt, _ in shapes.requests(192)]},
    stop_tokens=frozenset(),
    concurrency=[1, 32],
    least_sessions=4,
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


def serve(settings: EngineConfig, folder: Path, design: Design, rates: list[float]) -> Measurement:
    home = folder / "-".join(map(str, design))
    drafter = DrafterConfig(
        architecture=design.architecture, layers=design.layers, sliding_window=0
    )
    own = deployed(drafter, home, CONTEXT, WORKLOAD.concurrency[-1])
    own, engine = replace(own, draft_length=design.drafts), SyntheticVllm(settings, home, rates)
    return measure_server(engine, engine.find(None), own, WORKLOAD, home / "vllm.log", [CONFIRMING])


def show(design: Design, arms: Rates, plain: Measurement, drafted: Measurement) -> None:
    """Few requests draw another acceptance than was asked for, so the speed-up is scaled to it."""
    for load, timing in drafted.timings[CONFIRMING].items():
        alone = plain.timings[CONFIRMING][load].seconds_per_token
        step = timing.counters.acceptance_length * timing.seconds_per_token / alone  # plain steps
        for arm, rates in arms.items():
            figures = {
                "plain_tokens_per_s": load / alone,
                "step": step,
                "acceptance_length": 1 + sum(rates),
                "speedup": (1 + sum(rates)) / step,
            }
            line = {"arm": arm, "drafts": design.drafts, "concurrency": load}
            print(json.dumps(line | {k: round(v, 3) for k, v in figures.items()}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Serve the recipes' drafters at the 8B shape.")
    parser.add_argument("table", type=Path, help="the recipes.csv of recipes.py")
    parser.add_argument("folder", type=Path, help="for the configs and the logs")
    parser.add_argument("--vllm", required=True, help="its program")
    parser.add_argument("--args", type=shlex.split, default=[], help="more for `vllm serve`")
    options = parser.parse_args()
    engine = EngineConfig(command=[options.vllm], args=options.args)
    plain = serve(engine, options.folder, Design("dflash", 1, 0), [])
    for design, arms in designs(options.table).items():
        show(design, arms, plain, serve(engine, options.folder, design, next(iter(arms.values()))))


if __name__ == "__main__":
    main()
