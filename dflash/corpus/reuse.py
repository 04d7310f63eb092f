"""What the target has written before, in other caches, and need not write again.

A reply depends only on the tokens before it, the target and the sampling. So it is found by those
tokens, whatever file, position or turn they come from.
"""

import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dflash.errors import Damaged
from dflash.planning.experiment import Experiment
from dflash.planning.origins import origin, reusable_caches
from dflash.planning.records import GenerateRecord
from dflash.tokens.shards import (
    SHARD_DOCUMENTS,
    Document,
    Shard,
    is_validation,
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
    def __init__(self, experiment: Experiment, template: Template) -> None:
        self.data, self.template = experiment.config.data, template
        self._open = lru_cache(64)(Shard)
        self._replies: dict[int, list[Stored]] = {}  # by prompt; several if it was sampled often
        self._own: list[tuple[Path, int, int]] = []  # a cache, its first such shard, its prompts
        own_identity = origin(experiment, "generate").own_identity
        for folder, other in reusable_caches(experiment, "generate").items():
            if other.wrote_replies:
                self._index(folder)
            record = GenerateRecord.load(folder / "record.json")
            if record and other.own_identity == own_identity:
                first = record.shards - math.ceil(other.own_prompts / SHARD_DOCUMENTS)
                self._own.append((folder, first, other.own_prompts))

    @property
    def is_empty(self) -> bool:
        return not self._replies

    def room(self, prompt: np.ndarray) -> int:
        """The most tokens that a reply to this prompt may have."""
        return min(self.data.max_new_tokens, self.data.max_length - len(prompt))

    def reply(self, prompt: np.ndarray, copy: int = 0) -> list[int] | None:
        """A stored reply to this prompt, or None if none can be reused.

        `copy` counts the earlier uses of this prompt: under sampling, each has its own reply.
        """
        found, room = self._replies.get(prompt_hash(prompt), []), self.room(prompt)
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

        The count exceeds the documents where an empty prompt was left out.
        """
        best: tuple[list[Document], int] = [], 0
        for folder, first, prompts in self._own:
            asked = min(SHARD_DOCUMENTS, prompts - shard * SHARD_DOCUMENTS)
            if min(asked, wanted) <= best[1]:
                continue
            with suppress(Damaged):
                documents = list(self._open(shard_path(folder, first + shard)))
                lines_up = asked <= wanted or len(documents) == asked
                if lines_up and all(map(self.template.frames, map(_prompt, documents[:1]))):
                    best = documents[:wanted], min(asked, wanted)
        fraction, seed = self.data.validation_fraction, self.data.seed
        return [
            replace(d, validation=is_validation(_prompt(d), fraction, seed)) for d in best[0]
        ], best[1]

    def _index(self, folder: Path) -> None:
        found = defaultdict(list)
        for path in sorted(folder.glob("shard-*.arrow")):
            with suppress(Damaged):
                for index, document in enumerate(Shard(path)):
                    for start, end in reply_bounds(document):
                        place = Stored(end - start, path, index, start)
                        found[prompt_hash(document.tokens[:start])].append(place)
        for prompt, own in found.items():
            rival = self._replies.get(prompt, own)
            self._replies[prompt] = max(rival, own, key=lambda one: (len(one), one[0].length))


def _prompt(document: Document) -> np.ndarray:
    return document.tokens[~document.supervised]
