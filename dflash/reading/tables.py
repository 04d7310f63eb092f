"""Rows from CSV and TSV. Every cell stays the text that it is: "NA" and "007" too."""

import csv
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import IO, Any

from dflash.reading.values import MAX_ROW_CHARACTERS, Unusable, plain_name, too_large

NO_SEPARATOR = "\x1f"  # in a table of one column, a comma is text
SEPARATORS = ",;\t|"
HEADER_WITHIN = 50  # lines
NAME = re.compile(r"[\w.-]{1,40}")


@dataclass(frozen=True)
class Header:
    line: int  # from 0
    separator: str
    cells: list[str]
    wanted: list[int]  # the columns whose names are known

    @property
    def padded(self) -> bool:
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])


def find_header(lines: list[str], columns: Collection[str], file_name: str) -> Header | None:
    """The early line with the most known names. If none has any, one that looks like a header."""
    headers = []
    for number, line in enumerate(lines[:HEADER_WITHIN]):
        for separator in [s for s in SEPARATORS if s in line] or [NO_SEPARATOR]:
            cells = line[:10_000].split(separator)
            names = [plain_name(cell.strip().strip("\"'")) for cell in cells]
            wanted = [i for i, name in enumerate(names) if name in columns]
            if line.strip():
                headers.append(Header(number, separator, cells, wanted))
    if not headers:
        return None
    first = max((h for h in headers if h.line == headers[0].line), key=lambda h: len(h.cells))
    best = max(headers, key=lambda header: (len(header.wanted), -header.line))
    is_table = file_name.endswith((".csv", ".tsv"))
    if len(best.wanted) > 1 or (
        best.wanted and (is_table or best.line == first.line or _all_names(best))
    ):
        return best
    return first if is_table or _all_names(first) else None


def read(text: IO[str], header: Header) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    for _ in range(header.line):
        text.readline()
    reader = csv.reader(
        _lines(text), delimiter=header.separator, strict=True, skipinitialspace=header.padded
    )
    line, names = header.line + 1, None
    try:
        for cells in reader:
            if names is None:
                names = _names(cells, header)
            elif any(map(str.strip, cells)) and list(map(plain_name, cells)) != names:
                yield f"{line}", _row(names, cells, header)
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise Unusable(f"line {line}: {too_large()}") from None
        raise Unusable(
            f'line {line}: a quote is out of place ({error}). Put the cell in "quotes", and '
            "double every quote inside it"
        ) from None


def _lines(text: IO[str]) -> Iterator[str]:
    while line := text.readline(MAX_ROW_CHARACTERS + 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise csv.Error("field limit")
        yield line


def _all_names(header: Header) -> bool:
    names = [cell.strip().strip('"') for cell in header.cells if cell.strip()]
    spaced = header.separator == "," and header.padded and len(header.wanted) < 2  # as in prose
    return len(header.cells) > 1 and not spaced and all(map(NAME.fullmatch, names))


def _names(cells: list[str], header: Header) -> list[str]:
    names = list(map(plain_name, cells))
    for name in (names[i] for i in header.wanted if i < len(names)):
        if names.count(name) > 1:
            raise Unusable(f"two columns are named {name}. Rename one")
    return names


def _row(names: list[str], cells: list[str], header: Header) -> dict[str, str] | Unusable:
    # Cells beyond the header, or under none, are pieces of a text that lacks its quotes.
    named = max(i for i, name in enumerate(names) if name) + 1 if any(names) else 0
    if any(map(str.strip, cells[named:])) or len(cells) <= max(header.wanted, default=0):
        detail = f"{len(cells)} under a header of {named}; put texts with separators in quotes"
        return Unusable("wrong number of cells", detail)
    return dict(zip(names, cells, strict=False))
