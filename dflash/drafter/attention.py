"""Attention over a packed row, dense or block-sparse.

The keys are the row's context followed by all slots. A slot sees two ranges of them, given as
`sight` [4, slots]: its own document from its start up to the anchor, and its own block. Ranges
exclude their end.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from dflash.specs.drafter import Reach

TILE = 128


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
