"""CSV and TSV: finding the header, which csv.Sniffer cannot do in prose, and reading the rows."""

import csv
import itertools
import logging
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import IO, Any

from dflash.data.values import (
    MAX_EXAMPLE_CHARACTERS,
    Unusable,
    check_not_joined,
    plain_name,
    too_large,
)

log = logging.getLogger(__name__)

SEPARATORS = ",;\t|"
NO_SEPARATOR = "\x1f"  # in a table of one column, a comma is text
HEADER_WITHIN = 50  # lines
TITLE_LINES = 2  # the most that may stand above a header and look like its rows
SAMPLE_ROWS = 50
NAME = re.compile(r"[\w.-]{1,40}")
LABEL = re.compile(r"[\w.#()/-]{0,40}( [\w.#()/-]{1,20}){0,3}")  # a name, or a few words
OPENING_QUOTE = re.compile(f'(^|[{SEPARATORS}] ?)"')
QUOTE_ADVICE = 'Put the cell in "quotes", and double every quote inside it'

csv.field_size_limit(MAX_EXAMPLE_CHARACTERS)


@dataclass(frozen=True)
class Header:
    line: int  # from 0
    separator: str
    cells: list[str]
    wanted: list[int]  # the columns whose names are known
    doubles_quotes: bool = False  # somewhere in the file, so whatever wrote it knew of quoting

    @property
    def padded(self) -> bool:
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])

    @property
    def names(self) -> list[str]:
        return [name for cell in self.cells if (name := cell.strip().strip("\"'"))]

    @property
    def width(self) -> int:
        return max((i + 1 for i, cell in enumerate(self.cells) if cell.strip('" ')), default=0)

    @property
    def all_known(self) -> bool:
        return len(self.wanted) == len(self.names) > 0

    def fits(self, cells: list[str]) -> bool:
        """Whether a row has the known columns, and no text beyond the header's last name.

        Cells beyond the header, or under none, are pieces of a text that lacks its quotes.
        """
        return len(cells) > max(self.wanted, default=0) and not "".join(cells[self.width :]).strip()


def find_header(
    lines: list[str], before: int | None, columns: Collection[str], file_name: str
) -> Header | None:
    """Find a table's header: the first line that reads as names, and under which the rows fit.

    The line with the most known names would not do: a row may be "question,text". Once a table
    has begun, no row of it and no text in its cells can be taken for the header.
    """
    is_table = file_name.endswith((".csv", ".tsv"))
    early = [_as_header(*one, columns) for one in _row_starts(lines[:before][:HEADER_WITHIN])]
    for index, header in enumerate(early):
        if not _may_be_header(header, early[:index], file_name):
            continue
        fit = _fit(header, lines)
        if any(_outranks(later, header, fit, lines) for later in early[index + 1 :][:TITLE_LINES]):
            continue
        sure = header.all_known or (header.wanted and not index and is_table)
        if sure or fit >= (0.5 if header.wanted and is_table else 0.9):
            return replace(header, doubles_quotes=any('""' in line for line in lines))
    return early[0] if is_table and early else None


def read_table(text: IO[str], header: Header) -> Iterator[tuple[str, Any]]:
    if skipped := [above for _ in range(header.line) if (above := text.readline().strip())]:
        log.info("The header is on line %d. Above it is %r.", header.line + 1, skipped[0][:60])
    held: list[str] = []  # the lines of the row that is being read
    reader = csv.reader(
        _lines(text, held), delimiter=header.separator, strict=True, skipinitialspace=header.padded
    )
    line, names = header.line + 1, None
    try:
        for cells in reader:
            if _swallows_rows(held, header):
                raise csv.Error(f"it would join {len(held)} rows into one")
            check_not_joined(held[0], line)
            if names is None:
                names = cells
            elif "".join(cells).strip() and cells != names:
                yield f"{line}", _example(names, cells, header)
            line += len(held)
            held.clear()
    except csv.Error as error:
        if "field limit" in str(error):
            raise Unusable(f"line {line}: {too_large()}") from None
        raise Unusable(f"line {line}: a quote is out of place ({error}). {QUOTE_ADVICE}") from None


def _row_starts(lines: list[str]) -> Iterator[tuple[int, str]]:
    """The lines, with their numbers, that are neither blank nor inside a quoted cell."""
    quoted = False
    for number, line in enumerate(lines):
        if not quoted and line.strip(f'{SEPARATORS}" '):
            yield number, line
        if line.count('"') % 2 and (quoted or OPENING_QUOTE.search(line)):
            quoted = not quoted


def _as_header(number: int, line: str, columns: Collection[str]) -> Header:
    """Parse a line as a header, by the separator that gives most known names, then most cells."""
    readings = []
    for separator in [s for s in SEPARATORS if s in line] or [NO_SEPARATOR]:
        cells = line[:10_000].split(separator)
        names = [plain_name(cell.strip().strip("\"'")) for cell in cells]
        wanted = [i for i, name in enumerate(names) if name in columns]
        readings.append(Header(number, separator, cells, wanted))
    return max(readings, key=lambda header: (len(header.wanted), len(header.cells)))


def _may_be_header(header: Header, above: list[Header], file_name: str) -> bool:
    is_table, names = file_name.endswith((".csv", ".tsv")), header.names
    if len(header.cells) == 1:
        return bool(header.wanted) and len(above) <= (TITLE_LINES if is_table else 0)
    alike = [h for h in above if (h.separator, h.width) == (header.separator, header.width)]
    if len(alike) > (TITLE_LINES if len(header.wanted) > header.width / 2 else 0):
        return False  # it is a row of a table that began above
    if header.separator == "," and header.padded and not is_table:  # as in prose
        return header.all_known and not above
    if not header.wanted:
        pattern = LABEL if is_table else NAME
        return (
            len(names) > 1 and not file_name.endswith(".txt") and all(map(pattern.fullmatch, names))
        )
    if is_table and not above:
        return True
    return _has_labels(header, LABEL if is_table or len(header.wanted) > 1 else NAME)


def _has_labels(header: Header, pattern: re.Pattern[str]) -> bool:
    """Whether a header's cells that are not known column names still look like names."""
    others = (c.strip('" ') for i, c in enumerate(header.cells) if i not in header.wanted)
    return all(map(pattern.fullmatch, filter(None, others)))


def _outranks(later: Header, first: Header, fit: float, lines: list[str]) -> bool:
    """Whether `first` is only a title, such as "Prompt" or "Author,Ada", and `later` the header."""
    if len(later.names) < 2 or not (later.wanted and _has_labels(later, LABEL)):
        return False
    if first.wanted:
        is_title = (len(first.names) == 1 or fit < 0.5) and later.width > first.width
    else:
        is_title = len(later.wanted) > later.width / 2 or fit < 0.9
    return is_title and _fit(later, lines) >= 0.9


def _fit(header: Header, lines: list[str]) -> float:
    """The share of the first rows below `header` that have its columns."""
    below = (f"{line}\n" for line in itertools.islice(lines, header.line + 1, None))
    reader = csv.reader(below, delimiter=header.separator, skipinitialspace=header.padded)
    rows = list(itertools.islice((row for row in reader if "".join(row).strip()), SAMPLE_ROWS))
    return sum(header.fits(row) and len(row) >= header.width for row in rows) / max(1, len(rows))


def _lines(text: IO[str], held: list[str]) -> Iterator[str]:
    while line := text.readline(MAX_EXAMPLE_CHARACTERS + 1):
        if len(line) > MAX_EXAMPLE_CHARACTERS:
            raise csv.Error("field limit")
        held.append(line)
        yield line


def _swallows_rows(lines: list[str], header: Header) -> bool:
    """Whether a quoted cell's lines are each a whole row. Many writers of TSV quote nothing."""
    if len(lines) < 2 or header.separator not in "\t|" or header.doubles_quotes:
        return False
    rows = [line.split(header.separator) for line in lines if line.strip()]
    return all(len(row) == len(header.cells) and row[0].strip('" ') for row in rows)


def _example(names: list[str], cells: list[str], header: Header) -> dict[str, str] | Unusable:
    if not header.fits(cells):
        advice = "put texts with separators in quotes"
        return Unusable(
            "wrong number of cells", f"{len(cells)} under a header of {header.width}; {advice}"
        )
    example: dict[str, str] = {}
    for name, cell in zip(names, cells, strict=False):
        while name in example:  # so that both reach the parser, which may need neither
            name += " "
        example[name] = cell
    return example
