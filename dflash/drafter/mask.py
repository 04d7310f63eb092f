"""Training blocks: where they are anchored in a packed row, and what each slot must predict.

A row has a fixed number of slots whatever the block size, so one compiled layer serves every size.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from dflash.data.packing import TILE, Text
from dflash.drafter.spec import Reach
from dflash.system.device import to_device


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


def narrow(sight: Tensor, keys: int, reach: Reach) -> Tensor:
    """The sight of a layer with a window, or with causal blocks."""
    if reach == Reach():
        return sight
    start, anchor, own, own_end = sight
    slot = torch.arange(keys - len(own), keys, dtype=sight.dtype, device=sight.device)
    if reach.window:
        start = start.maximum(anchor + (slot - own) - reach.window + 1).minimum(anchor)
        own, own_end = own.maximum(slot - reach.window + 1), own_end.minimum(slot + reach.window)
    return torch.stack([start, anchor, own, slot + 1 if reach.causal else own_end])


def visible(sight: Tensor, slot: Tensor, key: Tensor) -> Tensor:
    in_context = (key >= sight[0][slot]) & (key < sight[1][slot])
    return in_context | ((key >= sight[2][slot]) & (key < sight[3][slot]))


class DenseAttention:
    """For the CPU, where flex attention has no backward pass."""

    def __init__(self, sight: Tensor, keys: int) -> None:
        slot, key = (torch.arange(n, device=sight.device) for n in (sight.shape[1], keys))
        self.mask = visible(sight, slot[:, None], key)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, self.mask, enable_gqa=True)


class SparseAttention:
    """Skips the tiles that no slot sees. Call it from compiled code, or it holds every score."""

    def __init__(self, sight: Tensor, keys: int) -> None:
        # Tiles are classed from the ranges alone: the mask itself would take gigabytes.
        low = torch.arange(0, keys, TILE, device=sight.device)
        starts, ends = (sight[i::2].view(2, -1, TILE, 1) for i in (0, 1))
        touched = (starts.clamp(min=low) < ends.clamp(max=low + TILE)).any(2).any(0)
        full = ((starts <= low) & (ends >= low + TILE)).all(2).any(0)
        self.mask = BlockMask.from_kv_blocks(
            *_listed(touched & ~full),
            *_listed(full),
            BLOCK_SIZE=TILE,
            mask_mod=lambda row, head, slot, key: visible(sight, slot, key),
        )

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return flex_attention(q, k, v, block_mask=self.mask, enable_gqa=True)


def _listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """For each tile of slots, how many tiles of keys are marked, and which."""
    marked = tiles.int()[None, None]
    return marked.sum(-1).int(), marked.argsort(dim=-1, descending=True, stable=True).int()
