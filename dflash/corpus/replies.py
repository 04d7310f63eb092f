"""Having the target write prompts for itself, and answer those and the user's, turn by turn."""

import json
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dflash.corpus.openers import choose_opener
from dflash.corpus.reuse import EarlierText
from dflash.data.conversations import Conversation
from dflash.data.messages import assistant
from dflash.engines.interface import Complete, Reply, Request
from dflash.planning.experiment import Experiment
from dflash.planning.records import PrepareRecord
from dflash.tokens.dialogue import Dialogue
from dflash.tokens.sampling import Sampling, from_json
from dflash.tokens.shards import (
    SHARD_DOCUMENTS,
    Document,
    Shard,
    is_validation,
    prompt_hash,
    shard_path,
    write_shard,
)
from dflash.tokens.template import Template

log = logging.getLogger(__name__)

PROMPT_TEMPERATURE = 0.8
PROMPT, REPLY = 0, 1  # two streams of random numbers
OWN_COPIES = 2**32  # the target's own prompts are numbered from here, apart from the user's
LEAST_SHARE = 1 / 16  # of a batch's room that a shard takes, so that few are in memory at once


@dataclass
class PendingConversation:
    """A conversation of a shard. Its sampled replies follow from its prompts and `copy` alone."""

    dialogue: Dialogue
    copy: int = 0  # how many before it have the same first prompt
    is_first_turn: bool = True


class PendingShard(NamedTuple):
    """A shard that is being written."""

    reused: list[Document]
    entries: list[PendingConversation]


@dataclass
class ShardBatch:
    shards: dict[int, PendingShard]

    @property
    def entries(self) -> list[PendingConversation]:
        return [entry for shard in self.shards.values() for entry in shard.entries]


class Writer:
    """The writer of the corpus's shards of text.

    Shards are numbered with the prepared ones first, then those of the target's own prompts.
    """

    def __init__(self, experiment: Experiment, template: Template, schemas: bool = True) -> None:
        """`schemas` says whether the engine can enforce them."""
        self.paths, self.data, self.template = experiment.paths, experiment.data, template
        self.rules, self.schemas = template.rules(self.data), schemas
        self.prepared = PrepareRecord.read(self.paths).shards
        self.earlier = EarlierText(experiment, self.data, template)

    def batches(self, numbers: list[int], size: int) -> Iterator[list[int]]:
        """Groups of shards, each with about `size` shards' worth of replies that are new."""
        batch: list[int] = []
        load, reused = 0.0, 0.0
        for number in numbers:
            share = self._new_share(number)
            if batch and load + max(share, LEAST_SHARE) > size:
                yield batch
                batch, load = [], 0.0
            batch.append(number)
            load, reused = load + max(share, LEAST_SHARE), reused + 1 - share
        if reused:
            percent = int(100 * reused / len(numbers))
            log.info("%d%% of the text was written before, and is reused.", percent)
        yield batch

    def write(self, numbers: list[int], complete: Complete) -> None:
        """Write these shards, with each turn of all their conversations as one batch."""
        batch = self.begin(numbers, complete)
        self.converse(batch.entries, complete)
        self.store(batch)

    def begin(self, numbers: list[int], complete: Complete) -> ShardBatch:
        """Start a batch of these shards. `complete` writes the target's own prompts."""
        prepared = {n: PendingShard([], self._prepared(n)) for n in numbers if n < self.prepared}
        return ShardBatch(
            prepared | self._own([n for n in numbers if n >= self.prepared], complete)
        )

    def converse(self, entries: list[PendingConversation], complete: Complete) -> None:
        while entries := [entry for entry in entries if self._catch_up(entry)]:
            requests = [self._request(entry) for entry in entries]
            for entry, reply in zip(entries, complete(requests), strict=True):
                self._answer(entry, reply)

    def store(self, batch: ShardBatch) -> None:
        for number, (reused, entries) in batch.shards.items():
            written = (document for entry in entries for document in entry.dialogue.documents)
            left_out = sum((entry.dialogue.left_out for entry in entries), Counter[str]())
            documents = [*reused, *written]
            if number >= self.prepared:
                documents = [*map(self._with_its_split, documents)]
            path = shard_path(self.paths.folder("generate"), number)
            write_shard(path, documents, left_out=left_out)

    def _with_its_split(self, document: Document) -> Document:
        """One of the target's own documents, for training or for validation as its prompt draws."""
        drawn = is_validation(document.first_prompt, self.data.validation_fraction, self.data.seed)
        return replace(document, validation=drawn)

    def _catch_up(self, entry: PendingConversation) -> bool:
        """Give a conversation its stored replies, and return whether it needs another."""
        while entry.dialogue.open and (reply := self._stored(entry)):
            self._answer(entry, Reply(reply))
        return entry.dialogue.open

    def _answer(self, entry: PendingConversation, reply: Reply) -> None:
        sampling = self._sampling(entry)
        if reply.ignored_schema:
            sampling = replace(sampling, schema="")
        entry.dialogue.answer(reply.tokens, self.earlier.note(sampling))
        entry.is_first_turn = False

    def _sampling(self, entry: PendingConversation) -> Sampling:
        sampling = self.rules.sampling(entry.dialogue.stated)
        return sampling if self.schemas else replace(sampling, schema="")

    def _stored(self, entry: PendingConversation) -> list[int] | None:
        prompt, copy = entry.dialogue.document.tokens, entry.copy * entry.is_first_turn
        room = self.earlier.room(prompt, entry.dialogue.stated)
        return self.earlier.reply(prompt, self._sampling(entry), room, copy)

    def _request(self, entry: PendingConversation) -> Request:
        prompt = entry.dialogue.document.tokens
        seed = self.data.seed, REPLY, prompt_hash(prompt), entry.copy
        room = self.earlier.room(prompt, entry.dialogue.stated)
        return Request(prompt.tolist(), room, self._sampling(entry), seed, self.paths.image_folders)

    def _new_share(self, number: int) -> float:
        if number >= self.prepared:
            wanted = len(self._own_indices(number))
            return 1 - self.earlier.own_documents(number - self.prepared, wanted)[1] / wanted
        if self.earlier.is_empty:
            return 1.0
        entries = self._prepared(number)
        return sum(not self._stored(entry) for entry in entries) / len(entries)

    def _prepared(self, number: int) -> list[PendingConversation]:
        openings = Shard(shard_path(self.paths.folder("prepare"), number))
        return [
            self._entry(opening, self._copies[number][index] if self._is_sampled(opening) else 0)
            for index, opening in enumerate(openings)
        ]

    def _is_sampled(self, opening: Document) -> bool:
        return self.rules.sampling(from_json(opening.sampling)).temperature > 0

    @cached_property
    def _copies(self) -> list[list[int]]:
        seen, copies = Counter[tuple[int, str]](), []
        for number in range(self.prepared):
            copies.append(own := list[int]())
            for opening in Shard(shard_path(self.paths.folder("prepare"), number)):
                own.append(seen[identity := (prompt_hash(opening.tokens), opening.sampling)])
                seen[identity] += 1
        return copies

    def _own(self, numbers: list[int], complete: Complete) -> dict[int, PendingShard]:
        data, template = self.data, self.template
        shards: dict[int, PendingShard] = {}
        origins, requests = [], []
        sampling = Sampling.of(template.user_stop_tokens(), PROMPT_TEMPERATURE)
        for number in numbers:
            indices = self._own_indices(number)
            reused, count = self.earlier.own_documents(number - self.prepared, len(indices))
            shards[number] = PendingShard(reused, [])
            for index in indices[count:]:
                opener = choose_opener(data.openers, index)
                origins.append((number, index, opener))
                seed = data.seed, PROMPT, index
                prompt = template.user_turn(opener.text)
                requests.append(Request(prompt, data.self_prompt_tokens, sampling, seed))
        for (number, index, opener), reply in zip(origins, complete(requests), strict=True):
            text = (opener.text + template.decode(reply.tokens)).strip()
            asked = Conversation([{"role": "user", "content": text}])
            tokens = np.array(template.prompt(asked), np.int32)
            if text and len(tokens) + 2 <= data.longest:
                turns = [*asked.messages, assistant(""), {"role": "user", "content": opener.later}]
                rest = json.dumps({"messages": turns}) * bool(opener.later)
                opening = Document(tokens, np.zeros(len(tokens), bool), conversation=rest)
                copy = OWN_COPIES + index if self._is_sampled(opening) else 0
                shards[number].entries.append(self._entry(opening, copy))
        return shards

    def _own_indices(self, number: int) -> range:
        first = (number - self.prepared) * SHARD_DOCUMENTS
        return range(first, min(first + SHARD_DOCUMENTS, self.data.own_prompts))

    def _entry(self, opening: Document, copy: int) -> PendingConversation:
        return PendingConversation(Dialogue(self.template, opening, self.data.longest), copy)
