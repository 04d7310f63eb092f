"""The training mask: where a packed row's blocks are anchored, and which keys each slot attends to.

A block is what the drafter fills in at once, and a slot is one position of it. Slot 0 holds a real
token, the anchor, and the others hold the mask token.

Training runs many blocks at once. The queries are their slots. The keys are the row's context (the
target's states) followed by all slots. A slot attends to its own document *before* its anchor, and
to its own block, in both directions. For two documents, and blocks of 3 anchored at a2 and b1:

                         context                     slots
                  a0 a1 a2 a3 a4  b0 b1 b2 b3    a2  m  m   b1  m  m      label
    block 0  a2    x  x  .  .  .   .  .  .  .     x  x  x    .  .  .
              m    x  x  .  .  .   .  .  .  .     x  x  x    .  .  .       a3
              m    x  x  .  .  .   .  .  .  .     x  x  x    .  .  .       a4
    block 1  b1    .  .  .  .  .   x  .  .  .     .  .  .    x  x  x
              m    .  .  .  .  .   x  .  .  .     .  .  .    x  x  x       b2
              m    .  .  .  .  .   x  .  .  .     .  .  .    x  x  x       b3

`m` is the mask token. The anchor's own context is hidden because, in decoding, the target has only
just sampled that token and has not read it yet.

So each line of the mask is two ranges, and it is kept as `kv_ranges` [4, slots]: context start,
context end, block start, block end. Ends are exclusive. The whole matrix would take gigabytes.
training/backends.py chooses what attends under it: DenseAttention on a CPU, our own kernel
(kernels/attention.py) on Hopper, and SparseAttention on other GPUs.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from dflash.drafter.spec import FIRST_DRAFT_SLOT, MaskSpec
from dflash.system.device import to_device
from dflash.tokens.packing import TILE, PackedRow


@dataclass(frozen=True)
class Blocks:
    """The draft blocks of a packed row: their tokens, positions, mask and labels.

    The number of slots is fixed, so one compiled layer serves every size.
    """

    tokens: Tensor  # [1 + blocks] the mask token, then each block's anchor
    positions: Tensor  # [row tokens + slots] for RoPE
    kv_ranges: Tensor  # [4, slots] the mask
    labels: Tensor  # [blocks, drafts] the tokens that follow each anchor
    label_sources: Tensor  # [blocks, drafts] the index in the row from which the target chose each
    valid: Tensor  # [blocks, drafts] false past a reply's end, and in padding blocks
    shortlist: Tensor  # the tokens that the loss chooses among; empty for the whole vocabulary

    @classmethod
    def at(
        cls,
        anchors: np.ndarray,
        row: PackedRow,
        block_size: int,
        slots: int,
        mask_token_id: int,
        device: torch.device,
        shortlist: Sequence[int] | np.ndarray = (),
    ) -> "Blocks":
        """Build the blocks that start at `anchors`, which are indices into the row.

        Slots that they leave over are padding blocks.
        """
        row_tokens = len(row.tokens)
        block, block_offset = np.divmod(np.arange(slots), block_size)  # each is [slots]
        # Padding blocks are anchored at 0: they have no context, and attend only to themselves.
        anchor = np.append(anchors, 0)[block.clip(max=len(anchors))]

        document_start = anchor - row.positions[anchor]
        block_start = row_tokens + block * block_size
        block_end = (block_start + block_size).clip(max=row_tokens + slots)
        kv_ranges = np.stack([document_start, anchor, block_start, block_end]).astype(np.int32)

        block_anchor, whole_blocks = anchor[::block_size], slots // block_size
        ahead = block_anchor[:whole_blocks, None] + np.arange(1, block_size - FIRST_DRAFT_SLOT + 1)
        label_index = ahead.clip(max=row_tokens - 1)
        is_real = np.arange(whole_blocks)[:, None] < len(anchors)
        in_reply = row.supervised[label_index] & (row.positions[label_index] > 0)
        arrays = {
            "tokens": np.append(mask_token_id, row.tokens[block_anchor]),
            "positions": np.concatenate([row.positions, row.positions[anchor] + block_offset]),
            "kv_ranges": kv_ranges,
            "labels": row.tokens[label_index],
            "label_sources": label_index - 1,
            "valid": np.logical_and.accumulate(is_real & (ahead < row_tokens) & in_reply, 1),
            "shortlist": np.asarray(shortlist, np.int64),
        }
        return cls(**{name: to_device(array, device) for name, array in arrays.items()})

    @property
    def size(self) -> int:
        return FIRST_DRAFT_SLOT + self.labels.shape[1]

    @property
    def anchors(self) -> Tensor:
        """Each block's anchor token, as [blocks]."""
        return self.tokens[1 : 1 + len(self.labels)]

    @property
    def previous_tokens(self) -> Tensor:
        """The true token before each label, as [blocks, drafts]."""
        return torch.cat([self.anchors[:, None], self.labels[:, :-1]], 1)


def visible(kv_ranges: Tensor, slot: Tensor, key: Tensor) -> Tensor:
    """The mask itself: whether a slot attends to a key."""
    in_context = (key >= kv_ranges[0][slot]) & (key < kv_ranges[1][slot])
    in_block = (key >= kv_ranges[2][slot]) & (key < kv_ranges[3][slot])
    return in_context | in_block


def apply_window(kv_ranges: Tensor, keys: int, spec: MaskSpec) -> Tensor:
    """The ranges of a layer with a sliding window, or with causal blocks."""
    if spec == MaskSpec():
        return kv_ranges
    start, anchor, block_start, block_end = kv_ranges
    slot = torch.arange(keys - len(start), keys, dtype=start.dtype, device=start.device)  # as a key
    if spec.window:
        start = start.maximum(anchor + (slot - block_start) - spec.window + 1).minimum(anchor)
        block_start = block_start.maximum(slot - spec.window + 1)
        block_end = block_end.minimum(slot + spec.window)
    return torch.stack([start, anchor, block_start, slot + 1 if spec.causal else block_end])


class DenseAttention:
    """Attention under a dense mask. For the CPU, where flex attention has no backward pass."""

    def __init__(self, kv_ranges: Tensor, keys: int) -> None:
        slot, key = (torch.arange(n, device=kv_ranges.device) for n in (kv_ranges.shape[1], keys))
        self.mask = visible(kv_ranges, slot[:, None], key)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, self.mask, enable_gqa=True)


class SparseAttention:
    """Flex attention, which skips masked tiles. Call it compiled, or it holds every score."""

    def __init__(self, kv_ranges: Tensor, keys: int) -> None:
        # Tiles are classed from the ranges alone: the mask itself would take gigabytes.
        low = torch.arange(0, keys, TILE, device=kv_ranges.device)
        starts, ends = (kv_ranges[i::2].view(2, -1, TILE, 1) for i in (0, 1))
        touched = (starts.clamp(min=low) < ends.clamp(max=low + TILE)).any(2).any(0)
        full = ((starts <= low) & (ends >= low + TILE)).all(2).any(0)
        self.mask = BlockMask.from_kv_blocks(
            *_tile_lists(touched & ~full),
            *_tile_lists(full),
            BLOCK_SIZE=TILE,
            mask_mod=lambda batch, head, slot, key: visible(kv_ranges, slot, key),
        )

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return flex_attention(q, k, v, block_mask=self.mask, enable_gqa=True)


def _tile_lists(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """For each tile of slots, how many tiles of keys are marked, and which."""
    marked = tiles.int()[None, None]
    return marked.sum(-1).int(), marked.argsort(dim=-1, descending=True, stable=True).int()
