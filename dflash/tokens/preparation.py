"""Selecting conversations from data.sources and tokenizing them, with a count of those left out."""

import heapq
import itertools
import random
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TypeVar

import xxhash

from dflash.config import DataConfig
from dflash.data.conversations import Conversation, ConversationParser
from dflash.data.reader import Tally, read_conversations
from dflash.data.values import Unusable
from dflash.errors import UserError
from dflash.sources import Source
from dflash.tokens.documents import asked_of, to_documents
from dflash.tokens.shards import SHARD_DOCUMENTS, Document
from dflash.tokens.template import Template

T = TypeVar("T")

COPY, UNSAMPLED, HELD_OUT_ROW = (
    "over data.max_copies",
    "outside data.max_rows",
    "in evaluate.held_out",
)
UNSHARED = "outside data.share"
CHOSEN = COPY, UNSAMPLED, HELD_OUT_ROW, UNSHARED  # reasons that are no faults
EXAMPLES_TO_JUDGE = 100  # in fewer, a large share of dropped examples may be chance


class Preparation:
    def __init__(
        self, sources: list[Source], data: DataConfig, template: Template, held_out: int = 0
    ) -> None:
        self.sources, self.data, self.template = sources, data, template
        self.parser = ConversationParser(data.columns, data.roles, data.replies == "keep")
        self.tally, self.left_out, self.duplicates = Tally(unlogged=CHOSEN), Counter[str](), 0
        self.every = 1  # for an estimate: only one in so many is tokenized, and stands for them
        self.held_out: dict[int, Conversation] = {}  # by the hash of its first prompt
        if held_out:
            self.held_out = self._hold_out(held_out)

    def shards(self) -> Iterator[list[Document]]:
        sample = self._sample(self.data.max_rows) if self.data.max_rows else None

        draws = random.Random(0)

        def convert(number: int, conversation: Conversation, repeated: bool) -> list[Document]:
            if sample is not None and number not in sample:
                raise Unusable(UNSAMPLED)
            if self.data.share < 1 and self._draw(conversation) >= self.data.share:
                raise Unusable(UNSHARED)
            if self.every > 1 and draws.random() * self.every >= 1:
                return []
            try:
                documents = to_documents(self.template, self.data, conversation, self.left_out)
            except Unusable as problem:
                self.tally.dropped[problem.reason] += self.every - 1
                raise
            self.duplicates += repeated
            return documents

        documents = itertools.chain.from_iterable(self._read(convert, self.tally))
        while shard := list(itertools.islice(documents, SHARD_DOCUMENTS)):
            yield shard

    def _hold_out(self, size: int) -> dict[int, Conversation]:
        """Choose held-out conversations: the usable ones whose first prompts hash highest.

        So as the data grows, one that was trained on is never set aside later. At most half of all
        are chosen.
        """
        seen, best = set[int](), list[tuple[int, Conversation]]()

        def consider(number: int, conversation: Conversation, repeated: bool) -> None:
            draw = self._opening(conversation)
            if draw not in seen and (len(best) < size or draw > best[0][0]):
                to_documents(self.template, self.data, conversation)
                push = heapq.heappush if len(best) < size else heapq.heapreplace
                push(best, (draw, conversation))
            seen.add(draw)

        for _ in self._read(consider, Tally(quiet=True)):
            pass
        usable = len(seen) if len(best) == size else len(best)
        return dict(heapq.nlargest(usable // 2, best))

    def _opening(self, conversation: Conversation) -> int:
        asked = conversation.messages[: conversation.reply_turns()[0]]
        text = ascii([asked, conversation.tools, conversation.variables])
        return xxhash.xxh3_64_intdigest(text.encode(), self.data.seed)

    def _draw(self, conversation: Conversation) -> float:
        """A pseudo-random number from 0 to 1, from the conversation's content and the seed.

        So a larger data.share, or more data, keeps all that was taken.
        """
        return random.Random(self._identity(conversation) ^ self.data.seed).random()

    def _sample(self, size: int) -> set[int]:
        """The numbers of `size` usable conversations, sampled at random.

        They are those with the highest random draws, so few others need tokenizing.
        """
        draws, best = random.Random(self.data.seed), list[tuple[float, int]]()

        def consider(number: int, conversation: Conversation, repeated: bool) -> None:
            entry = draws.random(), number
            if len(best) < size or entry > best[0]:
                to_documents(self.template, self.data, conversation)
                (heapq.heappush if len(best) < size else heapq.heapreplace)(best, entry)

        for _ in self._read(consider, Tally(quiet=True)):
            pass
        return {number for _, number in best}

    def _read(self, convert: Callable[[int, Conversation, bool], T], tally: Tally) -> Iterator[T]:
        """Yield `convert` of each conversation that is neither held out nor over data.max_copies.

        `convert` is also given the conversation's number, and whether one like it came before.
        """
        numbers, copies = itertools.count(), Counter[int]()

        def counted(conversation: Conversation) -> T:
            if self.held_out and self._opening(conversation) in self.held_out:
                raise Unusable(HELD_OUT_ROW)
            copies[identity := self._identity(conversation)] += 1
            if self.data.max_copies and copies[identity] > self.data.max_copies:
                raise Unusable(COPY)
            return convert(next(numbers), conversation, copies[identity] > 1)

        for path in (path for source in self.sources for path in source.files()):
            yield from read_conversations(path, counted, tally, self.parser)

    def _identity(self, conversation: Conversation) -> int:
        """A hash of a conversation for finding duplicates.

        It ignores replies to be written anew.
        """
        keeps = self.data.replies == "keep"
        messages = conversation.messages if keeps else asked_of(conversation)
        text = ascii([messages, conversation.tools, conversation.variables])
        return xxhash.xxh3_64_intdigest(text.encode())


def check_dropped(tally: Tally, data: DataConfig) -> None:
    if tally.read and tally.kept <= 0:
        raise UserError(f"Every example of data.sources was dropped:{tally.explain()}")
    faulty = tally.dropped.total() - sum(tally.dropped[reason] for reason in CHOSEN)
    if tally.read >= EXAMPLES_TO_JUDGE and faulty > data.max_dropped_fraction * tally.read:
        raise UserError(
            f"{faulty} of {tally.read} examples were dropped:{tally.explain()}\n"
            "Mend the data, or raise data.max_dropped_fraction to go on without them."
        )
