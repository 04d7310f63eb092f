"""Reading a file's conversations, with a count of what was dropped and why."""

import logging
from collections import Counter
from collections.abc import Callable, Generator, Iterator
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


@dataclass
class Tally:
    quiet: bool = False
    read: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)

    @property
    def kept(self) -> int:
        return self.read - self.dropped.total()

    def drop(self, location: str, problem: Unusable) -> None:
        self.dropped[problem.reason] += 1
        self.examples.setdefault(problem.reason, f"{location}: {problem}")
        if not self.quiet and self.dropped[problem.reason] <= LOGGED_PER_REASON:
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
    for location, example in _unwrapped(read_examples(path, parser.names), parser):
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
            if not understood and own.dropped.total() >= GIVE_UP_AFTER:
                break
    if not understood:
        raise UserError(f"{path} holds no conversation:{own.explain() or ' it is empty.'}")


def _unwrapped(
    examples: Iterator[tuple[str, Any]], parser: ConversationParser
) -> Iterator[tuple[str, Any]]:
    """Examples, or those inside an envelope such as {"data": [...]}."""

    def is_example(value: Any) -> bool:
        return isinstance(value, dict) and not parser.names.isdisjoint(map(plain_name, value))

    for location, example in examples:
        lists = (
            [] if is_example(example) or not isinstance(example, dict) else list(example.values())
        )
        inner = [x for x in lists if isinstance(x, list) and x and is_example(x[0])]
        if len(inner) == 1 and not {"role", "from"} & set(map(plain_name, inner[0][0])):
            yield from ((f"{location}, item {i}", item) for i, item in enumerate(inner[0], 1))
        else:
            yield location, example
