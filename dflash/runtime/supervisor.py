"""The supervisor: starts a stage's ranks under torchrun, watches their status, and tidies up."""

import logging
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event
from typing import Any

import psutil

from dflash.config import Config
from dflash.errors import STOPPED, Damaged, UserError
from dflash.planning.experiment import Experiment
from dflash.planning.paths import RANKS
from dflash.planning.topology import Layout
from dflash.runtime import rank
from dflash.runtime.job import Job, ShardTask, Status, TrainTask, spool_prefix
from dflash.runtime.spool import spool_home
from dflash.system import machine
from dflash.system.files import is_locked, try_lock
from dflash.system.progress import Bar, log_file
from dflash.system.secrets import redact, reveal

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
GRACE_SECONDS = 5.0
# The variables that every node gets from this one, by how they begin.
SHARED_VARIABLES = ("HF_", "NCCL_", "GLOO_", "TORCH", "TRITON_", "VLLM_", "DFLASH_", "XDG_CACHE_")


START_UP_SECONDS = 1800.0  # loading a large model from a slow disk shows no progress


class Stopped(UserError):
    """The job was asked to stop, by SIGTERM or Ctrl-C."""


class RankFailure(UserError):
    """A rank has died, stalled or crashed. Starting again may get past it."""


def launch(
    experiment: Experiment,
    layout: Layout,
    entry_points: dict[str, str],
    task: ShardTask | TrainTask,
    bar: tuple[str, int | None, str],
    share: Callable[[], float] | None = None,
) -> list[Status]:
    """Run each role's entry point to its end. `bar` and `share` are for a `Bar`."""
    shutil.rmtree(RANKS, ignore_errors=True)
    RANKS.mkdir(parents=True)
    job = Job(
        experiment=experiment,
        layout=layout,
        entry_points=entry_points,
        task=task,
        folder=Path(tempfile.mkdtemp(prefix="", dir=RANKS)),
        cores=max(1, machine.cores() // (layout.nodes if layout.one_machine else 1)),
    )
    (job.folder / "job.json").write_text(job.model_dump_json(), encoding="utf-8")
    log.info("Running %s.", layout)
    with (
        _signals_ask_to_stop(job) as asked,
        _launchers(job) as launchers,
        Bar(*bar, share) as progress,
    ):
        try:
            return _supervise(job, launchers, progress, asked)
        except (RankFailure, Damaged) as failure:
            if asked.is_set():  # so this is no time to start again
                raise Stopped(f"{STOPPED} While stopping: {failure}") from None
            raise


def clear_spools(config: Config) -> None:
    for spool in spool_home(config).glob(f"{spool_prefix()}*"):
        shutil.rmtree(spool, ignore_errors=True)


def _supervise(job: Job, launchers: list[subprocess.Popen], bar: Bar, asked: Event) -> list[Status]:
    watch = Watch(job)
    relayed: dict[int, int] = {}
    while True:
        stopping = job.stop_file.exists()
        ended = any(launcher.poll() is not None for launcher in launchers)
        try:
            watch.check()
        finally:
            for number in watch.statuses:
                relayed[number] = _relay(job.messages_file(number), relayed.get(number, 0))
        statuses = [watch.statuses[number] for number in sorted(watch.statuses)]
        bar.show(sum(s.done for s in statuses), "".join(s.note for s in statuses))
        if watch.finished("drafter" if job.layout.drafters else "target"):
            return statuses
        # Drafters that have begun save first. For the rest, all that is finished is on disk.
        if stopping and not any(s.role == "drafter" and s.ticks for s in statuses):
            if watch.absent() and not asked.is_set():  # torchrun stops the rest when one dies
                raise RankFailure(f"Ranks {watch.absent()} died as they started. See {log_file()}.")
            raise Stopped(STOPPED)
        if ended:
            raise RankFailure(f"The ranks ended before their work did. See {log_file()}.")
        time.sleep(POLL_SECONDS)


def _relay(path: Path, offset: int) -> int:
    """Log the whole lines that a rank has written since `offset`, and give the new offset."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(offset)
        for line in file:
            if line.endswith(b"\n"):
                log.info("%s", line.decode(errors="replace").rstrip())
                offset += len(line)
    return offset


class Watch:
    """A monitor that tells from the ranks' status files which has failed, died or stalled.

    Changes are timed by the supervisor's own clock, so the nodes' need not agree.
    """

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
            if status.is_user_error:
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


def node_commands(job: Job) -> list[list[str]]:
    """The commands that start torchrun, one per node. They meet through a file, not a port."""
    layout, topology = job.layout, job.experiment.config.topology
    settings = ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600"]
    settings.append(f"OMP_NUM_THREADS={max(1, job.cores // layout.ranks)}")
    if layout.nodes * layout.ranks == 1:  # it has none to meet, and torchrun takes seconds to start
        return [["env", *settings, "RANK=0", sys.executable, "-m", rank.__name__, str(job.folder)]]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={layout.nodes}"]
    torchrun += [f"--nproc-per-node={layout.ranks}", "--rdzv-backend=c10d", "--rdzv-id=dflash"]
    torchrun += [f"--rdzv-endpoint={job.folder.resolve() / 'nodes.store'}"]
    torchrun += ["--rdzv-conf=store_type=file", f"--log-dir={job.folder.resolve() / 'torchrun'}"]
    torchrun += ["-m", rank.__name__, str(job.folder)]
    if job.layout.one_machine:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        settings += [f"GLOO_SOCKET_IFNAME={loopback}", f"NCCL_SOCKET_IFNAME={loopback}"]
        return [["env", *settings, *torchrun]] * layout.nodes
    command = ["env", *settings, *torchrun]
    if topology.node_command:
        command[1:1] = _shared_variables(secret=False)
        remote = f"cd {shlex.quote(str(Path.cwd()))} && exec {shlex.join(command)}"
        if _shared_variables(secret=True):  # through standard input: see _start
            remote = f'read -r secrets; eval "$secrets"; {remote}'
        prefixes = (topology.node_command.replace("{node}", str(n)) for n in range(layout.nodes))
        return [[*map(reveal, shlex.split(prefix)), remote] for prefix in prefixes]
    on_each_node = [f"--nodes={layout.nodes}", f"--ntasks={layout.nodes}", "--ntasks-per-node=1"]
    return [["srun", *on_each_node, "--overlap", "--whole", "--cpu-bind=none", *command]]


def _shared_variables(secret: bool) -> list[str]:
    """The environment variables that ranks need and ssh would not pass on, as NAME=value."""
    return [
        f"{name}={value}"
        for name, value in os.environ.items()
        if name.startswith(SHARED_VARIABLES) and (redact(value) != value) == secret
    ]


@contextmanager
def _launchers(job: Job) -> Iterator[list[subprocess.Popen]]:
    lock, launchers = try_lock(job.supervisor_lock), []
    assert lock, "the job's folder is new"
    try:
        with log_file().open("ab") as output:
            for command in node_commands(job):
                # In a session of its own, so that a signal to ours cannot cut a save short.
                launchers.append(_start(command, output))
        yield launchers
    finally:
        family = []
        for launcher in launchers:
            with suppress(psutil.NoSuchProcess):
                if launcher.poll() is None:
                    process = psutil.Process(launcher.pid)
                    family += [*process.children(recursive=True), process]
        job.stop_file.unlink(missing_ok=True)  # or ranks would stay, to save
        lock.close()
        if not job.layout.one_machine:  # those ranks see the free lock, and tidy up
            psutil.wait_procs(family, GRACE_SECONDS)
            for launcher in launchers:
                launcher.terminate()
            psutil.wait_procs(family, GRACE_SECONDS)
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(family, GRACE_SECONDS)
        clear_spools(job.experiment.config)
        shutil.rmtree(job.folder.parent, ignore_errors=True)


def _start(command: list[str], output: Any) -> subprocess.Popen:
    """Start a node's launcher, with secrets on standard input: any user can read a command line."""
    reading, writing = os.pipe()
    if secrets := _shared_variables(secret=True):
        os.write(writing, f"export {shlex.join(secrets)}\n".encode())
    os.close(writing)
    try:
        with os.fdopen(reading) as given:
            return subprocess.Popen(
                command, stdin=given, stdout=output, stderr=output, start_new_session=True
            )
    except FileNotFoundError:
        raise UserError(
            f"Cannot start the nodes: there is no program {command[0]}. Check "
            "topology.node_command, or Slurm's installation."
        ) from None


@contextmanager
def _signals_ask_to_stop(job: Job) -> Iterator[Event]:
    asked = Event()

    def ask(*_: object) -> None:
        asked.set()
        with suppress(OSError):
            job.stop_file.touch()

    before = {number: signal.signal(number, ask) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield asked
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
