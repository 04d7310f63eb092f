"""The settings that bench chooses, against fixed draft lengths, at the 8B shape. Prints JSON.

Weights are random, and each draft is accepted with a set chance, given those before it. A request
has the same seed on every server, so all draw the same acceptance. The search is bench's own, on
short prompts, and each of its servers is timed on long ones too. The requests are all alike, so one
wave of them is timed, and not bench's two halves. Adaptive verification is left out, since it needs
a trained drafter's confidences.

    python benchmarks/settings.py FOLDER --vllm ENV/bin/vllm
"""

import argparse
import itertools
import json
import shlex
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import runs
import shapes
from synthetic import SyntheticVllm, deployed

from dflash.catalog.heads import HEADS
from dflash.config import BenchConfig, DrafterConfig, EngineConfig
from dflash.engines.deployment import Deployment
from dflash.engines.engine import Program
from dflash.engines.http import Server, Streamed
from dflash.engines.vllm import VllmServer
from dflash.engines.vllm_options import Options
from dflash.measure.baselines import choose_baselines
from dflash.measure.load import Measurement, Timing, send_all, time_call, time_sessions
from dflash.measure.servers import Servers, Tried
from dflash.measure.tuning import Search
from dflash.measure.workload import CHOOSING, CONFIRMING, Workload
from dflash.planning.records import Decoded
from dflash.planning.served import Tuning
from dflash.target.spec import shape_of

DRAFTER = DrafterConfig(layers=5, block_size=16, sliding_window=512)
REPLY, CHANCE = 192, 0.69  # which gives an acceptance length of 3.2
SHORT, LONG = CHOOSING, CONFIRMING  # where a measurement keeps each traffic's timings


def traffic(tokens: int, loads: list[int]) -> Workload:
    prompts = np.random.default_rng(tokens).integers(1000, 100_000, (4 * loads[-1], tokens))
    asked = [Decoded(prompt, [], REPLY) for prompt in prompts.tolist()]
    return Workload({"random": asked}, frozenset(), loads, 0)


TRAFFIC = {SHORT: traffic(100, [1, 8, 32, 128, 256]), LONG: traffic(4000, [1, 16, 64])}


class Seeded(VllmServer):
    def stream(self, path: str, count: Any, body: Any) -> Streamed:
        return super().stream(path, count, body | {"seed": body["prompt"][0]})


class WithoutConfidences(SyntheticVllm):
    server = Seeded

    def abilities(self, program: Program) -> set[str]:
        return super().abilities(program) - {"adaptive"}

    def options(self, deployment: Deployment) -> tuple[Options, list[str]]:
        options, rest = super().options(deployment)
        if deployment.tuning == Tuning():  # it stands for vLLM's defaults
            del options["max-num-batched-tokens"]
        return options, rest


def measure(server: Server, _: Workload, kinds: list[int], scored: bool) -> Measurement:
    send = partial(time_call, server)

    def timing(workload: Workload, load: int) -> Timing:
        timed = workload.sessions["random"][: load + min(16, max(2, load))]
        return time_sessions(server, send, timed, workload.untimed(), load)

    warming = itertools.islice(TRAFFIC[SHORT].untimed(), 32)
    send_all(send, [replace(one.calls[0], max_new_tokens=32) for one in warming], 32)
    timings = {k: {n: timing(TRAFFIC[k], n) for n in TRAFFIC[k].concurrency} for k in kinds}
    return Measurement(timings=timings, kv_cache_tokens=server.kv_cache_tokens())


def show(role: str, tried: Tried, plain: Tried) -> None:
    for kind, timings in tried.measured.timings.items():
        alone = plain.measured.timings[kind]
        line = {
            role: tried.deployment.name,
            "prompt": len(TRAFFIC[kind].calls[0].prompt),
            "tokens_per_s": {n: round(n / one.seconds_per_token) for n, one in timings.items()},
            "speedup": {
                n: round(alone[n].seconds_per_token / one.seconds_per_token, 3)
                for n, one in timings.items()
            },
        }
        print(json.dumps(line), flush=True)


def set_up(
    folder: Path, settings: EngineConfig, head: str
) -> tuple[Search, Deployment, Deployment]:
    """Gives the search, and the deployments with the drafter and without."""
    drafter = DRAFTER.model_copy(update={"architecture": head})
    rates = [CHANCE**slot for slot in range(1, drafter.block_size)]
    engine, bench = WithoutConfidences(settings, folder, rates), BenchConfig(baselines=[])
    servers = Servers(engine, engine.find(None), TRAFFIC[SHORT], folder)
    ours = deployed(drafter, folder, 8192, TRAFFIC[SHORT].concurrency[-1])
    search = Search(servers, runs.spec_at_8b(drafter), shape_of(shapes.config("8b")), bench)
    return search, ours, choose_baselines(bench, ours, servers.abilities, folder / "target")[0]


@patch("dflash.measure.load.measure", measure)
def main() -> None:
    parser = argparse.ArgumentParser(description="Tune a server of the 8B shape.")
    parser.add_argument("folder", type=Path, help="for the configs, logs and measurements")
    parser.add_argument("--vllm", required=True, help="its program")
    parser.add_argument("--args", type=shlex.split, default=[], help="more for `vllm serve`")
    parser.add_argument("--head", choices=HEADS, default=DRAFTER.architecture)
    parser.add_argument("--fixed", type=int, nargs="*", default=[2, 3], help="beside 15 and 7")
    parser.add_argument("--defaults", type=int, nargs="*", default=[7], help="lengths, untuned")
    options = parser.parse_args()
    settings = EngineConfig(command=[options.vllm], args=options.args)
    search, ours, alone = set_up(options.folder, settings, options.head)
    servers = search.servers
    search.measure_lengths(ours)
    if not (search.tried and (plain := servers.measure(search.with_our_graphs(alone)))):
        raise SystemExit(f"These servers failed: {', '.join(servers.failures)}.")
    search.improve(plain, search.settings.max_servers - servers.starts)
    for tried in [plain, *search.tried]:
        show("chosen" if tried is search.best else "tried", tried, plain)
    for length in options.defaults:
        if one := servers.measure(replace(ours, draft_length=length), [SHORT]):
            show("defaults", one, plain)
    for length in options.fixed:
        if one := servers.measure(replace(search.tried[0].deployment, draft_length=length)):
            show("fixed", one, plain)


if __name__ == "__main__":
    main()
