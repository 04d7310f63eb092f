"""What a stage's supervisor and its ranks share: a folder with the job, and each rank's status.

They talk through files and locks alone, which works across nodes and needs no open port.
"""

import hashlib
import logging
import os
import statistics
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from dflash.drafter.spec import DrafterSpec
from dflash.planning.experiment import Experiment
from dflash.planning.paths import LANE, RESULTS
from dflash.planning.records import CompileTotals, RankTimes, Throughput
from dflash.planning.topology import Layout
from dflash.planning.train_state import TrainState
from dflash.runtime.spool import spool_home

log = logging.getLogger(__name__)

STATUS_BYTES = 16384


class ShardTask(BaseModel):
    """The task of a generate or capture job: the shards to write."""

    shards: list[int]  # the numbers of those to write


class TrainTask(BaseModel):
    spec: DrafterSpec
    corpus: str  # its digest
    spool_capacity: int | None  # None if the states are cached
    step_seconds: float  # as warmup predicts


class RankResult(BaseModel):
    tokens: int = 0
    agreed: int = 0  # of those, the target's own first choices
    seconds: float = 0.0
    compile: dict[str, int] = {}  # see device.compile_counts
    progress: TrainState | None = None  # of a drafter rank
    peak_gib: float | None = None  # the same
    fp8: bool = False  # whether it trained in that


class Job(BaseModel):
    experiment: Experiment
    layout: Layout
    entry_points: dict[str, str]  # for each role, a function from Rank to RankResult
    task: ShardTask | TrainTask
    folder: Path
    cores: int

    @property
    def supervisor_lock(self) -> Path:
        """The lock file that the supervisor holds. Ranks end when nobody holds it."""
        return self.folder / "supervisor.lock"

    @property
    def stop_file(self) -> Path:
        """The file that asks the job to stop. Any process that gets SIGTERM makes it."""
        return self.folder / "stop"

    def status_file(self, number: int) -> Path:
        """The path of a rank's status file, which the rank keeps locked while it lives."""
        return self.folder / f"rank-{number}.status"

    def messages_file(self, number: int) -> Path:
        return self.folder / f"rank-{number}.messages"

    def spool(self, node: int) -> Path:
        return spool_home(self.experiment.config) / f"{spool_prefix()}{node}-{self.folder.name}"


def spool_prefix() -> str:
    """The name prefix of this working folder's spool folders.

    It is the same for all runs, so that each can clear what a killed one left.
    """
    digest = hashlib.sha256(os.fsencode(RESULTS.resolve() / LANE.lstrip("0"))).hexdigest()[:12]
    return f"dflash-spool-{digest}-"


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
    is_user_error: bool = False  # by the user, and not by a restart
    damaged: Path | None = None
    result: RankResult = RankResult()

    def write(self, descriptor: int) -> None:
        """Write the status in place at a fixed size, so that a full disk can still be reported."""
        os.pwrite(descriptor, self.model_dump_json().encode().ljust(STATUS_BYTES), 0)

    @classmethod
    def read(cls, path: Path) -> "Status | None":
        try:
            return cls.model_validate_json(path.read_bytes())
        except (OSError, ValidationError):  # not there yet, or being written
            return None


def throughput(layout: Layout, ranks: list[Status], engine: str) -> Throughput:
    tokens, seconds = sum(r.result.tokens for r in ranks), max(r.result.seconds for r in ranks)
    return Throughput(tokens_per_s=tokens / seconds, topology=str(layout), engine=engine)


def sides(ranks: list[Status]) -> dict[str, RankTimes]:
    times = {}
    for role in dict.fromkeys(rank.role for rank in ranks):
        side = [rank for rank in ranks if rank.role == role]
        times[role] = RankTimes(
            ranks=len(side),
            busy_seconds=statistics.mean(rank.busy_seconds for rank in side),
            waiting_seconds=statistics.mean(rank.waiting_seconds for rank in side),
        )
    return times


def compiled_after_warmup(ranks: list[Status], warm_graphs: dict[str, int]) -> CompileTotals:
    """Sum the ranks' compile counts, and warn if any compiled after warmup.

    `warm_graphs` is how many graphs warmup traced for each role.
    """
    counts = [(rank.role, rank.result.compile) for rank in ranks if rank.result.compile]
    totals = CompileTotals(
        cache_hits=sum(own["cache_hits"] for _, own in counts),
        cache_misses=sum(own["cache_misses"] for _, own in counts),
        recompiles=sum(max(0, own["graphs"] - warm_graphs[role]) for role, own in counts),
    )
    if totals.cache_misses or totals.recompiles:
        log.warning("Ranks compiled after warmup (%s). `-R warmup` fills the cache anew.", totals)
    return totals
