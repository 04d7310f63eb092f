"""What the target has written before, in other caches, and need not write again.

A reply depends only on the tokens before it, the target and the sampling. So it is found by those
tokens, whatever file, position or turn they come from.
"""

import math
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dflash.config import DataConfig
from dflash.corpus.openers import WIDE
from dflash.data.requests import Stated
from dflash.errors import Damaged
from dflash.planning.experiment import Experiment
from dflash.planning.origins import earlier_own_identity, origin, reusable_caches
from dflash.planning.records import GenerateRecord
from dflash.tokens.sampling import Sampling, from_json, to_json
from dflash.tokens.shards import (
    SHARD_DOCUMENTS,
    Document,
    Shard,
    prompt_hash,
    reply_bounds,
    shard_path,
)
from dflash.tokens.template import Template


class Stored(NamedTuple):
    """A stored reply's length and location."""

    length: int
    path: Path
    document: int
    start: int


class EarlierText:
    def __init__(self, experiment: Experiment, data: DataConfig, template: Template) -> None:
        self.data, self.template, self.rules = data, template, template.rules(data)
        self._open = lru_cache(64)(Shard)
        # By prompt and `note`; several if it was sampled often.
        self._replies: dict[tuple[int, str], list[Stored]] = {}
        self._own: list[tuple[Path, int, int]] = []  # a cache, its first such shard, its prompts
        own_identities = (
            origin(experiment, "generate").own_identity,
            earlier_own_identity(experiment),
        )
        for folder, other in reusable_caches(experiment, "generate").items():
            if other.wrote_replies:
                self._index(folder)
            record = GenerateRecord.load(folder / "record.json")
            if record and other.own_identity in own_identities:
                first = record.shards - math.ceil(other.own_prompts / SHARD_DOCUMENTS)
                self._own.append((folder, first, other.own_prompts))

    @property
    def is_empty(self) -> bool:
        return not self._replies

    def room(self, prompt: np.ndarray, logged: Stated) -> int:
        """The most tokens that a reply to this prompt may have."""
        return min(self.rules.limit(logged), self.data.longest - len(prompt))

    def note(self, sampling: Sampling) -> str:
        """What a written document stores of its sampling: all that the cache's origin does not say.

        The origin says that replies have the config's temperature, or are greedy under `auto`.
        """
        usual = Sampling(self.data.fixed_temperature).stated
        own = {key: value for key, value in sampling.stated.items() if value != usual.get(key)}
        return to_json(own | {"seed": self.data.seed} if own.get("temperature") else own)

    def reply(
        self, prompt: np.ndarray, sampling: Sampling, room: int, copy: int = 0
    ) -> list[int] | None:
        """A stored reply to this prompt, or None if none can be reused.

        `copy` counts the earlier uses of this prompt: under sampling, each has its own reply.
        """
        found = self._replies.get((prompt_hash(prompt), self.note(sampling)), [])
        for length, path, index, start in found[copy : copy + 1]:
            with suppress(Damaged):
                tokens = self._open(path)[index].tokens[start : start + min(length, room)].tolist()
                stops = [
                    at for at, token in enumerate(tokens) if token in self.template.stop_tokens
                ]
                if stops or length >= room:  # otherwise it was cut off sooner than it would be now
                    return tokens[: stops[0] + 1] if stops else tokens
        return None

    def own_documents(self, shard: int, wanted: int) -> tuple[list[Document], int]:
        """The reusable first documents of a shard of the target's own prompts, and a prompt count.

        The two differ where a prompt was left out, or a later turn is a document of its own.
        """
        best: tuple[list[Document], int] = [], 0
        for folder, first, prompts in self._own:
            asked = min(SHARD_DOCUMENTS, prompts - shard * SHARD_DOCUMENTS)
            if min(asked, wanted) <= best[1]:
                continue
            with suppress(Damaged):
                documents = list(self._open(shard_path(folder, first + shard)))
                lines_up = len(documents) == asked and WIDE not in self.data.openers
                is_framed = all(self.template.frames(one.first_prompt) for one in documents[:1])
                if is_framed and all(map(self._is_as_asked, documents)):
                    if asked <= wanted:
                        best = documents, asked
                    elif lines_up:
                        best = documents[:wanted], wanted
        return best

    def _is_as_asked(self, document: Document) -> bool:
        """Whether the replies in one of the target's own documents are sampled and cut as now."""

        def is_whole(start: int, end: int) -> bool:
            room, stops = self.room(document.tokens[:start], {}), self.template.stop_tokens
            return end - start == room or (end - start < room and document.tokens[end - 1] in stops)

        is_alike = document.sampling == self.note(self.rules.sampling({}))
        return is_alike and all(is_whole(*bounds) for bounds in reply_bounds(document))

    def _index(self, folder: Path) -> None:
        found = defaultdict(list)
        for path in sorted(folder.glob("shard-*.arrow")):
            with suppress(Damaged):
                for index, document in enumerate(Shard(path)):
                    last, bounds = document.sampling, reply_bounds(document)
                    free = to_json({k: v for k, v in from_json(last).items() if k != "schema"})
                    for start, end in bounds:
                        note = last if start == bounds[-1][0] else free
                        place = Stored(end - start, path, index, start)
                        found[prompt_hash(document.tokens[:start]), note].append(place)
        for prompt, own in found.items():
            rival = self._replies.get(prompt, own)
            self._replies[prompt] = max(rival, own, key=lambda one: (len(one), one[0].length))
