"""The settings that bench chose against plain decoding, in alternating runs. Prints JSON.

A CPU's speed drifts by more than a small drafter gains, so one pair of runs says little. Run it in
the working folder of an experiment that has been through bench, on an idle machine.

    python benchmarks/alternate.py NAME [--runs 5]
"""

import argparse
import json
import statistics
from dataclasses import replace

from dflash.engines.deployment import Deployment
from dflash.engines.lookup import find_bench_engine
from dflash.formats.config import read_spec
from dflash.measure.load import measure_server
from dflash.measure.workload import CONFIRMING, Workload
from dflash.planning.experiment import Experiment
from dflash.planning.paths import RESULTS, SAVED
from dflash.planning.records import BenchRecord, Replies


def main() -> None:
    parser = argparse.ArgumentParser(description="Time one request with and without the drafter.")
    parser.add_argument("name")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    experiment = Experiment.model_validate_json((RESULTS / options.name / SAVED).read_bytes())
    config, paths, shape = experiment.config, experiment.paths, experiment.target_shape
    spec, chosen = read_spec(paths.drafter)[0], BenchRecord.read(paths).served.chosen
    engine, program = find_bench_engine(config, experiment.gpus, shape, spec, paths.home / "logs")
    replies = Replies.model_validate_json(paths.replies.read_bytes())
    workload = replace(Workload.of(config, replies, experiment.gpus), concurrency=[1])
    ours = Deployment.of(config, experiment.revision, spec, paths, shape)
    ours = workload.fit(replace(ours, tuning=chosen.tuning), spec, engine)

    def rate(drafts: int) -> float:
        served, log = replace(ours, draft_length=drafts), paths.log("alternate")
        measured = measure_server(engine, program, served, workload, log, [CONFIRMING])
        return 1 / measured.timings[CONFIRMING][1].seconds_per_token

    speedups = [round(rate(chosen.draft_length) / rate(0), 3) for _ in range(options.runs)]
    median = statistics.median(speedups)
    print(json.dumps({"settings": chosen.name, "speedups": speedups, "median": median}))


if __name__ == "__main__":
    main()
