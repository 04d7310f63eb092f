"""What a stage's supervisor and its ranks share: a folder with the job, and each rank's status.

They talk through files and locks alone, which works across nodes and needs no open port.
"""

import hashlib
import os
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from dflash.planning.experiment import Experiment
from dflash.planning.topology import Layout
from dflash.runtime.spool import spool_home

STATUS_BYTES = 16384


class Job(BaseModel):
    experiment: Experiment
    layout: Layout
    modules: dict[str, str]  # for each role, the module whose `work(rank)` is run
    details: dict[str, Any]
    folder: Path
    cores: int

    @property
    def supervisor_lock(self) -> Path:
        """Ranks end when nobody holds this."""
        return self.folder / "supervisor.lock"

    @property
    def stop_file(self) -> Path:
        """Made by any process that gets SIGTERM."""
        return self.folder / "stop"

    def status_file(self, number: int) -> Path:
        """Locked by its rank for as long as that lives."""
        return self.folder / f"rank-{number}.status"

    def messages_file(self, number: int) -> Path:
        return self.folder / f"rank-{number}.messages"

    def spool(self, node: int) -> Path:
        return (
            spool_home(self.experiment.config)
            / f"{spool_prefix(self.experiment)}{node}-{self.folder.name}"
        )


def spool_prefix(experiment: Experiment) -> str:
    """The same for all runs of a working folder, so that each can clear what a killed one left."""
    place = hashlib.sha256(os.fsencode(experiment.results.resolve())).hexdigest()[:12]
    return f"dflash-spool-{place}-"


class Status(BaseModel):
    role: str
    name: str
    state: Literal["running", "finished", "failed"] = "running"
    beats: int = 0  # counted by a thread: the process is being run
    ticks: int = 0  # counted by the main thread: the work is moving
    blocked: bool = False  # by another rank
    done: int = 0
    note: str = ""
    busy_seconds: float = 0.0
    waiting_seconds: float = 0.0
    error: str = ""
    mendable: bool = False  # by the user, and not by a restart
    damaged: Path | None = None
    result: dict[str, Any] = {}

    def write(self, descriptor: int) -> None:
        """In place and at a fixed size, so that a full disk can still be reported."""
        os.pwrite(descriptor, self.model_dump_json().encode().ljust(STATUS_BYTES), 0)

    @classmethod
    def read(cls, path: Path) -> "Status | None":
        try:
            return cls.model_validate_json(path.read_bytes())
        except (OSError, ValidationError):  # not there yet, or being written
            return None
