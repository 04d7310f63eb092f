"""Which tiles the attention kernels visit, worked out once for a row.

A span is six tile numbers: (first, whole, after, last, own, own last). Tiles from `whole` to
`after` need no mask. The edges, first to whole, after to last, and own to own last, need one.
"""

import torch
from torch import Tensor

from dflash.kernels import attention as kernels


class RangeAttention:
    """Attention under `sight` [4, slots], as in drafter/attention.py, by our own kernels."""

    def __init__(self, sight: Tensor, keys: int, backward: bool = True) -> None:
        self.sight, self.spans = sight, [key_spans(sight, kernels.FORWARD)]
        if backward:
            self.spans.append(key_spans(sight, kernels.QUERY_GRADIENT))
            self.spans.append(slot_spans(sight, keys, kernels.KEY_GRADIENT))

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
        scale = scale or q.shape[-1] ** -0.5
        q, k, v = (x[0].transpose(0, 1).contiguous() for x in (q, k, v))
        out, _ = torch.ops.dflash.attention(q, k, v, self.sight, self.spans, scale)
        return out.transpose(0, 1)[None]


def key_spans(sight: Tensor, tiling: kernels.Tiling) -> Tensor:
    """For each tile of slots, the span of the keys that it sees."""
    start, end, own_start, own_end = sight.view(4, -1, tiling.slots)
    lows = torch.stack([start.where(end > start, 2**30), end, own_start]).amin(2)
    highs = torch.stack([end, start, own_end]).amax(2)
    first, after, own = lows // tiling.keys
    last, whole, own_last = (highs + tiling.keys - 1) // tiling.keys
    return _span(first.minimum(last), whole, after, last, own, own_last)


def slot_spans(sight: Tensor, keys: int, tiling: kernels.Tiling) -> Tensor:
    """For each tile of keys, the span of the slots that see it, and then the tile's number.

    The busiest come first, so that the GPU is not left waiting for one of them at the end.
    """
    tile = torch.arange(keys // tiling.keys, device=sight.device)
    bounds = key_spans(sight, tiling).T
    outer, inner, own = (
        (bounds[low] <= tile[:, None]) & (tile[:, None] < bounds[high])
        for low, high in ((0, 3), (1, 2), (4, 5))
    )
    (first, last), (whole, after) = _extent(outer | own), _extent(inner)
    after = after.where(after - whole == inner.sum(1), whole)  # with a gap, all need the mask
    spans = torch.cat([_span(first, whole, after, last, last, last), tile[:, None].int()], 1)
    return spans[(last - first).argsort(descending=True, stable=True)]


def _extent(marked: Tensor) -> tuple[Tensor, Tensor]:
    """In each row, the first marked place and the one after the last."""
    place = torch.arange(marked.shape[1], device=marked.device)
    end = (marked * (place + 1)).amax(1)
    return place.where(marked, end[:, None]).amin(1), end


def _span(first: Tensor, whole: Tensor, after: Tensor, *rest: Tensor) -> Tensor:
    some = whole < after
    return torch.stack([first, whole.where(some, first), after.where(some, first), *rest], 1).int()
