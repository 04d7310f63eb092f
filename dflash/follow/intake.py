"""Taking what the logs have gained, at a cost that does not grow with what they held before."""

import itertools
import json
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import xxhash

from dflash.config import DataConfig
from dflash.data.conversations import ConversationParser
from dflash.data.files import open_unpacked
from dflash.data.logs import LOG_FAULTS
from dflash.data.reader import Tally, examples_of
from dflash.data.values import Unusable
from dflash.errors import UserError
from dflash.follow.state import Home, Mark, State, Text
from dflash.planning.privacy import closed_files, is_public
from dflash.planning.seals import LONGEST_LINE, cutoff, is_json
from dflash.sources import find_sources
from dflash.system.files import PARTIAL

BROKEN = "broken JSON"
TAIL_BYTES = 4096
MOST_MARKS = 4096  # of logs that may no longer be there


class Intake:
    def __init__(self, home: Home, state: State, data: DataConfig) -> None:
        self.state, self.data, self.tally = state, data, Tally(quiet=True)
        self.parser = ConversationParser(data.columns, data.roles, keeps=False)
        self.path, self.since = home.calls(state.next_number), cutoff(data.since)

    def take(self) -> None:
        """Append the logs' new calls to those of the next round, and note that in the state."""
        state, logs = self.state, self._logs()
        state.texts.setdefault(state.next_number, Text())
        stamps, state.stamps = state.stamps, {}
        with closed_files(not all(map(is_public, logs))):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            for path in logs:
                try:
                    status = path.stat()
                    stamp = [status.st_ino, status.st_size, status.st_mtime_ns]
                    if stamps.get(str(path)) != stamp:
                        self._take_from(path)
                    state.stamps[str(path)] = stamp
                except FileNotFoundError:  # it has just been rotated
                    continue
                except UserError as error:  # it is left for a later look
                    if not state.marks:
                        raise
                    self.tally.drop(str(path), Unusable("a log that cannot be read", str(error)))
            with self.path.open("ab") as file:
                file.truncate(state.texts[state.next_number].size)

    def _logs(self) -> list[Path]:
        """The local files of data.sources, the oldest first."""
        found = []
        for entry in (one for one in self.data.sources if isinstance(one, str)):
            try:
                sources = find_sources("data.sources", [entry], lambda _: {})
                found += [(Path(one.paths[0]).stat().st_mtime, one.paths[0]) for one in sources]
            except (UserError, FileNotFoundError):
                if not self.state.marks:  # otherwise it is in the middle of a rotation
                    raise
        return [Path(path) for _, path in sorted(set(found))]

    def _take_from(self, path: Path) -> None:
        """Take a log's new calls, or raise and take none."""
        state, own = self.state, Tally(quiet=True)
        marks, text = [*state.marks], state.texts[state.next_number].model_copy()
        with self.path.open("ab") as file:
            file.truncate(text.size)
            for location, example in self._gained(path, marks):
                own.read += 1
                try:
                    if isinstance(example, Unusable):
                        raise example
                    moment = self.parser.checked(example).time or time.time()
                except Unusable as problem:
                    own.drop(location, problem)
                    continue
                if moment >= (self.since or 0):
                    text.size += file.write(json.dumps(example, default=str).encode() + b"\n")
                    text.calls, text.oldest = text.calls + 1, min(moment, text.oldest or moment)
            file.flush()
            os.fsync(file.fileno())
        if not own.kept and own.dropped.keys() - {*LOG_FAULTS, BROKEN}:
            raise UserError(f"What is new in {path} holds no conversation:{own.explain()}")
        self.tally.dropped += own.dropped
        self.tally.examples |= own.examples
        state.marks, state.texts[state.next_number] = marks[-MOST_MARKS:], text

    def _gained(self, path: Path, marks: list[Mark]) -> Iterator[tuple[str, Any]]:
        """A log's examples after its mark, which is then moved on."""
        copy = self.path.with_name(f"gained{PARTIAL}")
        try:
            with open_unpacked(path) as file:
                first = file.readline(LONGEST_LINE)
            is_begun = first.startswith(b"{") and not first.endswith(b"\n")
            if is_begun or is_json(first):
                broken = _copy_new_lines(path, _hash(first.rstrip()), marks, copy)
                yield from [(str(path), Unusable(BROKEN))] * broken
                yield from examples_of(path, self.parser, copy)
            elif first:
                yield from _later(partial(examples_of, path, self.parser), marks)
        except (pa.ArrowException, OSError) as error:
            if getattr(error, "errno", None):
                raise
            raise UserError(f"{path} is cut short or damaged ({error}).") from None
        finally:
            copy.unlink(missing_ok=True)


def _copy_new_lines(path: Path, head: str, marks: list[Mark], copy: Path) -> int:
    """Copy the whole lines after the mark that fits this file, and move that mark on.

    Gives the number of those that are no JSON, which alone in the copy would be read as text.
    """
    broken = 0
    for mark in [*(one for one in reversed(marks) if one.head == head), Mark(head=head)]:
        with open_unpacked(path) as file, copy.open("wb") as gained:
            size, tail = mark.size, _before(file, mark.size)
            if size and not tail:  # it is an earlier copy of that log
                break
            if size and _hash(tail) != mark.tail:
                continue
            for line in file:
                if is_json(line):
                    gained.write(line)
                elif line.endswith(b"\n"):
                    broken += bool(line.strip())
                else:
                    break
                size, tail = size + len(line), (tail + line)[-TAIL_BYTES:]
        marks[:] = [one for one in marks if one is not mark]
        marks += [Mark(head=head, size=size, tail=_hash(tail))] * bool(size)
        break
    return broken


def _before(file: IO[bytes], end: int) -> bytes:
    """Move to `end`, and give the bytes just before it. None are given if the file is shorter."""
    left = start = max(0, end - TAIL_BYTES)
    if file.seekable():
        left -= file.seek(start)
    while left and (skipped := file.read(min(left, LONGEST_LINE))):
        left -= len(skipped)
    tail = file.read(end - start)
    return tail if len(tail) == end - start else b""


def _later(
    read: Callable[[], Iterator[tuple[str, Any]]], marks: list[Mark]
) -> Iterator[tuple[str, Any]]:
    """The examples after the mark that fits a file of any other form. It is read whole."""
    if not (hashes := [_hash(ascii(example).encode()) for _, example in read()]):
        return
    fitting = (one for one in marks if one.head == hashes[0])
    mark = next((one for one in fitting if hashes[one.size - 1 : one.size] == [one.tail]), None)
    yield from itertools.islice(read(), mark.size if mark else 0, len(hashes))
    marks[:] = [one for one in marks if one is not mark]
    marks.append(Mark(head=hashes[0], size=len(hashes), tail=hashes[-1]))


def _hash(content: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(content)
