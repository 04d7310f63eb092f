"""The examples in a data file. Its format is judged by its content, and it is streamed.

Every value stays the text that it is: "NA" and "007" too. JSON arrays are parsed here because ijson
refuses NaN.
"""

import io
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from dflash.data.tables import find_header, read_table
from dflash.data.values import (
    DECODER,
    MAX_EXAMPLE_CHARACTERS,
    MAX_LINE_CHARACTERS,
    Unusable,
    check_not_joined,
    parse,
    text_length,
    too_deep,
    too_large,
    without_nulls,
)
from dflash.errors import UserError
from dflash.sources import plain_file_name

FORMS = "JSONL, JSON, Parquet, Arrow, CSV, TSV or text, plain or in gzip or zstd"
MAGIC_BYTES, SAMPLE_CHARACTERS = 32, 2**20
BATCH_BYTES, MOST_ROW_BYTES = 2**27, 8 * MAX_EXAMPLE_CHARACTERS
DENSE = 200  # times smaller by compression, which no real text is
COMPRESSED = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
FOREIGN = {
    b"PK\x03\x04": "a zip archive or a spreadsheet: unpack it, or save the sheet as CSV UTF-8",
    b"\xd0\xcf\x11\xe0": "a spreadsheet: save the sheet as CSV UTF-8",
    b"\xfd7zXZ": "compressed with xz: run `unxz` on it",
    b"BZh91AY": "compressed with bzip2: run `bunzip2` on it",
    b"version https://git-lfs": "only a pointer to the data: run `git lfs pull`",
    b"<!DOCTYPE": "a web page: download the raw file",
    b"<!doctype": "a web page: download the raw file",
}


OPENING = re.compile(r"""\s*(\{\s*["'}]|\[\s*[\[\]{"])""")
BETWEEN = re.compile(r"[\s,`]*")


def read_examples(
    path: Path, columns: Collection[str], copy: Path | None = None
) -> Iterator[tuple[str, Any]]:
    """Each example with its location in the file, or an `Unusable` in its stead.

    `columns` are the names by which a table's header is known. A `copy` is read in its place.
    """
    try:
        yield from _examples(copy or path, columns, plain_file_name(path).lower())
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise UserError(f"{path} is cut short or damaged ({error}). Copy it again.") from None
    except UnicodeError as error:
        raise UserError(f"{path} is not valid text ({error}). Save it as UTF-8.") from None
    except Unusable as problem:
        raise UserError(f"Cannot read {path}: {problem}.") from None


def open_unpacked(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        start = file.read(4)
    codec = next((name for magic, name in COMPRESSED.items() if start.startswith(magic)), None)
    return io.BufferedReader(pa.input_stream(path, codec)) if codec else path.open("rb")


def _open_text(path: Path, head: bytes) -> IO[str]:
    """Open a data file as text, escaping any bytes that do not decode.

    So a byte that is not UTF-8 costs only its own example: see values.to_text.
    """
    return io.TextIOWrapper(open_unpacked(path), json.detect_encoding(head), "surrogateescape")


def _examples(path: Path, columns: Collection[str], name: str) -> Iterator[tuple[str, Any]]:
    with open_unpacked(path) as file:
        head = file.read(MAGIC_BYTES)
    if head.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
        with open_unpacked(path) as file:
            yield from _columnar(file, head)
        return
    for magic, advice in FOREIGN.items():
        if head.startswith(magic):
            raise Unusable(f"it is {advice}")
    with _open_text(path, head) as text:
        sample = text.read(SAMPLE_CHARACTERS)
    if sample[:1000].count("\0") > 9:
        raise Unusable(f"it is not {FORMS}")
    lines = sample.split("\n")
    start = _json_start(lines)
    with _open_text(path, head) as text:
        if _is_jsonl(lines) or _opens_with_a_long_line(sample):
            yield from _read_jsonl(text)
        elif (header := find_header(lines, start, columns, name)) and (
            header.wanted or start is None
        ):
            yield from read_table(text, header)
        elif start is not None:
            yield from _read_json(text, start)
        else:
            for number, line in _numbered_lines(text):
                yield f"{number}", {"text": line.rstrip("\n")} if isinstance(line, str) else line


def _columnar(file: IO[bytes], head: bytes) -> Iterator[tuple[str, Any]]:
    with ExitStack() as stack:
        if not file.seekable():  # these forms are read from the end
            packed, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(packed, file)
            file.seek(0)
        if head.startswith(b"PAR1"):
            batches = _parquet_batches(pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False))
        elif head.startswith(b"ARROW1"):
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
        examples = (example for batch in batches for example in _as_python(batch))
        for number, example in enumerate(examples, 1):
            yield f"example {number}", without_nulls(example)


def _parquet_batches(file: pq.ParquetFile) -> Iterator[pa.RecordBatch]:
    """A Parquet file's record batches, each small enough to unpack in memory.

    A value that is stored once may stand in every row, and be as large as all of its column.
    """
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        columns = [group.column(index) for index in range(group.num_columns)]
        for column in columns:
            size, per_row = (
                column.total_uncompressed_size,
                column.num_values / (group.num_rows or 1),
            )
            is_dense = size > DENSE * column.total_compressed_size
            if per_row > MAX_EXAMPLE_CHARACTERS or (is_dense and size * per_row > 2 * BATCH_BYTES):
                raise Unusable(f"{column.path_in_schema} unpacks to too much; save it as JSONL")
        largest = sum(c.total_uncompressed_size for c in columns if c.has_dictionary_page)
        yield from file.iter_batches(_rows_at_once(largest), [number])


def _as_python(batch: pa.RecordBatch) -> Iterator[Any]:
    shares = "dictionary<" in str(batch.schema.types)
    step = _rows_at_once(batch.nbytes if shares else 0)
    for part in (batch.slice(first, step) for first in range(0, len(batch), step)):
        if shares or part.nbytes <= MOST_ROW_BYTES:
            yield from part.to_pylist(maps_as_pydicts="lossy")
        else:
            for row in (part.slice(index, 1) for index in range(len(part))):
                is_large = row.nbytes > MOST_ROW_BYTES
                yield too_large() if is_large else row.to_pylist(maps_as_pydicts="lossy")[0]


def _rows_at_once(largest_row_bytes: int) -> int:
    return max(1, min(256, BATCH_BYTES // (largest_row_bytes or 1)))


# JSON: an example on each line, or arrays and objects laid out in any way.


def _json_start(first_lines: list[str]) -> int | None:
    """The line, from 0, on which JSON begins: the first, or under a title or a comment. Or None."""
    for number, line in enumerate(first_lines[:8]):
        may_begin = not number or line.strip() in ("[", "{") or line.startswith("[{")
        if may_begin and OPENING.match("\n".join(first_lines[number : number + 50])):
            return number
    return None


def _is_jsonl(first_lines: list[str]) -> bool:
    """Whether a file is JSONL: whole examples on their own lines, even if the first are broken."""
    sample = list(itertools.islice(filter(None, map(str.strip, first_lines)), 20))
    if sample and sample[0].startswith("["):  # one array, or a list of messages on each line
        return len(sample) > 1 and isinstance(_parsed(sample[0]), list)
    examples = sum(isinstance(_parsed(line), dict) for line in sample)
    return examples > 0 and {"[", "{"}.isdisjoint(sample[:2]) and 2 * examples >= len(sample)


def _opens_with_a_long_line(sample: str) -> bool:
    """Whether all of a sample is the start of one object. Too large, it costs only its own line."""
    with suppress(ValueError, RecursionError):
        return not DECODER.raw_decode(sample)
    return len(sample) == SAMPLE_CHARACTERS and sample.startswith("{") and "\n" not in sample


def _numbered_lines(text: IO[str]) -> Iterator[tuple[int, str | Unusable]]:
    """The lines that are not blank, with their numbers. None too large is ever held whole."""
    for number in itertools.count(1):
        if not (line := text.readline(MAX_LINE_CHARACTERS + 1)):
            return
        is_long = len(line) > MAX_EXAMPLE_CHARACTERS and text_length(line) > MAX_EXAMPLE_CHARACTERS
        if is_long or len(line) > MAX_LINE_CHARACTERS:
            while line and not line.endswith("\n"):
                line = text.readline(MAX_EXAMPLE_CHARACTERS)
            yield number, too_large()
        elif line.strip():
            check_not_joined(line, number)
            yield number, line


def _read_jsonl(text: IO[str]) -> Iterator[tuple[str, Any]]:
    for number, line in _numbered_lines(text):
        yield f"{number}", _parsed(line) if isinstance(line, str) else line


def _read_json(text: IO[str], skipped: int) -> Iterator[tuple[str, Any]]:
    """Stream the elements of JSON arrays, and objects that follow each other. A fault ends it."""
    for _ in range(skipped):
        text.readline()
    buffer, at, lines_before, in_array, examples = "", 0, skipped, False, itertools.count(1)
    while True:
        if len(buffer) - at <= MAX_EXAMPLE_CHARACTERS and (
            more := text.read(2 * MAX_EXAMPLE_CHARACTERS)
        ):
            lines_before += buffer.count("\n", 0, at)
            buffer, at = buffer[at:] + more, 0
        if (gap := BETWEEN.match(buffer, at)) and gap.end() > at:
            at = gap.end()
        elif at == len(buffer):
            if in_array:
                raise Unusable("it ends before its closing ], so it was cut short. Copy it again")
            return
        elif buffer[at] == ("]" if in_array else "["):
            at, in_array = at + 1, not in_array
        else:
            value, at = _next_value(buffer, at, lines_before)
            yield f"example {next(examples)}", value


def _next_value(buffer: str, at: int, lines_before: int) -> tuple[Any, int]:
    try:
        return DECODER.raw_decode(buffer, at)
    except RecursionError:
        problem, location = too_deep(), at
    except ValueError as error:
        message, location = getattr(error, "msg", ""), getattr(error, "pos", at)
        reached = len(buffer) if message.startswith("Unterminated") else location
        problem = Unusable("broken JSON", f"{message}. Mend it, or copy the file again")
        if reached - at > MAX_EXAMPLE_CHARACTERS - 8:
            problem, location = too_large(), at
    line = lines_before + buffer.count("\n", 0, location) + 1
    check_not_joined(buffer[at : at + 1], line)
    raise Unusable(f"line {line}: {problem}")


def _parsed(line: str) -> Any:
    try:
        return parse(line.strip().removesuffix(","))
    except Unusable as problem:
        return problem
