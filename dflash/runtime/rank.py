"""One rank, as torchrun starts it: `python -m dflash.runtime.rank JOB_FOLDER`.

Every device has its own process, because compiling in one thread breaks compiled calls in another.
This module does not import torch as it loads, so the rank can choose its GPU first.
"""

import logging
import os
import pkgutil
import shutil
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from dflash.errors import Damaged, explain
from dflash.runtime.job import Job, ShardTask, Status, TrainTask, spool_prefix
from dflash.system import machine
from dflash.system.files import is_locked, try_lock

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

BEAT_SECONDS = 0.25
SAVE_SECONDS = 120.0


class Rank:
    def __init__(self, job: Job, number: int) -> None:
        self.job, self.number, layout = job, number, job.layout
        self.node, self.local_rank = divmod(number, layout.ranks)
        is_target = self.local_rank < layout.targets
        self.role = "target" if is_target else "drafter"
        per_node = layout.targets if is_target else layout.drafters
        # Among the ranks of its role: on this node, and on all.
        self.role_index = self.local_rank if is_target else self.local_rank - layout.targets
        self.index = self.node * per_node + self.role_index
        self.leads = self.index == 0
        self.peers = layout.nodes * per_node
        self.threads = max(1, job.cores // layout.ranks)
        self.spool = job.spool(self.node)
        self.private_folder = job.folder / f"rank-{number}"
        where = f"process {os.getpid()} on {socket.gethostname()}"
        self.status = Status(role=self.role, name=f"{self.role} rank {self.index} ({where})")
        self._idle, self._since = False, time.monotonic()
        self._clock = threading.Lock()

    @property
    def gpus(self) -> list[machine.Gpu]:
        """The GPUs that this rank uses."""
        layout = self.job.layout
        found = machine.visible_gpus()[: layout.gpus]
        return [found[place % len(found)] for place in layout.gpus_of(self.local_rank) if found]

    @property
    def shards(self) -> list[int]:
        """The numbers of the shards that this rank writes."""
        assert isinstance(self.job.task, ShardTask)
        return self.job.task.shards[self.index :: self.peers]

    @property
    def asked_to_stop(self) -> bool:
        return self.job.stop_file.exists()

    def join_peers(self, patience: float) -> None:
        """Start the drafters' process group. A collective fails after `patience` seconds."""
        import torch.distributed as dist

        if self.peers > 1:
            store = dist.FileStore(str(self.job.folder / "drafters.store"), self.peers)
            self._patience = timeout = timedelta(seconds=patience)
            store.set_timeout(timeout)
            dist.init_process_group(
                self.job.layout.backend, None, timeout, self.peers, self.index, store
            )

    def node_peers(self) -> "ProcessGroup | None":
        """The process group of this node's drafters, if several. Every drafter must ask, once."""
        import torch.distributed as dist

        layout = self.job.layout
        if layout.drafters == 1:
            return None
        if layout.nodes == 1:
            return dist.group.WORLD
        return dist.new_subgroups(layout.drafters, timeout=self._patience)[0]

    def tick(self) -> None:
        """Tell the supervisor that this rank is making progress."""
        self.status.ticks += 1

    def report(self, done: int, note: str = "") -> None:
        """Report this rank's part of the progress bar."""
        self.status.done, self.status.note = done, note
        self.tick()

    @contextmanager
    def with_peers(self, blocked: bool = True) -> Iterator[None]:
        """Mark a block as depending on other ranks, so that a stall is not blamed on this one."""
        self.status.blocked = blocked
        yield
        self.status.blocked = False
        self.tick()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Count a block as idle time, spent waiting for rows or for room for them."""
        self.account(idle=True)
        with self.with_peers():
            yield
        self.account(idle=False)

    def account(self, idle: bool | None = None) -> None:
        """Add the time since the last call to the busy or the waiting total.

        Start-up, before the first tick, is not counted.
        """
        with self._clock:
            now = time.monotonic()
            if self.status.ticks and self._idle:
                self.status.waiting_seconds += now - self._since
            elif self.status.ticks:
                self.status.busy_seconds += now - self._since
            self._since, self._idle = now, self._idle if idle is None else idle


def main() -> NoReturn:
    job = Job.model_validate_json((Path(sys.argv[1]) / "job.json").read_bytes())
    rank = Rank(job, int(os.environ["RANK"]))
    signal.signal(signal.SIGTERM, lambda *_: job.stop_file.touch())
    file = try_lock(job.status_file(rank.number))
    assert file, "two ranks have one number"
    descriptor = os.open(file.name, os.O_WRONLY)
    status, writing = rank.status, threading.Lock()
    threading.Thread(target=_beat, args=(rank, descriptor, writing), daemon=True).start()
    try:
        _set_up(rank)
        status.result = pkgutil.resolve_name(job.entry_points[rank.role])(rank)
        status.state = "finished"
    except Exception as error:
        traceback.print_exc()
        writes = job.entry_points[rank.role].endswith(":generate")
        work = "drafter" if rank.role == "drafter" else "generate" if writes else "capture"
        message = explain(error, work)
        status.error = _shortened(message or f"{type(error).__name__}: {error}")
        status.is_user_error = message is not None
        status.damaged = error.path if isinstance(error, Damaged) else None
        status.state = "failed"
    with writing:
        rank.account()
        status.write(descriptor)
        if status.state == "failed":
            _end(rank)
    # Peers may still need this rank's sockets, and its node's spool. The supervisor ends it.
    threading.Event().wait()
    raise AssertionError


def _shortened(message: str) -> str:
    """Cut the middle out of an error message that is too long for the status file.

    A server's log may stand between the cause and the remedy.
    """
    return message if len(message) <= 2600 else f"{message[:600]} …\n{message[-2000:]}"


def _set_up(rank: Rank) -> None:
    print(f"Started {rank.status.name}.", flush=True)
    logger = logging.getLogger("dflash")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.FileHandler(rank.job.messages_file(rank.number), encoding="utf-8"))
    if rank.gpus:
        # Compiled graphs name their device. So each rank's GPU is its cuda:0, as in warmup.
        gpus = machine.visible_gpus()[: rank.job.layout.gpus]
        own = gpus.index(rank.gpus[0])
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.id for gpu in gpus[own:] + gpus[:own])
    if rank.job.layout.targets:
        for stale in rank.spool.parent.glob(f"{spool_prefix()}*"):
            if not stale.name.endswith(rank.job.folder.name):
                shutil.rmtree(stale, ignore_errors=True)
    if rank.job.layout.targets and rank.job.layout.drafters:
        rank.spool.mkdir(mode=0o700, parents=True, exist_ok=True)


def _beat(rank: Rank, descriptor: int, writing: threading.Lock) -> None:
    """Keep the status fresh, and end the rank with its launcher, which torchrun would not do."""
    launcher, job, supervised_at = os.getppid(), rank.job, time.monotonic()
    while True:
        if os.getppid() == launcher and is_locked(job.supervisor_lock):
            supervised_at = time.monotonic()
        elif not _is_saving(rank) or time.monotonic() - supervised_at > SAVE_SECONDS:
            break
        with writing, suppress(OSError):
            rank.status.beats += 1
            rank.account()
            rank.status.write(descriptor)
        time.sleep(BEAT_SECONDS)
    shutil.rmtree(rank.spool, ignore_errors=True)
    _end(rank)


def _is_saving(rank: Rank) -> bool:
    """Whether a training rank was asked to stop, and so may be saving a checkpoint.

    Slurm ends a job's script, and the supervisor with it, before the ranks on its nodes.
    """
    is_training = isinstance(rank.job.task, TrainTask) and rank.status.state == "running"
    return is_training and rank.status.ticks > 0 and rank.asked_to_stop


def _end(rank: Rank) -> NoReturn:
    """Exit the process at once: threads and process groups may be waiting for dead ranks."""
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(0 if rank.status.state == "finished" else 1)


if __name__ == "__main__":
    main()
