"""What every stage does around its own work: the command line, a lock, a log and a record."""

import argparse
import logging
import os
import shutil
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dflash.errors import STOPPED, Damaged, UserError, explain
from dflash.planning.experiment import RECORD_VERSION, Experiment
from dflash.planning.overlays import read_config
from dflash.planning.resolve import plan_experiment
from dflash.system.files import remove_partials, try_lock, write_json
from dflash.system.progress import start_log

log = logging.getLogger(__name__)

Work = Callable[[Experiment], dict[str, Any]]


def run_stage(stage: str, work: Work, copy_to: str = "") -> None:
    """`work` gives the stage's record. `copy_to` names a copy of it under results/<name>/."""
    parser = argparse.ArgumentParser(f"python -m dflash.{stage}", description=work.__doc__)
    parser.add_argument("overlays", nargs="*", type=Path, help="laid over config/config.yaml")
    parser.add_argument("--experiment", type=Path, help=argparse.SUPPRESS)  # from the workflow
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    experiment = None
    try:
        if arguments.experiment:
            experiment = Experiment.model_validate_json(arguments.experiment.read_bytes())
        else:
            experiment = plan_experiment(
                read_config([Path("config/config.yaml"), *arguments.overlays])
            )
        _run(stage, work, experiment, copy_to, alone=not arguments.experiment)
    except (Exception, KeyboardInterrupt) as error:
        message = STOPPED if isinstance(error, KeyboardInterrupt) else explain(error)
        log.error("Error: %s", message or error, exc_info=message is None)
        if experiment and experiment.forced:
            log.error("To go on, leave out -R and -F: they would start finished stages afresh.")
        os._exit(1)  # at once: threads may be waiting for a server that never answers


def _run(stage: str, work: Work, experiment: Experiment, copy_to: str, alone: bool) -> None:
    folder, kept = experiment.folder(stage), experiment.kept_record(stage)
    for needed in (folder, experiment.stage_lock.parent):
        needed.mkdir(parents=True, exist_ok=True)
    # Ranks, their spool and the devices belong to one stage at a time.
    lock = try_lock(experiment.stage_lock)
    if not lock:
        raise UserError("Another stage is running in this folder. Wait for it, or stop it.")
    with lock:
        start_log(stage, experiment.log(stage))
        if alone:
            experiment.save()
        experiment.clear_stamps(stage)
        if kept and kept.exists() and stage in experiment.forced:
            kept.unlink()
            shutil.rmtree(folder)
            folder.mkdir()
        if kept and kept.exists():
            log.info("Reusing %s.", folder)
            record = experiment.record(stage)
        else:
            remove_partials(folder)
            start = time.perf_counter()
            record = {"version": RECORD_VERSION, **_attempt(work, experiment)}
            record["seconds"] = record.get("seconds", 0.0) + time.perf_counter() - start
            log.info("Done in %.0f s.", record["seconds"])
            if kept:
                write_json(kept, record)
        if copy_to:
            write_json(experiment.home / copy_to, record)
            write_json(experiment.stamp(stage), record)
        write_json(experiment.output(stage), record)


def _attempt(work: Work, experiment: Experiment) -> dict[str, Any]:
    try:
        return work(experiment)
    except Damaged as error:  # text that an earlier stage wrote
        for stage in ("prepare", "generate"):
            if error.path.parent == experiment.folder(stage):
                error.path.unlink(missing_ok=True)
                experiment.reopen(stage)
        raise UserError(f"{error} Run the same command again to write it anew.") from None
