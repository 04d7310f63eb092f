"""The spool: a bounded ring of shards between one node's target ranks and its drafter ranks.

Rows are numbered in the sampler's order. Row n replaces row n - capacity, and may be
written only once that one has been read. So the limit holds without a lock, and the oldest unread
row is never kept out by later ones.
"""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from dflash.config import Config
from dflash.errors import UserError
from dflash.system.files import user_path, write_text

POLL_SECONDS = 0.005
MAX_CAPACITY = 256  # running further ahead gains nothing


def row_bytes(config: Config, token_bytes: int) -> int:
    """The most bytes that a row's shard takes. Tokens, masks, offsets and checksums add little."""
    return config.train.row_tokens * (token_bytes + 24) + 8192


def spool_capacity(config: Config, token_bytes: int) -> int:
    capacity = int(config.topology.spool_gib * 2**30) // row_bytes(config, token_bytes)
    if not capacity:
        raise UserError(
            f"One row of hidden states takes {row_bytes(config, token_bytes) / 2**30:.3g} GiB. "
            "Raise topology.spool_gib to several times that."
        )
    return min(capacity, MAX_CAPACITY)


def spool_home(config: Config) -> Path:
    return user_path(config.topology.spool_dir or tempfile.gettempdir())


def spool_problem(config: Config, token_bytes: int) -> str | None:
    """Why this machine cannot hold the spool, if it cannot."""
    needed = spool_capacity(config, token_bytes) * row_bytes(config, token_bytes)
    return room_problem(config, needed, "The spool", shrinks=True)


def room_problem(config: Config, needed: int, what: str, shrinks: bool = False) -> str | None:
    """Why topology.spool_dir cannot take so many bytes here, if it cannot."""
    home = spool_home(config)
    if not home.is_dir() or not os.access(home, os.W_OK):
        return f"The spool cannot be written. Run `mkdir -p {home}`, or set topology.spool_dir."
    if needed > (free := shutil.disk_usage(home).free):
        smaller = f"`topology: {{spool_gib: {free / 2**31:.2g}}}`, or " * shrinks
        return (
            f"{what} may take {needed / 2**30:.1f} GiB, and {home} has {free / 2**30:.1f} free. "
            f"Set {smaller}another topology.spool_dir."
        )
    return None


@dataclass(frozen=True)
class Spool:
    folder: Path
    capacity: int

    def start(self, done: int) -> None:
        """Tell the targets how many steps the drafters' checkpoint holds."""
        write_text(self.folder / "start", str(done), durable=False)

    def wait_for_start(self) -> int:
        return int(_wait_for(self.folder / "start").read_text())

    def reserve(self, number: int) -> Path:
        """Wait until there is room for this row, and give the path to write it to."""
        if number >= self.capacity:
            _wait_for(self.folder / f"room-{number}").unlink()
        return self._path(number)

    @contextmanager
    def take(self, number: int) -> Iterator[Path]:
        """Wait for this row's shard, lend it, and then make room for a later one."""
        path = _wait_for(self._path(number))
        yield path
        path.unlink()
        (self.folder / f"room-{number + self.capacity}").touch()

    def _path(self, number: int) -> Path:
        return self.folder / f"row-{number}.arrow"


def _wait_for(path: Path) -> Path:
    while not path.exists():  # a writer that never comes is the supervisor's to notice
        time.sleep(POLL_SECONDS)
    return path
