"""The supervisor: starts a stage's ranks under torchrun, watches them, and tidies up."""

import logging
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event
from typing import Any

import psutil

from dflash.errors import STOPPED, Damaged, UserError
from dflash.experiment import Experiment
from dflash.runtime.job import Job, Status, spool_prefix
from dflash.runtime.spool import spool_home
from dflash.runtime.topology import Layout
from dflash.runtime.watch import RankFailure, Watch
from dflash.system import machine
from dflash.system.files import try_lock
from dflash.system.progress import Bar, log_file

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
GRACE_SECONDS = 5.0


class Stopped(UserError):
    """The job was asked to stop, by SIGTERM or Ctrl-C."""


def launch(
    experiment: Experiment,
    layout: Layout,
    modules: dict[str, str],
    details: dict[str, Any],
    bar: tuple[str, int | None, str],
) -> list[Status]:
    """Run `work(rank)` of each role's module to its end. `bar` is a title, a total and a unit."""
    home = experiment.results / "cache" / "ranks"
    shutil.rmtree(home, ignore_errors=True)
    home.mkdir(parents=True)
    job = Job(
        experiment=experiment,
        layout=layout,
        modules=modules,
        details=details,
        folder=Path(tempfile.mkdtemp(prefix="", dir=home)),
        cores=max(1, machine.cores() // (layout.nodes if layout.one_machine else 1)),
    )
    (job.folder / "job.json").write_text(job.model_dump_json(), encoding="utf-8")
    log.info("Running %s.", layout)
    with _signals_ask_to_stop(job) as asked, _launchers(job) as launchers, Bar(*bar) as progress:
        try:
            return _supervise(job, launchers, progress, asked)
        except (RankFailure, Damaged) as failure:
            if asked.is_set():  # so this is no time to start again
                raise Stopped(f"{STOPPED} While stopping: {failure}") from None
            raise


def clear_spools(experiment: Experiment) -> None:
    for spool in spool_home(experiment.config).glob(f"{spool_prefix(experiment)}*"):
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
            raise RankFailure(f"torchrun ended before its ranks did. {log_file()} has its output.")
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


def node_commands(job: Job) -> list[list[str]]:
    """What starts torchrun on every node. They meet through a file, not through a port."""
    layout, topology = job.layout, job.experiment.config.topology
    settings = ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600"]
    settings.append(f"OMP_NUM_THREADS={max(1, job.cores // layout.ranks)}")
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={layout.nodes}"]
    torchrun += [f"--nproc-per-node={layout.ranks}", "--rdzv-backend=c10d", "--rdzv-id=dflash"]
    torchrun += [f"--rdzv-endpoint={job.folder.resolve() / 'nodes.store'}"]
    torchrun += ["--rdzv-conf=store_type=file", f"--log-dir={job.folder.resolve() / 'torchrun'}"]
    torchrun += ["-m", "dflash.runtime.rank", str(job.folder)]
    if job.layout.one_machine:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        settings += [f"GLOO_SOCKET_IFNAME={loopback}", f"NCCL_SOCKET_IFNAME={loopback}"]
        return [["env", *settings, *torchrun]] * layout.nodes
    command = ["env", *settings, *torchrun]
    if topology.node_command:
        remote = f"cd {shlex.quote(str(Path.cwd()))} && exec {shlex.join(command)}"
        prefixes = (topology.node_command.replace("{node}", str(n)) for n in range(layout.nodes))
        return [[*shlex.split(prefix), remote] for prefix in prefixes]
    spread = [f"--nodes={layout.nodes}", f"--ntasks={layout.nodes}", "--ntasks-per-node=1"]
    return [["srun", *spread, "--overlap", "--whole", "--cpu-bind=none", *command]]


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
        clear_spools(job.experiment)
        shutil.rmtree(job.folder.parent, ignore_errors=True)


def _start(command: list[str], output: Any) -> subprocess.Popen:
    try:
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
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
