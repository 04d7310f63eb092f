"""Rows from JSON text: one on each line, or in arrays and objects laid out in any way."""

import itertools
import re
from collections.abc import Iterator
from typing import IO, Any

from dflash.reading.values import DECODER, MAX_ROW_CHARACTERS, Unusable, parse, too_deep, too_large

OPENING = re.compile(r"""\s*(\{\s*["'}]|\[\s*[\[\]{"])""")
BETWEEN = re.compile(r"[\s,`\ufeff]*")


def first_line(first_lines: list[str]) -> int | None:
    """Where JSON begins, from 0, if it does: at once, or under a title or a comment."""
    for number, line in enumerate(first_lines[:8]):
        may_begin = not number or line.strip() in ("[", "{") or line.startswith("[{")
        if may_begin and OPENING.match("\n".join(first_lines[number : number + 50])):
            return number
    return None


def is_by_line(first_lines: list[str]) -> bool:
    """Whether whole rows stand on their own lines, even if the first ones are broken."""
    sample = list(itertools.islice(filter(None, map(str.strip, first_lines)), 20))
    if sample and sample[0].startswith("["):  # one array, or a list of messages on each line
        return len(sample) > 1 and isinstance(_parsed(sample[0]), list)
    rows = sum(isinstance(_parsed(line), dict) for line in sample)
    return rows > 0 and {"[", "{"}.isdisjoint(sample[:2]) and 2 * rows >= len(sample)


def lines(text: IO[str]) -> Iterator[tuple[int, str | Unusable]]:
    """The lines that are not blank, with their numbers. None too large is ever held whole."""
    for number in itertools.count(1):
        if not (line := text.readline(MAX_ROW_CHARACTERS + 1)):
            return
        if len(line) > MAX_ROW_CHARACTERS:
            while line and not line.endswith("\n"):
                line = text.readline(MAX_ROW_CHARACTERS)
            yield number, too_large()
        elif line.strip():
            yield number, line


def by_line(text: IO[str]) -> Iterator[tuple[str, Any]]:
    for number, line in lines(text):
        yield f"{number}", _parsed(line) if isinstance(line, str) else line


def whole(text: IO[str], skipped: int) -> Iterator[tuple[str, Any]]:
    """The elements of arrays, and objects that follow each other. A fault ends the reading."""
    for _ in range(skipped):
        text.readline()
    buffer, at, lines_before, in_array, rows = "", 0, skipped, False, itertools.count(1)
    while True:
        if len(buffer) - at <= MAX_ROW_CHARACTERS and (more := text.read(2 * MAX_ROW_CHARACTERS)):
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
            yield f"row {next(rows)}", value


def _next_value(buffer: str, at: int, lines_before: int) -> tuple[Any, int]:
    try:
        return DECODER.raw_decode(buffer, at)
    except RecursionError:
        problem, place = too_deep(), at
    except ValueError as error:
        message, place = getattr(error, "msg", ""), getattr(error, "pos", at)
        reached = len(buffer) if message.startswith("Unterminated") else place
        problem = Unusable("broken JSON", f"{message}. Mend it, or copy the file again")
        if reached - at > MAX_ROW_CHARACTERS - 8:
            problem, place = too_large(), at
    line = lines_before + buffer.count("\n", 0, place) + 1
    raise Unusable(f"line {line}: {problem}")


def _parsed(line: str) -> Any:
    try:
        return parse(line.strip().lstrip("\ufeff").removesuffix(","))
    except Unusable as problem:
        return problem
