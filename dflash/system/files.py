"""Atomic file writes, and file locks that end with their process."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

PARTIAL = ".partial"


def user_path(text: str) -> Path:
    """A path with ~ expanded. Unlike pathlib's method, this leaves an unknown ~user as it is."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


@contextmanager
def atomic(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a name to write to, which becomes `path` if the block succeeds.

    `durable` waits for the disk, so that the file also survives a power cut.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}{PARTIAL}")
    try:
        yield partial
        if durable:
            with partial.open("rb") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partials(folder: Path) -> None:
    """Delete the temporary files that killed writers left in `folder`.

    Those of safetensors are included: it writes under a hidden name of its own.
    """
    for leftover in [*folder.glob(f"*{PARTIAL}"), *folder.glob(".tmp*")]:
        leftover.unlink()


def remove(path: Path) -> None:
    """Remove a file, a link or a folder. A folder is first moved aside, so none is left in half."""
    if path.is_dir() and not path.is_symlink():
        if path.suffix != PARTIAL:
            remove(aside := path.with_name(path.name + PARTIAL))
            path = path.rename(aside)
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def write_text(path: Path, text: str, *, durable: bool = True) -> None:
    with atomic(path, durable=durable) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any, *, durable: bool = True) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n", durable=durable)


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def try_lock(path: Path, *, shared: bool = False) -> IO[bytes] | None:
    """Lock `path` until the returned file is closed, or give None if another process holds it."""
    file = path.open("a+b")
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def is_locked(path: Path) -> bool:
    """Whether a living process holds the exclusive lock on `path`."""
    if not path.exists():
        return False
    if probe := try_lock(path, shared=True):
        probe.close()
    return probe is None


def folder_bytes(*folders: Path) -> int:
    """The total size of the files under these folders, in bytes.

    Hard links count once, and symbolic ones are not followed. Files may vanish meanwhile.
    """
    sizes = {}
    for parent, _, names in (level for folder in folders for level in os.walk(folder)):
        for name in names:
            with suppress(FileNotFoundError):
                status = Path(parent, name).lstat()
                sizes[status.st_dev, status.st_ino] = status.st_size
    return sum(sizes.values())


def size_text(count: float) -> str:
    power = next((power for power in (4, 3, 2) if count >= 1024**power), 1)
    return f"{count / 1024**power:,.1f} {' KMGT'[power]}iB"
