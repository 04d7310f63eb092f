"""Stage bench: serve the target with and without the drafter in a real server, and measure both.

Servers run one after another, each with the devices to itself: the drafter under several settings,
and the baselines that it is to beat.
"""

import logging
from pathlib import Path

from dflash.config import BenchConfig, TargetConfig
from dflash.drafter.spec import DrafterSpec
from dflash.engines.deployment import Deployment
from dflash.engines.engine import Engine, Program
from dflash.engines.http import RequestFailure, Server
from dflash.engines.lookup import connect, find_bench_engine
from dflash.errors import UserError
from dflash.formats.config import read_spec
from dflash.measure.baselines import choose_baselines
from dflash.measure.contest import contest
from dflash.measure.figures import summarise
from dflash.measure.load import measure, probe_draft_length
from dflash.measure.servers import Servers, Tried
from dflash.measure.tuning import Search
from dflash.measure.workload import CONFIRMING, Workload
from dflash.planning.experiment import Experiment
from dflash.planning.hashes import HashCache, short_hash
from dflash.planning.paths import HASHES, Paths
from dflash.planning.records import BenchRecord, EvaluateRecord, Replies
from dflash.planning.served import PLAIN, Served
from dflash.stage import run_stage
from dflash.system import machine

log = logging.getLogger("dflash")


def bench(experiment: Experiment) -> BenchRecord:
    """Measure the exported drafter on bench.engine, or on the server at bench.url."""
    config, paths, settings = experiment.config, experiment.paths, experiment.config.bench
    if not settings.wanted:
        raise UserError("There is no server to measure. Set bench.engine, or bench.url.")
    EvaluateRecord.read(paths)  # it says what to do if that stage has not run
    replies = Replies.model_validate_json(paths.replies.read_bytes())
    workload = Workload.of(config, replies, experiment.gpus, paths.image_folders)
    try:
        if settings.url:
            return BenchRecord(served=_users_servers(settings, workload))
        return _find_and_measure(experiment, workload)
    except UserError as error:  # the drafter and its scores are still to be reported
        log.error("Error: %s", error)
        return BenchRecord(skipped=BenchRecord.advice(paths), failed=True)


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
    return _own_servers(experiment, spec, *found, workload.taken_by(found[0].server))


def _own_servers(
    experiment: Experiment,
    spec: DrafterSpec,
    engine: Engine,
    program: Program,
    workload: Workload,
) -> BenchRecord:
    config, paths = experiment.config, experiment.paths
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

    reuses = "bench" not in experiment.forced
    servers = Servers(engine, program, workload, paths.folder("bench"), export, reuses)
    baselines = choose_baselines(
        config.bench, deployment, servers.abilities, experiment.target_folder
    )
    device = machine.device_name(experiment.gpus)
    served = contest(Search(servers, spec, shape, config.bench), deployment, baselines, device)
    # A setting or a baseline that we chose may be one that this server cannot have.
    asked = config.bench.model_copy(update={"baselines": config.bench.named_baselines})
    needed = choose_baselines(asked, deployment, servers.abilities, experiment.target_folder)
    failed = any(one.name in servers.failures for one in needed)
    return BenchRecord(served=served, seconds=servers.reused_seconds, failed=failed)


def _users_servers(settings: BenchConfig, workload: Workload) -> Served:
    def tried(server: Server, length: int) -> Tried:
        own = Deployment("", None, False, Path(), Path(), length, method="own" if length else PLAIN)
        return Tried(own, measure(server, workload, [CONFIRMING], scored=bool(length)))

    try:
        name, server = connect(settings.url, settings.engine)
        workload = workload.taken_by(type(server))
        baseline = connect(settings.plain_url, settings.engine)[1] if settings.plain_url else None
        if not (length := probe_draft_length(server, workload)):
            raise UserError(
                f"{settings.url} counts no drafts. Start it with the drafter, as the model card "
                "says, and with its metrics on."
            )
        if baseline and probe_draft_length(baseline, workload):
            raise UserError(f"{settings.plain_url} drafts too. Start it without a drafter.")
        drafted, plain = tried(server, length), [tried(baseline, 0)] if baseline else []
        about = {"engine": name, "version": server.version(), "device": server.url}
        return summarise(about, workload, [drafted], [drafted], plain)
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


if __name__ == "__main__":
    run_stage(BenchRecord, bench)
