"""Sealing the data files, so that a run reads what it planned however a log grows or is rotated.

The sealed part is a file's bytes at the time of planning, without a last line that is still being
written. Planning keeps only its size and its hashes.
"""

import json
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import IO

import pyarrow as pa
import xxhash

from dflash.config import AGE
from dflash.data.files import open_unpacked
from dflash.data.index import Files
from dflash.errors import UserError
from dflash.planning.hashes import HashCache, digest_of
from dflash.sources import Seal, Source
from dflash.system.files import PARTIAL

LONGEST_LINE = 2**24  # bytes, that are searched for a line's end
DAY = 86400  # seconds
UNITS = {"h": 3600, "d": DAY, "w": 7 * DAY}


def sealed(sources: list[Source], hashes: HashCache) -> list[Source]:
    """The sources with their seals. A file that is empty is left out, unless all are."""
    found = [
        one if one.hub else one.model_copy(update={"seal": _seal(one, hashes)}) for one in sources
    ]
    return [one for one in found if not one.seal or one.seal.size] or found


def was_edited(source: Source) -> bool:
    """Whether a file's sealed part has changed. That of a rotated file has only moved away."""
    path, seal = Path(source.paths[0]), source.seal
    with suppress(FileNotFoundError), path.open("rb") as file:
        if seal and digest_of(file, seal.size) != seal.digest:
            file.seek(0)
            lines = map(_line_hash, iter(lambda: file.readline(LONGEST_LINE), b""))
            return any(line in seal.lines for line in lines)
    return False


def cutoff(since: str) -> float | None:
    """data.since, in seconds since 1970. An age counts from this hour's or day's start."""
    if age := AGE.fullmatch(since):
        step = min(UNITS[age[2]], DAY)
        return time.time() // step * step - int(age[1]) * UNITS[age[2]]
    if not since:
        return None
    moment = datetime.fromisoformat(since)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def as_they_are(sources: Sequence[Source]) -> Files:
    """The sources' files that are there now, for a look that stores nothing."""
    return [(path, None) for source in sources for path in source.files() if path.exists()]


def first_files(sources: Sequence[Source]) -> Files:
    """As `as_they_are`, but only those of each source's first path."""
    return as_they_are([one.model_copy(update={"paths": one.paths[:1]}) for one in sources])


@contextmanager
def sealed_files(sources: Sequence[Source], scratch: Path) -> Iterator[list[Files]]:
    """Each source's files as they were sealed. Raises if one no longer is.

    A file that was written today may be live, so its sealed part is copied to `scratch` first.
    """
    with ExitStack() as stack:
        yield [
            [stack.enter_context(_as_sealed(one, one.seal, scratch / f"source-{n}{PARTIAL}"))]
            if one.seal
            else [(path, None) for path in one.files()]
            for n, one in enumerate(sources)
        ]


@contextmanager
def _as_sealed(source: Source, seal: Seal, copy: Path) -> Iterator[tuple[Path, Path | None]]:
    path = Path(source.paths[0])
    changed = UserError(
        f"{path} has changed since this run was planned. Run the same command again to use it as "
        "it is now, or first put it back to go on as before."
    )
    before = _stamp(path)
    if before and before[0] == seal.size and before[1] < time.time() - DAY:
        with path.open("rb") as file:
            if digest_of(file, seal.size) != seal.digest:
                raise changed
        yield path, None
        if _stamp(path) != before:
            raise changed
        return
    try:
        # The log may be rotated again while it is looked for.
        if not any(_copied(one, seal, copy) for _ in range(2) for one in _rotations(path)):
            raise changed
        yield path, copy
    finally:
        copy.unlink(missing_ok=True)


def _rotations(path: Path) -> list[Path]:
    """A file, and then those beside it to which a rotation may have moved its lines."""
    stem = path.name.partition(".")[0]
    return [path, *sorted(one for one in path.parent.iterdir() if one.name.startswith(stem))]


def _copied(path: Path, seal: Seal, copy: Path) -> bool:
    """Copy the sealed part from this file, which may have been compressed since, if it has it."""
    for opened in (lambda: path.open("rb"), lambda: open_unpacked(path)):
        with ExitStack() as stack:
            try:
                file = stack.enter_context(opened())
                first = file.readline(min(seal.size, LONGEST_LINE))
            except (OSError, pa.ArrowException):
                continue
            if _line_hash(first) == seal.lines[0]:
                with copy.open("wb") as written:
                    if digest_of(file, seal.size, first, written) == seal.digest:
                        return True
    return False


def _seal(source: Source, hashes: HashCache) -> Seal:
    with (path := Path(source.paths[0])).open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        first = file.readline(min(size, LONGEST_LINE))
        last = _last_line(file, size)
        is_jsonl = is_json(first) if len(last) < size else path.suffix != ".json"
        if is_jsonl and last.startswith(b"{") and not (last.endswith(b"\n") or is_json(last)):
            size -= len(last)
            last = _last_line(file, size)
        lines = [_line_hash(first[:size]), _line_hash(last)]
        return Seal(size=size, digest=hashes.of_start(path, file, size), lines=lines)


def _last_line(file: IO[bytes], end: int) -> bytes:
    for length in (2**16, LONGEST_LINE):
        file.seek(start := max(0, end - length))
        tail = file.read(end - start)
        if (at := tail.rfind(b"\n", 0, -1)) >= 0 or not start:
            return tail[at + 1 :]
    return b""


def is_json(line: bytes) -> bool:
    with suppress(ValueError, RecursionError):
        return bool(json.JSONDecoder(strict=False).raw_decode(line.decode("utf-8-sig", "replace")))
    return False


def _line_hash(line: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(line.rstrip())


def _stamp(path: Path) -> tuple[int, float] | None:
    with suppress(FileNotFoundError):
        return (status := path.stat()).st_size, status.st_mtime
    return None
