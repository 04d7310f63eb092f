"""Training blocks: where they are anchored in a packed row, and what each slot must predict.

A row has a fixed number of slots whatever the block size, so one compiled layer serves every size.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dflash.data.shards import Document
from dflash.system.device import to_device


@dataclass(frozen=True)
class Text:
    """Documents laid end to end and padded. Each array is [row tokens]."""

    tokens: np.ndarray
    supervised: np.ndarray
    positions: np.ndarray  # within the document
    length: int  # before padding

    @classmethod
    def of(cls, documents: Sequence[Document], size: int) -> "Text":
        tokens, positions = np.zeros((2, size), np.int64)
        supervised, end = np.zeros(size, bool), 0
        for document in documents:
            span = slice(end, end := end + len(document.tokens))
            tokens[span], supervised[span] = document.tokens, document.supervised
            positions[span] = np.arange(len(document.tokens))
        return cls(tokens, supervised, positions, end)

    def anchors(self) -> np.ndarray:
        """Where decoding could start a block: at any token of a reply but its last."""
        return np.flatnonzero(self.supervised[:-1] & self.supervised[1:] & (self.positions[1:] > 0))

    def draw_anchors(self, count: int, seed: Sequence[int]) -> np.ndarray:
        """Sorted, so that neighbouring slots attend to much the same tiles of context."""
        return np.sort(np.random.default_rng(seed).permutation(self.anchors())[:count])

    def shortlist(self, size: int, vocabulary: int) -> np.ndarray:
        """Its own tokens and the lowest ids, which in most tokenizers are the commonest. Sorted."""
        listed = np.zeros(vocabulary, bool)
        listed[self.tokens] = True
        listed[np.flatnonzero(~listed[:size])[: size - listed.sum()]] = True
        return np.flatnonzero(listed)


@dataclass(frozen=True)
class Blocks:
    tokens: Tensor  # [1 + blocks] the mask token, then each block's anchor
    positions: Tensor  # [row tokens + slots]
    sight: Tensor  # [4, slots] the two ranges of keys that a slot sees: see attention.py
    labels: Tensor  # [blocks, block size - 1] for slots 1 and up
    chosen_at: Tensor  # [blocks, block size - 1] the place in the row before each label's
    valid: Tensor  # [blocks, block size - 1] false past a reply's end, and in padding blocks
    shortlist: Tensor  # the tokens that the loss chooses among; empty for all

    @classmethod
    def at(
        cls,
        anchors: np.ndarray,
        text: Text,
        block_size: int,
        slots: int,
        mask_token_id: int,
        device: torch.device,
        shortlist: Sequence[int] | np.ndarray = (),
    ) -> "Blocks":
        size = len(text.tokens)
        block, offset = np.divmod(np.arange(slots), block_size)
        # Padding blocks are anchored at 0: they have no context, and see only themselves.
        anchor = np.append(anchors, 0)[block.clip(max=len(anchors))]
        own = size + block * block_size
        sight = [
            anchor - text.positions[anchor],
            anchor,
            own,
            (own + block_size).clip(max=size + slots),
        ]

        real = np.arange(slots // block_size)[:, None] < len(anchors)
        ahead = anchor[::block_size, None][: len(real)] + np.arange(1, block_size)
        inside = ahead.clip(max=size - 1)
        valid = real & (ahead < size) & text.supervised[inside] & (text.positions[inside] > 0)
        arrays = (
            np.append(mask_token_id, text.tokens[anchor[::block_size]]),
            np.concatenate([text.positions, text.positions[anchor] + offset]),
            np.stack(sight).astype(np.int32),
            text.tokens[inside],
            inside - 1,
            np.logical_and.accumulate(valid, 1),
            np.asarray(shortlist, np.int64),
        )
        return cls(*(to_device(array, device) for array in arrays))

    @property
    def size(self) -> int:
        return self.labels.shape[1] + 1

    @property
    def anchors(self) -> Tensor:
        return self.tokens[1 : 1 + len(self.labels)]
