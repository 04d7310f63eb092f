"""Stage bench: serve the target with and without the drafter in a real server, and measure both.

Servers run one after another, each with the devices to itself: the target alone, and then one for
each draft length.
"""

import logging
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from dflash.config import BenchConfig, TargetConfig
from dflash.drafter.spec import DrafterSpec
from dflash.engines.deployment import Deployment
from dflash.engines.engine import Engine, Program
from dflash.engines.http import RequestFailure
from dflash.engines.lookup import connect, find_bench_engine
from dflash.errors import UserError
from dflash.formats.config import read_spec
from dflash.measure.figures import summarise
from dflash.measure.load import (
    Measurement,
    Workload,
    lengths_to_time,
    measure,
    measure_server,
    probe_draft_length,
)
from dflash.planning.experiment import Experiment
from dflash.planning.hashes import HashCache, short_hash
from dflash.planning.paths import HASHES, Paths
from dflash.planning.records import BenchRecord, EvaluateRecord, Replies, Served
from dflash.stage import run_stage
from dflash.system import machine
from dflash.system.files import write_text

log = logging.getLogger("dflash")


def bench(experiment: Experiment) -> BenchRecord:
    """Measure the exported drafter on bench.engine, or on the server at bench.url."""
    config, paths, settings = experiment.config, experiment.paths, experiment.config.bench
    if not settings.wanted:
        raise UserError("There is no server to measure. Set bench.engine, or bench.url.")
    EvaluateRecord.read(paths)  # it says what to do if that stage has not run
    replies = Replies.model_validate_json(paths.replies.read_bytes())
    workload = Workload.of(config, replies, experiment.gpus)
    try:
        if settings.url:
            return BenchRecord(served=_users_servers(settings, workload))
        return _find_and_measure(experiment, workload)
    except UserError as error:  # the drafter and its scores are still to be reported
        log.error("Error: %s", error)
        # The message may quote a server, and that a prompt. So the report has only this.
        advice = f"A server failed, as {paths.log('bench')} says. Mend that, and run again."
        return BenchRecord(skipped=advice, failed=True)


def _find_and_measure(experiment: Experiment, workload: Workload) -> BenchRecord:
    config, paths = experiment.config, experiment.paths
    spec, _ = read_spec(paths.drafter)
    try:
        found = find_bench_engine(
            config, experiment.gpus, experiment.target_shape, spec, paths.home / "logs"
        )
    except UserError as error:
        if config.bench.engine != "auto":
            raise
        return BenchRecord(skipped=f"{error} Then add `-R bench`.")
    return _own_servers(experiment, spec, *found, workload)


def _own_servers(
    experiment: Experiment,
    spec: DrafterSpec,
    engine: Engine,
    program: Program,
    workload: Workload,
) -> BenchRecord:
    config, paths, whole = experiment.config, experiment.paths, spec.block_size - 1
    lengths = lengths_to_time(config.bench, spec)
    files = [paths.drafter / "config.json", paths.drafter / "model.safetensors"]
    if config.bench.reads_gguf:
        _refresh_gguf(paths, files, experiment.target_folder, config.target)
        engine.prepare_target(experiment.target_folder, experiment.dtype, paths.target_gguf)
        files.append(paths.drafter_gguf)
    hashes = HashCache(HASHES)
    export = short_hash(*map(hashes.content, files))

    shape, size = experiment.target_shape, experiment.engines.tensor_parallel
    deployment = Deployment.of(config, experiment.revision, spec, paths, shape, size)
    deployment = workload.fit(deployment, spec, engine)

    measured, reused_seconds = {}, 0.0
    for length in sorted({0, *lengths, whole}, key=lambda length: (length != whole, length)):
        name = f"drafts-{length}" if length else "plain"
        stored = paths.folder("bench") / f"{name}-{export if length else 'target'}.json"
        if "bench" not in experiment.forced and (earlier := _stored(stored)):
            measured[length], reused_seconds = earlier, reused_seconds + earlier.seconds
            continue
        log.info("Serving with %s drafts, in %s %s.", length or "no", engine.name, program.version)
        own, log_file = (
            replace(deployment, draft_length=length),
            paths.log(f"{engine.name}-{name}"),
        )
        timed, scored = length in (0, *lengths), length == whole
        measured[length] = measure_server(engine, program, own, workload, log_file, timed, scored)
        write_text(stored, measured[length].model_dump_json())

    plain, device = measured.pop(0), machine.device_name(experiment.gpus)
    served = summarise(engine.name, program.version, device, workload, plain, measured)
    return BenchRecord(served=served, seconds=reused_seconds)


def _users_servers(settings: BenchConfig, workload: Workload) -> Served:
    try:
        name, server = connect(settings.url, settings.engine)
        baseline = connect(settings.plain_url, settings.engine)[1] if settings.plain_url else None
        if not (length := probe_draft_length(server, workload)):
            raise UserError(
                f"{settings.url} counts no drafts. Start it with the drafter, as the model card "
                "says, and with its metrics on."
            )
        if baseline and probe_draft_length(baseline, workload):
            raise UserError(f"{settings.plain_url} drafts too. Start it without a drafter.")
        drafted = measure(server, workload, timed=True, scored=True)
        plain = measure(baseline, workload, timed=True, scored=False) if baseline else None
        return summarise(name, server.version(), server.url, workload, plain, {length: drafted})
    except RequestFailure as error:
        raise UserError(
            f"{error} Check that the servers of bench.url and bench.plain_url are up, and that "
            "llama-server has --metrics. To get the drafter for them, run `snakemake export`."
        ) from None


def _refresh_gguf(paths: Paths, sources: list[Path], target: Path, settings: TargetConfig) -> None:
    """Rewrite drafter.gguf if it is missing or stale, so that all engines measure one drafter."""
    gguf = paths.drafter_gguf
    if not gguf.exists() or gguf.stat().st_mtime < max(path.stat().st_mtime for path in sources):
        from dflash.formats.gguf import save_gguf  # it imports torch

        if note := save_gguf(gguf, paths.drafter, target, settings):
            raise UserError(f"{note} Set another bench.engine.")


def _stored(path: Path) -> Measurement | None:
    try:
        return Measurement.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return None


if __name__ == "__main__":
    run_stage(BenchRecord, bench)
