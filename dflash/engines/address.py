"""Where a server that we start listens, so that no other user of the machine can use it."""

import secrets
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from dflash.engines.http import UNIX

LONGEST_HOME = 80  # bytes; a socket's whole path has at most 107


@dataclass(frozen=True)
class Address:
    url: str
    flags: list[str]  # that have the server listen there
    key: str = ""
    key_variable: str = ""  # from which the server reads it: anyone can read a command line

    @property
    def env(self) -> dict[str, str]:
        return {self.key_variable: self.key} if self.key else {}

    def clear(self) -> None:
        """Remove the socket that a dead server left, which the next could not bind."""
        if self.url.startswith(UNIX):
            Path(self.url.removeprefix(UNIX)).unlink(missing_ok=True)


@contextmanager
def private_socket(home: Path | None = None) -> Iterator[Address]:
    """A Unix socket for vLLM in a private folder, since vLLM's key leaves /invocations open."""
    home = (home or Path(tempfile.gettempdir())).absolute()
    home = home if len(bytes(home)) <= LONGEST_HOME else Path("/tmp")
    home.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory("", "dflash-", home, ignore_cleanup_errors=True) as folder:
        yield Address(f"{UNIX}{folder}/vllm", ["--uds", f"{folder}/vllm"])


@contextmanager
def keyed_port(key_variable: str) -> Iterator[Address]:
    """A free loopback port, with a random key."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--host", "127.0.0.1", "--port", str(port)]
    yield Address(f"http://127.0.0.1:{port}", flags, secrets.token_hex(16), key_variable)
