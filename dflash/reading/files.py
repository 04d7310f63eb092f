"""The rows of a data file. Its form is judged by its content, and it is read a piece at a time."""

import codecs
import gzip
import io
import shutil
import tempfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from dflash.errors import UserError
from dflash.reading import jsons, tables
from dflash.reading.values import Unusable

FORMS = "JSONL, JSON, Parquet, Arrow, CSV, TSV or text, gzipped or not"
HEAD_BYTES = 2**20
ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
FOREIGN = {
    b"PK\x03\x04": "a zip archive or a spreadsheet: unpack it, or save the sheet as CSV UTF-8",
    b"\xd0\xcf\x11\xe0": "a spreadsheet: save the sheet as CSV UTF-8",
    b"\x28\xb5\x2f\xfd": "compressed with zstd: run `unzstd` on it",
    b"\xfd7zXZ": "compressed with xz: run `unxz` on it",
    b"BZh91AY": "compressed with bzip2: run `bunzip2` on it",
    b"version https://git-lfs": "only a pointer to the data: run `git lfs pull`",
    b"<!DOCTYPE": "a web page: download the raw file",
    b"<!doctype": "a web page: download the raw file",
}


def read_rows(path: Path, columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Each row with its place in the file, or an `Unusable` in its stead.

    `columns` are the names by which a table's header is known.
    """
    try:
        with ExitStack() as stack:
            file: Any = stack.enter_context(path.open("rb"))
            if _head(file).startswith(b"\x1f\x8b"):
                file = stack.enter_context(gzip.open(file))
            yield from _rows(file, path.name.lower().removesuffix(".gz"), columns)
    except (pa.ArrowException, gzip.BadGzipFile, zlib.error, EOFError, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise UserError(f"{path} is cut short or damaged ({error}). Copy it again.") from None
    except UnicodeError as error:
        raise UserError(f"{path} is not valid text ({error}). Save it as UTF-8.") from None
    except Unusable as problem:
        raise UserError(f"Cannot read {path}: {problem}.") from None


def _rows(file: IO[bytes], name: str, columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    head = _head(file)
    if head.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
        yield from _columnar(file, head)
        return
    for magic, advice in FOREIGN.items():
        if head.startswith(magic):
            raise Unusable(f"it is {advice}")
    encoding = _encoding(head)
    sample = head.decode(encoding, "ignore").replace("\r\n", "\n").replace("\r", "\n")
    if sample[:1000].count("\0") > 9:
        raise Unusable(f"it is not {FORMS}")
    errors = "surrogateescape" if encoding == "utf-8-sig" else "strict"
    text, lines = io.TextIOWrapper(file, encoding, errors), sample.split("\n")
    start = jsons.first_line(lines)
    header = tables.find_header(lines[:start], columns, name)
    if jsons.is_by_line(lines):
        yield from jsons.by_line(text)
    elif header and (header.wanted or start is None):
        yield from tables.read(text, header)
    elif start is not None:
        yield from jsons.whole(text, start)
    else:
        for number, line in jsons.lines(text):
            yield f"{number}", {"text": line.rstrip("\n")} if isinstance(line, str) else line


def _head(file: IO[bytes]) -> bytes:
    head = file.read(HEAD_BYTES)
    file.seek(0)
    return head


def _encoding(head: bytes) -> str:
    for mark, encoding in ENCODINGS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[0:200:2].count(0), head[1:200:2].count(0)
    if abs(even - odd) > len(head[:200]) / 8:  # UTF-16 without its mark
        return "utf-16-be" if even > odd else "utf-16-le"
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError as error:
        # One damaged row among good ones is only dropped. This looks like a legacy code page.
        text = head.decode("utf-8", "ignore")
        if sum(not character.isascii() for character in text) < len(head) - len(text.encode()):
            line = head.count(b"\n", 0, error.start) + 1
            raise Unusable(f"line {line} is not UTF-8. Save the file as UTF-8") from None
    return "utf-8-sig"


def _columnar(file: IO[bytes], head: bytes) -> Iterator[tuple[str, Any]]:
    with ExitStack() as stack:
        if isinstance(file, gzip.GzipFile):  # these forms are read from the end
            packed, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(packed, file)
            file.seek(0)
        if head.startswith(b"PAR1"):
            batches = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False).iter_batches(256)
        elif head.startswith(b"ARROW1"):
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
        parts = (batch.slice(i, 256) for batch in batches for i in range(0, len(batch), 256))
        rows = (row for part in parts for row in part.to_pylist(maps_as_pydicts="lossy"))
        for number, row in enumerate(rows, 1):
            yield f"row {number}", _without_nulls(row)


def _without_nulls(value: Any) -> Any:
    """Columns give every object the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value
