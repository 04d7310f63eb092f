"""Documents laid end to end in rows of a fixed length, and sequences padded into batches."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dflash.tokens.shards import Document

if TYPE_CHECKING:
    import torch

TILE = 128  # of the attention kernels; a row's length is a multiple of it
OPEN_ROWS = 16  # more pack tighter, and disturb the shuffle more


@dataclass(frozen=True)
class PackedRow:
    """Documents laid end to end and padded. Each array is [row tokens]."""

    tokens: np.ndarray  # 0 for an image's, which the drafter sees only as states
    supervised: np.ndarray
    positions: np.ndarray  # within the document
    length: int  # before padding

    @classmethod
    def of(cls, documents: Sequence[Document], size: int) -> "PackedRow":
        tokens, positions = np.zeros((2, size), np.int64)
        supervised, end = np.zeros(size, bool), 0
        for document in documents:
            span = slice(end, end := end + len(document.tokens))
            tokens[span], supervised[span] = document.tokens.clip(0), document.supervised
            positions[span] = np.arange(len(document.tokens))
        return cls(tokens, supervised, positions, end)

    def anchors(self) -> np.ndarray:
        """The indices where decoding could start a block: every token of a reply but its last."""
        return np.flatnonzero(self.supervised[:-1] & self.supervised[1:] & (self.positions[1:] > 0))

    def draw_anchors(self, count: int, seed: Sequence[int]) -> np.ndarray:
        """Draw up to `count` of the row's anchors (the starts of draft blocks) at random.

        They are sorted, so that neighbouring slots attend to much the same tiles of context.
        """
        return np.sort(np.random.default_rng(seed).permutation(self.anchors())[:count])

    def shortlist(self, size: int, vocabulary: int) -> np.ndarray:
        """A sorted subset of the vocabulary: the row's own tokens, filled to `size` with low ids.

        In most tokenizers the lowest ids are the commonest.
        """
        listed = np.zeros(vocabulary, bool)
        listed[self.tokens] = True
        listed[np.flatnonzero(~listed[:size])[: size - listed.sum()]] = True
        return np.flatnonzero(listed)


def pack(documents: Iterable[int], lengths: np.ndarray, size: int) -> Iterator[tuple[int, ...]]:
    """First fit: put each document into the first of a few open rows that has room for it."""
    rows: list[list[int]] = []
    room: list[int] = []
    for document in documents:
        length = int(lengths[document])
        home = next((i for i, free in enumerate(room) if free >= length), None)
        if home is None:
            if len(rows) == OPEN_ROWS:
                room.pop(0)
                yield tuple(rows.pop(0))
            home = len(rows)
            rows.append([])
            room.append(size)
        rows[home].append(document)
        room[home] -= length
    yield from map(tuple, rows)


def token_budget(device: "torch.device") -> int:
    """The token count of a forward pass: enough to fill the device, few enough for its caches."""
    return 16384 if device.type == "cuda" else 1024


def pad(sequences: Sequence[Sequence[int] | np.ndarray], length: int) -> np.ndarray:
    """Pad sequences to `length` on the right, where causal attention needs no mask for it."""
    padded = np.zeros((len(sequences), length), np.int64)
    for line, sequence in zip(padded, sequences, strict=True):
        line[: len(sequence)] = sequence
    return padded
