"""An engine's programs as child processes: guarded, logged, and explained when they fail."""

import logging
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from dflash.engines import guard
from dflash.engines.address import Address
from dflash.engines.http import Connection, RequestFailure
from dflash.errors import UserError
from dflash.system.progress import Bar
from dflash.system.secrets import shell_line

log = logging.getLogger(__name__)

TAIL_LINES = 25
START_SECONDS = 3600.0  # a large model may come from a slow disk, and then compile
POLL_SECONDS, HEALTH_SECONDS = 0.25, 5.0


class Process:
    def __init__(self, command: Sequence[str], log_file: Path, env: Mapping[str, str]) -> None:
        self.log_file, self.started = log_file, time.monotonic()
        log_file.parent.mkdir(parents=True, exist_ok=True)
        with log_file.open("w", encoding="utf-8") as output:
            print(f"$ {shell_line(command)}", file=output, flush=True)
            self.guard = subprocess.Popen(
                [sys.executable, "-m", guard.__name__, *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=env,
                start_new_session=True,  # so that it outlives a signal to the stage's group
            )

    def close(self) -> None:
        assert self.guard.stdin
        self.guard.stdin.close()
        self.guard.wait()

    def wait_until(self, title: str, ready: Callable[[], bool]) -> bool:
        """Wait until `ready`, showing the log's last line. False if the process ends first."""
        with Bar(title, None, "second") as bar:
            while not ready():
                if self.guard.poll() is not None:
                    return False
                bar.show(int(self.seconds), self.tail(1).rpartition("] ")[2][:80])
                time.sleep(POLL_SECONDS)
        return True

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def tail(self, lines: int) -> str:
        return "\n".join(self.output().strip().splitlines()[-lines:])

    def output(self) -> str:
        return self.log_file.read_text("utf-8", "replace").partition("\n")[2]

    def failure(self, what: str, remedy: str) -> UserError:
        status = self.guard.poll()
        ended = "" if status is None else f" (exit status {status})"
        # vLLM's last lines are those of its front end. The cause is its engine's, further up.
        errors = re.findall(r"(?m)^(?!.*WARNING).*?\b(\w+Error: .*)", self.output())
        first = f"\nIts first error: {errors[0][:600]}" if errors else ""
        lines = "".join(f"\n  | {line[:300]}" for line in self.tail(TAIL_LINES).splitlines())
        return UserError(f"{what}{ended}. {self.log_file} ends with:{lines}{first}\n{remedy}")


def run(
    title: str,
    command: Sequence[str | Path],
    log_file: Path,
    remedy: str,
    env: Mapping[str, str] = os.environ,
) -> str:
    """Run a command to its end, and give its output."""
    with closing(Process([str(word) for word in command], log_file, env)) as process:
        process.wait_until(title, lambda: False)
        if process.guard.returncode:
            raise process.failure(f"{title} failed", remedy)
        return process.output()


def start_server(
    name: str,
    command: Sequence[str],
    address: Address,
    log_file: Path,
    remedy: str,
    env: Mapping[str, str],
    on_poll: Callable[[], None] = lambda: None,
) -> Process:
    """Start a server, and return its process once it is ready."""
    address.clear()
    connection = Connection(address.url, address.key, HEALTH_SECONDS)
    process = Process([*command, *address.flags], log_file, {**env, **address.env})

    def ready() -> bool:
        on_poll()
        if process.seconds > START_SECONDS:
            raise process.failure(f"{name} was not ready within {START_SECONDS:.0f} s", remedy)
        return connection.is_healthy()

    with ExitStack() as unless_ready:
        unless_ready.callback(process.close)
        if not process.wait_until(f"Starting {name}", ready):
            raise process.failure(f"{name} ended as it started", remedy)
        unless_ready.pop_all()
    log.info("%s was ready after %.0f s.", name, process.seconds)
    return process


@contextmanager
def serving(
    name: str,
    command: Sequence[str],
    address: Address,
    log_file: Path,
    remedy: str,
    env: Mapping[str, str],
) -> Iterator[None]:
    """Run a server for as long as the block lasts."""
    with closing(start_server(name, command, address, log_file, remedy, env)) as process:
        try:
            yield
        except RequestFailure as error:
            with suppress(subprocess.TimeoutExpired):  # it may be on its way down
                process.guard.wait(3)
            fate = "died" if process.guard.returncode is not None else "failed a request"
            raise process.failure(f"{error} {name} {fate}", remedy) from None
