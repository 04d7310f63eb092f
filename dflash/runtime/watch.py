"""Judging a job's ranks by their status files: which has failed, died or stalled."""

import time
from collections.abc import Callable

from dflash.errors import Damaged, UserError
from dflash.runtime.job import Job, Status
from dflash.system.files import is_locked

START_UP_SECONDS = 1800.0  # loading a large model from a slow disk shows no progress


class RankFailure(UserError):
    """A rank has died, stalled or crashed. Starting again may get past it."""


class Watch:
    """Changes are timed by the supervisor's own clock, so the nodes' need not agree."""

    def __init__(self, job: Job, clock: Callable[[], float] = time.monotonic) -> None:
        self.job, self.clock = job, clock
        self.count = job.layout.nodes * job.layout.ranks
        self.patience = job.experiment.config.topology.stall_seconds
        self.statuses: dict[int, Status] = {}
        self.started = clock()
        self._beat_at: dict[int, float] = {}
        self._tick_at: dict[int, float] = {}

    def finished(self, role: str) -> bool:
        states = {status.state for status in self.statuses.values() if status.role == role}
        return len(self.statuses) == self.count and states == {"finished"}

    def absent(self) -> list[int]:
        return sorted(set(range(self.count)) - set(self.statuses))

    def check(self) -> None:
        """Read the statuses, and raise if the job cannot go on."""
        dead = [number for number in range(self.count) if not self._refresh(number)]
        failed = [status for status in self.statuses.values() if status.state == "failed"]
        for status in failed:
            if status.damaged:
                raise Damaged(status.damaged, f"found by {status.name}")
            if status.mendable:
                raise UserError(status.error)
        # When a rank is killed its peers fail too, so the killed one is named first.
        for status in (self.statuses[number] for number in dead):
            if status.state != "failed":
                raise RankFailure(f"{status.name} died: it was killed, or ran out of memory.")
        if failed:
            raise RankFailure(" ".join(f"{s.name} failed with {s.error}." for s in failed[:3]))
        if stalled := self._stalled():
            raise RankFailure(f"{', '.join(stalled)} stalled for {self.patience:g} s or more.")

    def _refresh(self, number: int) -> bool:
        """Take in a rank's status, and say whether it may be alive."""
        path, old = self.job.status_file(number), self.statuses.get(number)
        alive = old is None or is_locked(path)  # before reading, so that last words are not missed
        if new := Status.read(path):
            self.statuses[number] = new
            if old is None or new.beats != old.beats:
                self._beat_at[number] = self.clock()
            if old is None or (new.ticks, new.blocked) != (old.ticks, old.blocked):
                self._tick_at[number] = self.clock()
        return alive

    def _stalled(self) -> list[str]:
        now, start_up = self.clock(), max(self.patience, START_UP_SECONDS)
        running = {n: status for n, status in self.statuses.items() if status.state == "running"}
        if stopped := [
            s.name for n, s in running.items() if now - self._beat_at[n] > self.patience
        ]:
            return stopped
        if absent := self.absent():
            return [f"the start of ranks {absent}"] if now - self.started > start_up else []
        allowed = self.patience if all(status.ticks for status in running.values()) else start_up
        quiet = [status for n, status in running.items() if now - self._tick_at[n] > allowed]
        hung = [status for status in quiet if not status.blocked]
        return [status.name for status in hung or (quiet if len(quiet) == len(running) else [])]
