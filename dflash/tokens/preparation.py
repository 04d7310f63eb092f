"""Turning the examples of data.sources into documents, with a count of those left out."""

import heapq
import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dflash.config import DataConfig
from dflash.data.calls import exchanges
from dflash.data.conversations import Conversation, ConversationParser
from dflash.data.holding import Ledger, choose_held_out, distinctive_keys
from dflash.data.images import ImageReader
from dflash.data.index import Files, Index
from dflash.data.reader import Tally
from dflash.data.sessions import Joined, group_sessions, join_calls
from dflash.data.values import Unusable
from dflash.errors import UserError
from dflash.tokens.documents import to_documents
from dflash.tokens.earlier import EarlierCalls, Tokenized, tokenized
from dflash.tokens.images import store_images
from dflash.tokens.shards import SHARD_DOCUMENTS, Document, prompt_hash
from dflash.tokens.template import Template

COPY, UNSAMPLED, UNSHARED = "over data.max_copies", "outside data.max_rows", "outside data.share"
HELD_OUT_ROW, EXPIRED = "in evaluate.held_out", "before data.since"
CHOSEN = COPY, UNSAMPLED, HELD_OUT_ROW, UNSHARED, EXPIRED  # reasons that are no faults
EXAMPLES_TO_JUDGE = 100  # in fewer, a large share of dropped examples may be chance
SPARE = 16  # sessions that are fetched beyond twice those wanted, in case some cannot be used


@dataclass
class History:
    """What earlier runs leave to a preparation."""

    ledger: Ledger = field(default_factory=Ledger)
    barred: set[int] = field(default_factory=set)  # what drafter.init was trained on
    # The trained prompts of runs that noted no exchanges: of any here, and of drafter.init's.
    openings: set[int] = field(default_factory=set)
    barred_openings: set[int] = field(default_factory=set)
    earlier: EarlierCalls = field(default_factory=EarlierCalls)


class Preparation:
    """The conversations of some files: joined from their calls, selected, and tokenized."""

    def __init__(
        self,
        files: Files,
        data: DataConfig,
        template: Template,
        history: History | None = None,
        since: float | None = None,
        most: int | None = None,
        quiet: bool = False,
        images: ImageReader | None = None,
        image_folder: Path | None = None,
    ) -> None:
        """Index the first `most` examples, and leave out those from before the time `since`.

        The images of the documents are stored in `image_folder`, if there is one.
        """
        self.data, self.template, self.history = data, template, history or History()
        self.parser = ConversationParser(data.columns, data.roles, data.replies == "keep", images)
        self.image_folder = image_folder
        self.tally, self.left_out = Tally(quiet, CHOSEN), Counter[str]()
        self.index = Index(files, self.parser, self.tally, self.history.earlier.calls, most)
        self.made: dict[int, Tokenized] = {}  # by the hash of an example
        self.trained: set[int] = set()  # the hashes of the exchanges in the documents
        self.conversations = self.duplicates = self.tokenized = self.with_images = 0

        calls, expired = self.index.calls, self._expired(since)
        self.joined = join_calls(calls, expired, self.parser.keeps) if data.join_calls else Joined()
        self.rows = Counter(self.joined.into.values())  # the other calls that each one holds
        self.chosen = [i for i in range(len(calls)) if i not in self.joined.into]
        self.leave_out(expired.__contains__, EXPIRED)

    def leave_out(self, is_unwanted: Callable[[int], bool], reason: str) -> None:
        unwanted = set(filter(is_unwanted, self.chosen))
        self.chosen = [index for index in self.chosen if index not in unwanted]
        if unwanted:
            self.tally.dropped[reason] += sum(1 + self.rows[index] for index in unwanted)

    def hold_out(self, size: int) -> "HeldOut":
        """Set sessions aside, note them in the ledger, and give the latest `size` of them."""
        calls, ledger = self.index.calls, self.history.ledger
        sessions = group_sessions(calls, "session" in self.parser.columns.own)
        keys = distinctive_keys({index: calls[index] for index in self.chosen}, sessions)
        self._recall_openings(keys, sessions)
        choice = choose_held_out(keys, ledger, self.history.barred, size)
        near = {*choice.candidates[: 2 * min(size, choice.wanted) + SPARE], *choice.kept[:size]}
        fetched = defaultdict[int, list[Conversation]](list)
        for index, _, example in self.index.examples(
            {i for i in self.chosen if sessions[i] in near}
        ):
            with suppress(Unusable):  # an image has gone since it was indexed
                fetched[sessions[index]].append(self._conversation(index, example))

        usable = (one for one in choice.candidates if all(map(self.fits, fetched.get(one, [])[:1])))
        new = list(itertools.islice(usable, choice.wanted))
        ledger.hold_out([key for session in [*new, *choice.kept][::-1] for key in keys[session]])
        ledger.seen.update(key for own in keys.values() for key in own)
        aside = {*new, *choice.kept}
        self.leave_out(lambda index: sessions[index] in aside, HELD_OUT_ROW)
        judged = [fetched[session] for session in [*new, *choice.kept] if session in fetched]
        return HeldOut(judged[:size], len(aside), bool(new) and choice.were_trained_on)

    def shards(self, every: int = 1) -> Iterator[list[Document]]:
        """Select among the conversations, and tokenize them.

        For an estimate, only one in `every` is tokenized, and its faults count so many times.
        """
        repeated = self._select()
        draws = random.Random(0)
        wanted = {index for index in self.chosen if draws.random() * every < 1}
        documents = self._documents(wanted, repeated, every)
        while shard := list(itertools.islice(documents, SHARD_DOCUMENTS)):
            yield shard

    def _recall_openings(self, keys: dict[int, list[int]], sessions: list[int]) -> None:
        """Note the sessions that were trained on by runs that kept only their prompts' hashes."""
        history, ledger = self.history, self.history.ledger
        unseen = {
            one for one, own in keys.items() if history.openings and ledger.seen.isdisjoint(own)
        }
        asked = set(keys) if history.barred_openings else unseen
        for index, _, example in self.index.examples(
            {i for i, s in enumerate(sessions) if s in asked}
        ):
            with suppress(Unusable):
                conversation = self.template.fitted(self.parser.conversation(example))
                first = conversation.before(conversation.reply_turns()[0])
                opening = prompt_hash(self.template.prompt(first, self.data.longest))
                if opening in history.openings and sessions[index] in unseen:
                    ledger.trained.update(keys[sessions[index]])
                if opening in history.barred_openings:
                    history.barred.update(keys[sessions[index]])

    def _expired(self, since: float | None) -> set[int]:
        times = [call.time for call in self.index.calls]
        if since is not None and times and times.count(None) == len(times):
            raise UserError(
                "data.since is set, and no example has a time. Name its column under data, as in "
                "`columns: {time: logged_at}`. It may hold ISO 8601, or seconds since 1970."
            )
        return {i for i, time in enumerate(times) if since and time is not None and time < since}

    def _select(self) -> set[int]:
        """Apply data.max_copies, max_rows and share. Gives those that repeat an earlier one.

        A share is drawn by content, so a larger one, or more data, keeps all that was taken.
        """
        data, calls, seen, ranks = self.data, self.index.calls, Counter[int](), {}
        for index in self.chosen:
            seen[calls[index].identity] += 1
            ranks[index] = seen[calls[index].identity]
        self.leave_out(lambda index: ranks[index] > (data.max_copies or ranks[index]), COPY)
        if data.max_rows:
            sample = self._sample(data.max_rows)
            self.leave_out(lambda index: index not in sample, UNSAMPLED)
        if data.share < 1:
            draws = {i: random.Random(calls[i].identity ^ data.seed).random() for i in self.chosen}
            self.leave_out(lambda index: draws[index] >= data.share, UNSHARED)
        return {index for index, rank in ranks.items() if rank > 1}

    def _sample(self, size: int) -> set[int]:
        """`size` usable conversations, at random: those with the highest draws."""
        draws, best = random.Random(self.data.seed), list[tuple[float, int]]()
        for index, _, example in self.index.examples(set(self.chosen)):
            entry = draws.random(), index
            is_wanted = len(best) < size or entry > best[0]
            with suppress(Unusable):
                if is_wanted and self.fits(self._conversation(index, example)):
                    (heapq.heappush if len(best) < size else heapq.heapreplace)(best, entry)
        return {index for _, index in best}

    def _documents(self, wanted: set[int], repeated: set[int], every: int) -> Iterator[Document]:
        count = 0
        for index, location, example in self.index.examples(wanted):
            key, context = self.index.hashes[index], self.joined.context.get(index, ())
            found = self.history.earlier.documents(key, context)
            documents, lacking, lost = (
                (*found, 0) if found else self._tokenize(index, location, example, every)
            )
            if documents:
                own = self.index.calls[index].exchanges
                kept = (one for at, one in enumerate(own[: len(own) - lost]) if at not in context)
                self.trained.update(
                    filter(None, (h for one in kept for h in (one.asked, one.said)))
                )
                self.conversations += 1
                self.duplicates += index in repeated
                self.with_images += key in self.index.with_images
                self.left_out += lacking
                if not lost:
                    self.made[key] = tokenized(count, len(documents), context, lacking)
            count += len(documents)
            yield from documents

    def _tokenize(
        self, index: int, location: str, example: Any, every: int
    ) -> tuple[list[Document], Counter[str], int]:
        """A conversation's documents, what they lack, and how many of its last calls are lost.

        A fault in the last call does not cost the earlier calls that it holds.
        """
        call = self.index.calls[index]
        self.tokenized += 1
        for lost in range(2 if self.rows[index] and len(call.exchanges) > 1 else 1):
            try:
                conversation = self._conversation(index, example)
                if lost:
                    conversation = conversation.before([*exchanges(conversation)][-2][0].stop)
                documents = to_documents(
                    self.template, self.data, conversation, lacking := Counter[str]()
                )
            except Unusable as error:
                problem = error
                continue
            if lost:
                self.tally.drop(location, problem, every)
            if self.image_folder:
                store_images(self.image_folder, conversation.images)
            if (
                call.is_call and self.data.join_calls
            ):  # chats that open alike are not all on one side
                drawn = random.Random(call.identity + self.data.seed).random()
                validation = drawn < self.data.validation_fraction
                documents = [replace(one, validation=validation) for one in documents]
            return documents, lacking, lost
        self.tally.drop(location, problem, every * (1 + self.rows[index]))
        return [], Counter(), 0

    def _conversation(self, index: int, example: Any) -> Conversation:
        """An example's conversation, in which the replies that other calls own are context."""
        conversation = self.parser.conversation(example)
        if context := self.joined.context.get(index):
            replies = [turns for turns, _ in exchanges(conversation)]
            for turn in (turn for at in context for turn in replies[at]):
                conversation.messages[turn] = conversation.messages[turn] | {"weight": 0}
        return conversation

    def fits(self, conversation: Conversation) -> bool:
        try:
            return bool(to_documents(self.template, self.data, conversation))
        except Unusable:
            return False


@dataclass(frozen=True)
class HeldOut:
    judged: Collection[list[Conversation]] = ()  # by session
    sessions: int = 0  # that are set aside, judged or not
    were_trained_on: bool = False  # by an earlier drafter, which this one does not start from


def check_dropped(tally: Tally, data: DataConfig) -> None:
    if tally.read and tally.kept <= 0:
        raise UserError(f"Every example of data.sources was dropped:{tally.explain()}")
    faulty = tally.dropped.total() - sum(tally.dropped[reason] for reason in CHOSEN)
    if tally.read >= EXAMPLES_TO_JUDGE and faulty > data.max_dropped_fraction * tally.read:
        raise UserError(
            f"{faulty} of {tally.read} examples were dropped:{tally.explain()}\n"
            "Mend the data, or raise data.max_dropped_fraction to go on without them."
        )
