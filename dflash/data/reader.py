"""Reading a file's conversations, with a count of what was dropped and why."""

import logging
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from dflash.data.conversations import Conversation, Shapes
from dflash.data.files import read_rows
from dflash.data.values import Unusable, check_limits, plain_name
from dflash.errors import UserError

log = logging.getLogger(__name__)
T = TypeVar("T")

LOGGED_PER_REASON = 20
GIVE_UP_AFTER = 10_000  # rows of which not one is a conversation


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
    path: Path, convert: Callable[[Conversation], T], tally: Tally, shapes: Shapes | None = None
) -> Generator[T, None, None]:
    """Convert each row of a file. Rows that are `Unusable`, here or in `convert`, are counted."""
    shapes, understood, own = shapes or Shapes({}, {}), False, Tally(quiet=True)
    for place, row in _unwrapped(read_rows(path, shapes.names), shapes):
        tally.read += 1
        try:
            if isinstance(row, Unusable):
                raise row
            check_limits(row)
            conversation, understood = shapes.conversation(row), True
            yield convert(conversation)
        except Unusable as problem:
            for counter in (tally, own):
                counter.drop(f"{path}:{place}", problem)
            if not understood and own.dropped.total() >= GIVE_UP_AFTER:
                break
    if not understood:
        raise UserError(f"{path} holds no conversation:{own.explain() or ' it is empty.'}")


def _unwrapped(rows: Iterator[tuple[str, Any]], shapes: Shapes) -> Iterator[tuple[str, Any]]:
    """Rows, or those inside an envelope such as {"data": [...]}."""

    def is_row(value: Any) -> bool:
        return isinstance(value, dict) and not shapes.names.isdisjoint(map(plain_name, value))

    for place, row in rows:
        lists = [] if is_row(row) or not isinstance(row, dict) else list(row.values())
        inner = [x for x in lists if isinstance(x, list) and x and is_row(x[0])]
        if len(inner) == 1 and not {"role", "from"} & set(map(plain_name, inner[0][0])):
            yield from ((f"{place}, item {i}", item) for i, item in enumerate(inner[0], 1))
        else:
            yield place, row
