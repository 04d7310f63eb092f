"""What every stage does around its own work: the command line, a lock, a log and a record."""

import argparse
import logging
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import IO, TypeVar

from dflash.catalog.stages import STAGES
from dflash.corpus.identity import identify_servers
from dflash.errors import STOPPED, Damaged, UserError, explain
from dflash.planning.experiment import Experiment
from dflash.planning.origins import remember_origins, supersede
from dflash.planning.overlays import read_config
from dflash.planning.paths import LANE, PROGRESS, STAGE_LOCK, check_not_followed
from dflash.planning.privacy import protect_earlier_work, protect_stage
from dflash.planning.records import Record
from dflash.planning.resolve import check_inputs, plan_experiment
from dflash.planning.resume import plan_run
from dflash.runtime.slurm import TimeLimit
from dflash.system.files import remove_partials, try_lock
from dflash.system.progress import Bar, start_log

log = logging.getLogger(__name__)

R = TypeVar("R", bound=Record)


def run_stage(
    kind: type[R],
    work: Callable[[Experiment], R],
    publish: Callable[[Experiment, R], None] | None = None,
) -> None:
    """Run a stage as a program: parse its arguments, lock the folder, and do or reuse its work.

    `work` gives the stage's record. `publish` writes under results/<name>/, even on reuse.
    """
    parser = argparse.ArgumentParser(f"python -m dflash.{kind.stage}", description=work.__doc__)
    parser.add_argument("overlays", nargs="*", type=Path, help="laid over config/config.yaml")
    parser.add_argument("--experiment", type=Path, help=argparse.SUPPRESS)  # from the workflow
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    experiment, time_limit = None, TimeLimit()
    try:
        if arguments.experiment:
            experiment = Experiment.model_validate_json(arguments.experiment.read_bytes())
        else:
            config = read_config([Path("config/config.yaml"), *arguments.overlays])
            check_not_followed(config.name)
            experiment = plan_run(config, kind.stage, alone=True)
            if kind.stage == "generate" and identify_servers([experiment]):
                experiment = plan_experiment(config, like=experiment)
        stage, paths = kind.stage, experiment.paths
        with nullcontext() if LANE else lock_folder():
            protect_stage(experiment, stage)
            start_log(stage, paths.log(stage))
            Bar.board = stage, PROGRESS
            Bar.post()
            if not arguments.experiment:
                remember_origins(experiment)
                protect_earlier_work(experiment)
                experiment.save()
            paths.clear_home_markers(stage)
            try:
                record = _reuse_or_run(kind, work, experiment)
                if publish:
                    publish(experiment, record)
                record.write(paths.marker(stage))
            finally:
                protect_stage(experiment, stage)
            PROGRESS.unlink(missing_ok=True)
    except (Exception, KeyboardInterrupt) as error:
        message = STOPPED if isinstance(error, KeyboardInterrupt) else explain(error, kind.stage)
        log.error("Error: %s", message or error, exc_info=message is None)
        if experiment and experiment.forced:
            log.error("To go on, leave out -R and -F: they would start finished stages afresh.")
        if experiment:
            time_limit.requeue(experiment.paths.folder(kind.stage))
        os._exit(1)  # at once: threads may be waiting for a server that never answers
    leave()


def leave() -> None:
    """Exit at once if torch is loaded, which Python would take most of a second to unload.

    Everything must have been written by now.
    """
    if "torch" in sys.modules:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


def lock_folder() -> IO[bytes]:
    """Take the working folder's stage lock, or raise if it is held.

    Ranks, their spool and the devices belong to one stage at a time, or to a sweep.
    """
    STAGE_LOCK.parent.mkdir(parents=True, exist_ok=True)
    if not (lock := try_lock(STAGE_LOCK)):
        raise UserError("Another stage is running in this folder. Wait for it, or stop it.")
    return lock


def _reuse_or_run(kind: type[R], work: Callable[[Experiment], R], experiment: Experiment) -> R:
    """Return a finished stage's stored record, or else run the stage.

    An unfinished stage finds in its folder what it had stored, and goes on from there.
    """
    stage, paths = kind.stage, experiment.paths
    folder, costly = paths.folder(stage), paths.is_costly(stage)
    if costly and stage not in experiment.forced and (record := kind.load(paths.record(stage))):
        log.info("Reusing %s.", folder)
        return record
    if costly and stage in experiment.forced and paths.record(stage).exists():
        paths.record(stage).unlink()  # first, so that half a folder is never taken as done
        shutil.rmtree(folder)
    if stage in experiment.forced and STAGES[stage].lends:
        supersede(experiment, stage)
    protect_stage(experiment, stage)
    folder.mkdir(parents=True, exist_ok=True)
    remove_partials(folder)
    start = time.perf_counter()
    check_inputs(experiment, *STAGES[stage].loads, *STAGES[stage].reads)
    try:
        record = work(experiment)
        check_inputs(experiment, *STAGES[stage].reads)
    except Damaged as error:  # text that an earlier stage wrote
        for earlier in ("prepare", "generate"):
            if error.path.parent == paths.folder(earlier):
                error.path.unlink(missing_ok=True)
                paths.reopen(earlier)
        raise UserError(f"{error} Run the same command again to write it anew.") from None
    record.seconds += time.perf_counter() - start
    log.info("Done in %.0f s.", record.seconds)
    if costly:
        record.write(paths.record(stage))
    return record
