"""Reading a file's conversations, with a count of what was dropped and why."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from dflash.data.conversations import Conversation, ConversationParser
from dflash.data.files import read_examples
from dflash.data.values import Unusable, check_limits, plain_name
from dflash.errors import UserError

log = logging.getLogger(__name__)
T = TypeVar("T")

LOGGED_PER_REASON = 20
GIVE_UP_AFTER = 10_000  # examples of which not one is a conversation
MOST_LARGE = 20  # of those, since each takes long to pass over


@dataclass
class Tally:
    quiet: bool = False
    unlogged: Collection[str] = ()  # reasons
    read: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)

    @property
    def kept(self) -> int:
        return self.read - self.dropped.total()

    def drop(self, location: str, problem: Unusable) -> None:
        self.dropped[problem.reason] += 1
        self.examples.setdefault(problem.reason, f"{location}: {problem}")
        is_logged = not self.quiet and problem.reason not in self.unlogged
        if is_logged and self.dropped[problem.reason] <= LOGGED_PER_REASON:
            log.info("Dropped %s: %s", location, problem)

    def explain(self) -> str:
        return "".join(
            f"\n  {count} like {self.examples[reason]}"
            for reason, count in self.dropped.most_common()
        )


def read_conversations(
    path: Path,
    convert: Callable[[Conversation], T],
    tally: Tally,
    parser: ConversationParser | None = None,
) -> Generator[T, None, None]:
    """Convert each example of a file. Those found `Unusable`, here or in `convert`, are counted."""
    parser, understood, own = parser or ConversationParser({}, {}), False, Tally(quiet=True)
    names = parser.columns.names
    for location, example in _unwrapped(read_examples(path, names), names):
        tally.read += 1
        try:
            if isinstance(example, Unusable):
                raise example
            check_limits(example)
            conversation, understood = parser.conversation(example), True
            yield convert(conversation)
        except Unusable as problem:
            for counter in (tally, own):
                counter.drop(f"{path}:{location}", problem)
            hopeless = (
                own.dropped.total() >= GIVE_UP_AFTER or own.dropped["too large"] >= MOST_LARGE
            )
            if hopeless and not understood:
                break
    if not understood:
        raise UserError(f"{path} holds no conversation:{own.explain() or ' it is empty.'}")


def _unwrapped(examples: Iterator[tuple[str, Any]], names: set[str]) -> Iterator[tuple[str, Any]]:
    """The examples, with each wrapper such as {"data": [...]} replaced by those inside it."""
    first = list(itertools.islice(examples, 2))
    for location, example in itertools.chain(first, examples):
        if isinstance(example, dict) and (inner := _enclosed(example, names, len(first) == 1)):
            yield from ((f"{location}, item {i}", item) for i, item in enumerate(inner, 1))
        else:
            yield location, example


def _enclosed(outer: dict[str, Any], names: set[str], alone: bool) -> list[Any]:
    """The examples inside `outer` if it is a wrapper object, or else an empty list.

    An object that is `alone` in its file may be a wrapper even if a key of it is a known name.
    """

    def is_example(value: Any) -> bool:
        return isinstance(value, dict) and not names.isdisjoint(map(plain_name, value))

    if alone and (table := _from_pandas(outer)) and is_example(table[0]):
        return table
    if is_example(outer) and not alone:
        return []
    lists = [
        value
        for key, value in outer.items()
        if isinstance(value, list) and len(value) > is_example(outer) and is_example(value[0])
        if plain_name(key) not in {*names, "choices", "content"}
        if {"role", "from"}.isdisjoint(map(plain_name, value[0]))
    ]
    return lists[0] if len(lists) == 1 else []


def _from_pandas(table: dict[str, Any]) -> list[Any]:
    """The rows of DataFrame.to_json, with the `orient` of columns (its default), index or split."""
    if table.keys() - {"index"} == {"columns", "data"}:
        with suppress(TypeError, ValueError):
            return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    if not all(isinstance(inner, dict) for inner in table.values()):
        return []
    if all(map(str.isdecimal, table)):
        return list(table.values())
    index = dict.fromkeys(key for inner in table.values() for key in inner)
    numbered = all(str(key).isdecimal() for key in index)
    return [{name: table[name].get(key) for name in table} for key in index] if numbered else []
