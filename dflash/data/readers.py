"""Reading conversations from JSONL files, with a count of what was dropped and why."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from dflash.data.conversations import COLUMNS, Message, Unusable, to_messages
from dflash.errors import UserError

log = logging.getLogger(__name__)
T = TypeVar("T")

LOGGED_PER_REASON = 20


@dataclass
class Tally:
    quiet: bool = False
    read: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)

    @property
    def kept(self) -> int:
        return self.read - self.dropped.total()

    def drop(self, place: str, problem: Unusable) -> None:
        self.dropped[problem.reason] += 1
        self.examples.setdefault(problem.reason, f"{place}: {problem}")
        if not self.quiet and self.dropped[problem.reason] <= LOGGED_PER_REASON:
            log.info("Dropped %s: %s", place, problem)

    def explain(self) -> str:
        return "".join(
            f"\n  {count} like {self.examples[reason]}"
            for reason, count in self.dropped.most_common()
        )


def read_conversations(
    path: Path, convert: Callable[[list[Message]], T], tally: Tally
) -> Iterator[T]:
    """Convert each row of a file. Rows that are `Unusable`, here or in `convert`, are counted."""
    understood, first_problem = False, None
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            tally.read += 1
            try:
                messages = to_messages(_parse(line))
                understood = True
                yield convert(messages)
            except Unusable as problem:
                first_problem = first_problem or f"line {number}: {problem}"
                tally.drop(f"{path}:{number}", problem)
    if not understood:
        raise UserError(
            f"{path} holds no conversation ({first_problem or 'it is empty'}). Save it as UTF-8 "
            f"JSONL: one JSON object a line, with one of the keys {', '.join(COLUMNS)}."
        )


def _parse(line: bytes) -> Any:
    try:
        # A number, as an answer may be, stays the text that was written.
        return json.loads(line.decode("utf-8-sig"), parse_int=str, parse_float=str)
    except UnicodeDecodeError:
        raise Unusable("not UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise Unusable("broken JSON", str(error)) from None
