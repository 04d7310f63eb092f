"""Running the workflow, and the judge, for the round that is under way."""

import logging
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from signal import SIGTERM
from typing import Any

import yaml

from dflash.engines.guard import die_with_parent
from dflash.errors import UserError
from dflash.follow.scores import Job, Judged
from dflash.follow.state import Home, State
from dflash.planning.experiment import Experiment
from dflash.planning.overlays import read_config
from dflash.planning.paths import RUN_LOCK, SAVED, STAGE_LOCK
from dflash.planning.resolve import plan_experiment
from dflash.system.files import is_locked, write_text
from dflash.system.progress import last_error

log = logging.getLogger("dflash")

AGAIN = "Mend what it says, and run `follow` again: the round goes on."


class Diverged(UserError):
    """The failure of a round whose training diverged. Another try would too."""


@dataclass
class Workbench:
    home: Home
    state: State
    cores: str
    save: Callable[[], None]  # the state

    @property
    def experiment(self) -> Experiment:
        return Experiment.model_validate_json((self.home.workbench / SAVED).read_bytes())

    def run(self, goal: str, settings: dict[str, Any]) -> Experiment:
        """Run Snakemake up to a rule, with these settings over the user's."""
        overlay, saved = self.home.workbench / "round.yaml", self.home.workbench / SAVED
        write_text(overlay, yaml.safe_dump({"name": self.home.workbench.name, **settings}))
        words = [goal, "--cores", self.cores, "--configfile", *self.state.overlays, str(overlay)]
        self._note_caches()  # of a run that was killed
        saved_at = saved.exists() and saved.stat().st_mtime_ns
        status = self._call("snakemake", words)
        if not status and saved.stat().st_mtime_ns == saved_at:  # it had nothing to do
            overlays = "config/config.yaml", *self.state.overlays, str(overlay)
            plan_experiment(read_config([*map(Path, overlays)])).save()
        self._note_caches()
        error = last_error(self.home.workbench / "logs", saved) if saved.exists() else None
        if status and error and "Training diverged" in error[1]:
            raise Diverged(error[1].partition(" Any checkpoint")[0])
        if status and not (goal == "all" and self.experiment.paths.marker("report").exists()):
            raise UserError(f"The workflow failed{f' in {error[0]}' if error else ''}. {AGAIN}")
        return self.experiment

    def judge(self, job: Job) -> Judged:
        if self._call("dflash.follow.judge", [job.model_dump_json()]):
            raise UserError(f"The drafters could not be scored. {AGAIN}")
        return Judged.model_validate_json(job.result.read_bytes())

    def _note_caches(self) -> None:
        if (self.home.workbench / SAVED).exists():
            names = self.experiment.paths.caches.values()
            self.state.leftovers = sorted({*self.state.leftovers, *names})
        self.save()

    def _call(self, module: str, words: Sequence[str]) -> int:
        """Run a module once the folder is free. It is asked to stop when this process ends."""
        if is_locked(RUN_LOCK) or is_locked(STAGE_LOCK):
            log.info("Waiting for the run that is alive in %s.", Path.cwd())
        while is_locked(RUN_LOCK) or is_locked(STAGE_LOCK):
            time.sleep(1)
        command = [sys.executable, "-m", module, *words]
        with subprocess.Popen(command, preexec_fn=partial(die_with_parent, SIGTERM)) as process:
            try:
                return process.wait()
            except KeyboardInterrupt:  # training saves first
                process.terminate()
                process.wait()
                raise
