"""The settings that bench chooses, against fixed draft lengths, at the 8B shape. Prints JSON.

Weights are random, and each draft is accepted with a set chance, given those before it. The fixed
lengths are served with vLLM's own defaults. Adaptive verification is left out, since it needs a
trained drafter's confidences.

    python benchmarks/settings.py FOLDER --vllm ENV/bin/vllm [--prompt 4000 --loads 1 8 32 64]
"""

import argparse
import json
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import runs
import shapes
from synthetic import SyntheticVllm, deployed

from dflash.config import BenchConfig, DrafterConfig, EngineConfig
from dflash.engines.engine import Program
from dflash.measure.baselines import choose_baselines
from dflash.measure.contest import contest
from dflash.measure.servers import Servers
from dflash.measure.tuning import Search
from dflash.measure.workload import CONFIRMING, Workload
from dflash.planning.records import Decoded
from dflash.target.spec import shape_of

DRAFTER = DrafterConfig(layers=5, block_size=16, sliding_window=512)
REPLY = 192


class WithoutConfidences(SyntheticVllm):
    def abilities(self, program: Program) -> set[str]:
        return super().abilities(program) - {"adaptive"}


def main() -> None:
    parser = argparse.ArgumentParser(description="Tune a server of the 8B shape.")
    parser.add_argument("folder", type=Path, help="for the configs, logs and measurements")
    parser.add_argument("--vllm", required=True, help="its program")
    parser.add_argument("--args", type=shlex.split, default=[], help="more for `vllm serve`")
    parser.add_argument("--prompt", type=int, default=100, help="tokens")
    parser.add_argument("--loads", type=int, nargs="+", default=[1, 8, 32, 128, 256])
    parser.add_argument("--chance", type=float, default=0.69, help="gives an acceptance of 3.2")
    parser.add_argument("--fixed", type=int, nargs="*", default=[3, 7, 15])
    options = parser.parse_args()
    folder, loads = options.folder / str(options.prompt), options.loads
    prompts = np.random.default_rng(0).integers(1000, 100_000, (loads[-1], options.prompt))
    asked = [Decoded(prompt, [], REPLY) for prompt in prompts.tolist()]
    workload = Workload({"random": asked}, frozenset(), loads, least_sessions=4)
    rates = [options.chance**slot for slot in range(1, DRAFTER.block_size)]
    settings = EngineConfig(command=[options.vllm], args=options.args)
    engine = WithoutConfidences(settings, folder, rates)
    servers = Servers(engine, engine.find(None), workload, folder)

    ours, bench = deployed(DRAFTER, folder, 8192, loads[-1]), BenchConfig(baselines=[])
    search = Search(servers, runs.spec_at_8b(DRAFTER), shape_of(shapes.config("8b")), bench)
    baselines = choose_baselines(bench, ours, servers.abilities, folder / "target")
    served = contest(search, ours, baselines, "")
    plain = {run.concurrency: run.tokens_per_s for run in served.baselines[0].runs}
    print(json.dumps({"plain": plain, "chosen": served.chosen.name, "failed": served.failures}))
    for run in served.runs:
        print(run.model_dump_json(include={"settings", "concurrency", "speedup"}), flush=True)
    for length in options.fixed:
        if tried := servers.measure(replace(ours, draft_length=length), [CONFIRMING]):
            timings = tried.measured.timings[CONFIRMING].items()
            speedups = {load: load / one.seconds_per_token / plain[load] for load, one in timings}
            print(json.dumps({"fixed": length, "speedups": speedups}), flush=True)


if __name__ == "__main__":
    main()
