"""The corpus: the text shards that generate wrote, and what is known about them as a whole."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import xxhash

from dflash.data.shards import Document, Shard, Shards, shard_path

SHARD_DOCUMENTS = 256


class Corpus(Shards):
    def __init__(self, folder: Path, shards: int) -> None:
        paths = [shard_path(folder, number) for number in range(shards)]
        lengths, validation = [], []
        for shard in map(Shard, paths):
            lengths.append(shard.lengths)
            validation.append(shard.validation)
        super().__init__(paths, np.cumsum([0, *map(len, lengths[:-1])]).tolist())
        self.lengths, self.validation = np.concatenate(lengths), np.concatenate(validation)

    def __iter__(self) -> Iterator[Document]:
        return (document for path in self.paths for document in Shard(path))


class Digest:
    """A hash of documents' tokens and masks, with any turns that are still to be asked."""

    def __init__(self) -> None:
        self._hash = xxhash.xxh3_128()

    def add(self, document: Document) -> None:
        self._hash.update(len(document.tokens).to_bytes(8, "little"))
        self._hash.update(document.tokens.tobytes() + document.supervised.tobytes())
        self._hash.update(document.conversation.encode())

    def __str__(self) -> str:
        return self._hash.hexdigest()


def prompt_hash(tokens: Sequence[int] | np.ndarray, seed: int = 0) -> int:
    return xxhash.xxh3_64_intdigest(np.asarray(tokens, np.int32).tobytes(), seed)


def prompt_hashes(document: Document) -> list[int]:
    """A hash of what comes before each reply."""
    starts = np.flatnonzero(document.supervised[1:] & ~document.supervised[:-1]) + 1
    return [prompt_hash(document.tokens[:start]) for start in starts]


def held_out(prompt: Sequence[int] | np.ndarray, fraction: float, seed: int) -> bool:
    """Whether a conversation is for validation. Repeats of a prompt land on the same side."""
    return prompt_hash(prompt, seed) < fraction * 2**64
