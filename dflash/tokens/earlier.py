"""calls.parquet: what prepare made of each example, so that a later prepare need not read it again.

An example is found by a hash of its content, in whichever file and place it now is.
"""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from dflash.data.calls import Call
from dflash.errors import Damaged, check_version
from dflash.system.files import atomic
from dflash.tokens.shards import Corpus, Document

VERSION = 1
NAME = "calls.parquet"


class Tokenized(NamedTuple):
    """Where a conversation's documents are, and what they were made under and lack."""

    first: int
    documents: int
    notes: str  # as JSON: its exchanges that were context, and what was left out


SCHEMA = pa.schema(
    [
        ("example", pa.uint64()),
        ("packed", pa.large_binary()),
        ("is_call", pa.bool_()),
        ("session", pa.uint64()),
        ("time", pa.float64()),
        ("identity", pa.uint64()),
        ("first", pa.int64()),
        ("documents", pa.int64()),
        ("notes", pa.large_string()),
    ]
)
NOT_TOKENIZED = Tokenized(0, 0, "")


def tokenized(first: int, count: int, context: tuple[int, ...], lacking: Counter[str]) -> Tokenized:
    return Tokenized(first, count, json.dumps([context, lacking]) if context or lacking else "")


def write_calls(
    folder: Path, reading: str, calls: Iterable[tuple[int, Call]], made: Mapping[int, Tokenized]
) -> None:
    """Store the calls by their examples' hashes. `reading` names all that they depend on."""
    rows = [(key, *call, *made.get(key, NOT_TOKENIZED)) for key, call in calls]
    columns = list(zip(*rows, strict=True)) or [()] * len(SCHEMA)
    schema = SCHEMA.with_metadata({"version": str(VERSION), "reading": reading})
    with atomic(folder / NAME) as partial:
        pq.write_table(pa.table(columns, schema=schema), partial, write_page_checksum=True)


class EarlierCalls:
    """The calls and documents of a finished prepare. With no folder, there are none."""

    def __init__(self, folder: Path | None = None, shards: int = 0) -> None:
        self.calls: dict[int, Call] = {}
        self._made: dict[int, Tokenized] = {}
        if folder and shards:
            with suppress(Damaged, OSError, pa.ArrowException):  # then the data is read again
                self._corpus = Corpus(folder, shards, kept_open=2)
                self._read(pq.read_table(folder / NAME, page_checksum_verification=True))

    @staticmethod
    def reading(folder: Path) -> str | None:
        """What the calls in a folder depend on, if it has any."""
        with suppress(OSError, pa.ArrowException, LookupError, TypeError, ValueError):
            about = pq.read_schema(folder / NAME).metadata
            check_version(folder / NAME, int(about[b"version"]), VERSION)
            return str(about[b"reading"].decode())
        return None

    def documents(
        self, example: int, context: tuple[int, ...]
    ) -> tuple[list[Document], Counter[str]] | None:
        """An example's documents and what they lack, if they were made with the same context."""
        first, count, notes = self._made.get(example, NOT_TOKENIZED)
        earlier, lacking = json.loads(notes or "[[], {}]")
        with suppress(Damaged):
            if count and tuple(earlier) == context:
                return [self._corpus[first + n] for n in range(count)], Counter(lacking)
        return None

    def _read(self, table: pa.Table) -> None:
        for batch in table.to_batches(4096):
            for key, *row in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                self.calls[key], self._made[key] = Call(*row[:5]), Tokenized(*row[5:])
