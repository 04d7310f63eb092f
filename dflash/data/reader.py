"""Reading a file's conversations, with a count of what was dropped and why."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from dflash.data.columns import Cells
from dflash.data.conversations import Conversation, ConversationParser
from dflash.data.files import read_examples
from dflash.data.images import IMAGE_FAULTS
from dflash.data.logs import LOG_FAULTS
from dflash.data.values import MAX_TURNS, Unusable, plain_name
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

    def drop(self, location: str, problem: Unusable, count: int = 1) -> None:
        self.dropped[problem.reason] += count
        self.examples.setdefault(problem.reason, f"{location}: {problem}")
        is_logged = not self.quiet and problem.reason not in self.unlogged
        if is_logged and self.dropped[problem.reason] <= LOGGED_PER_REASON:
            log.info("Dropped %s: %s", location, problem)

    def explain(self) -> str:
        return "".join(
            f"\n  {count} like {self.examples.get(reason, reason)}"
            for reason, count in self.dropped.most_common()
        )


def read_conversations(
    path: Path,
    convert: Callable[[Conversation], T],
    tally: Tally,
    parser: ConversationParser | None = None,
    copy: Path | None = None,
) -> Generator[T, None, None]:
    """Convert each example of a file. Those found `Unusable`, here or in `convert`, are counted."""
    parser = parser or ConversationParser({}, {})
    for _, location, conversation in parse_examples(path, parser.checked, tally, parser, copy):
        try:
            yield convert(conversation)
        except Unusable as problem:
            tally.drop(location, problem)


def parse_examples(
    path: Path,
    parse: Callable[[Any], T],
    tally: Tally,
    parser: ConversationParser,
    copy: Path | None = None,
) -> Iterator[tuple[int, str, T]]:
    """Each example's number in its file, its location, and what `parse` makes of it.

    Those found `Unusable` are counted. A file with examples of which none is a call or a
    conversation is refused, but an empty one is not: a log may just have been rotated.
    """
    understood, own = False, Tally(quiet=True)
    for number, (location, example) in enumerate(examples_of(path, parser, copy)):
        tally.read += 1
        try:
            if isinstance(example, Unusable):
                raise example
            parsed, understood = parse(example), True
        except Unusable as problem:
            understood |= problem.reason in (*LOG_FAULTS, *IMAGE_FAULTS)
            for counter in (tally, own):
                counter.drop(location, problem)
            hopeless = (
                own.dropped.total() >= GIVE_UP_AFTER or own.dropped["too large"] >= MOST_LARGE
            )
            if hopeless and not understood:
                break
        else:
            yield number, location, parsed
    if own.dropped and not understood:
        raise UserError(f"{path} holds no conversation:{own.explain()}")


def examples_of(
    path: Path, parser: ConversationParser, copy: Path | None = None
) -> Iterator[tuple[str, Any]]:
    """A file's examples, each with its location.

    A wrapper such as {"data": [...]} gives those inside it, and turns give their conversations.
    """
    names = parser.columns.names
    if parser.images:
        parser.images.beside = path.parent
    examples = _unwrapped(read_examples(path, names, copy), names)
    first = list(itertools.islice(examples, 1))
    examples = itertools.chain(first, examples)
    if first and parser.is_turn(first[0][1]):
        examples = _gathered(examples, parser)
    return ((f"{path}:{location}", example) for location, example in examples)


def _gathered(
    turns: Iterator[tuple[str, Any]], parser: ConversationParser
) -> Iterator[tuple[str, Any]]:
    """The conversations of a file with a turn in each example: one, or one for each session."""
    sessions: dict[str, tuple[str, list[Any]]] = {}
    for location, turn in turns:
        if not isinstance(turn, dict):
            yield location, turn
            continue
        session = str(parser.columns.first(Cells.of(turn), "session") or "")
        if len(own := sessions.setdefault(session, (location, []))[1]) <= MAX_TURNS:
            own.append(turn)
    yield from ((location, {"messages": own}) for location, own in sessions.values())


def _unwrapped(examples: Iterator[tuple[str, Any]], names: set[str]) -> Iterator[tuple[str, Any]]:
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
    if alone and not is_example(outer):
        # Calls and exports have no known names of their own, so any list of objects will do.
        inner = [value for value in outer.values() if isinstance(value, list | dict) and value]
        if len(inner) == 1 and isinstance(inner[0], list) and isinstance(inner[0][0], dict):
            return inner[0]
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
