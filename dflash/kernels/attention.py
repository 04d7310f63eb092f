"""Flash attention in which each query (a slot) sees two ranges of keys, forward and backward.

Flex attention looks each tile up in a list. Here a tile of slots sees runs of tiles, so the loops
are plain ones that the compiler can pipeline, and only a run's edges are masked.

q is [slots, heads, head_dim]; k and v are [keys, key heads, head_dim]. `kv_ranges` is as in
drafter/mask.py. Scores are kept in powers of two.

The runs are worked out once for a row, as spans. A span is six tile numbers: (first, whole, after,
last, own, own last). Tiles from `whole` to `after` need no mask. The edges, first to whole, after
to last, and own to own last, need one.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor


class Tiling(NamedTuple):
    slots: int
    keys: int
    warps: int
    stages: int


FORWARD = Tiling(64, 64, 4, 3)
QUERY_GRADIENT = Tiling(64, 64, 4, 2)
KEY_GRADIENT = Tiling(64, 64, 4, 2)


@triton.jit
def _run(span: tl.tensor, EDGES: tl.constexpr) -> tl.tuple:
    """The number of a span's whole tiles, or of its edges; and what `_nth` needs to list them."""
    first, whole, after, last = (
        tl.load(span),
        tl.load(span + 1),
        tl.load(span + 2),
        tl.load(span + 3),
    )
    own, own_last = tl.load(span + 4), tl.load(span + 5)
    left, both = whole - first, whole - first + last - after
    count = both + own_last - own if EDGES else after - whole
    return count, (whole, first, left, after - left, both, own - both)


@triton.jit
def _nth(i: tl.tensor, run: tl.tuple, EDGES: tl.constexpr) -> tl.tensor:
    whole, first, left, right, both, own = run
    return i + (tl.where(i < left, first, tl.where(i < both, right, own)) if EDGES else whole)


@triton.jit
def _visible(kv_ranges: tl.tensor, slots: tl.tensor, slot: tl.tensor, key: tl.tensor) -> tl.tensor:
    at = kv_ranges + slot
    context = (key >= tl.load(at)) & (key < tl.load(at + slots))
    return context | ((key >= tl.load(at + 2 * slots)) & (key < tl.load(at + 3 * slots)))


@triton.jit
def _forward(
    Q: tl.tensor_descriptor, K: tl.tensor_descriptor, V: tl.tensor_descriptor,
    OUT: tl.tensor_descriptor, LSE: tl.tensor,
    kv_ranges: tl.tensor, spans: tl.tensor, slots: tl.tensor, scale: tl.tensor,
    GROUP: tl.constexpr, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    tile = tl.program_id(0) // GROUP
    head = tl.program_id(1) * GROUP + tl.program_id(0) % GROUP
    slot, column = tile * M + tl.arange(0, M), tl.program_id(1) * D
    q = Q.load([tile * M, head * D])
    peak, total = tl.full([M], -1e30, tl.float32), tl.zeros([M], tl.float32)
    mixed = tl.zeros([M, D], tl.float32)
    for EDGES in tl.static_range(2):
        count, run = _run(spans + 6 * tile, EDGES)
        for i in range(count):
            start = _nth(i, run, EDGES) * N
            scores = tl.dot(q, K.load([start, column]).T)
            if EDGES:
                seen = _visible(kv_ranges, slots, slot[:, None], start + tl.arange(0, N)[None, :])
                scores = tl.where(seen, scores, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1) * scale)
            p, fade = tl.exp2(scores * scale - higher[:, None]), tl.exp2(peak - higher)
            peak, total = higher, total * fade + tl.sum(p, 1)
            mixed = tl.dot(p.to(q.dtype), V.load([start, column]), mixed * fade[:, None])
    OUT.store([tile * M, head * D], (mixed / total[:, None]).to(q.dtype))
    tl.store(LSE + head * slots + slot, peak + tl.log2(total))


@triton.jit
def _query_gradient(
    Q: tl.tensor_descriptor, K: tl.tensor_descriptor, V: tl.tensor_descriptor,
    OUT: tl.tensor_descriptor, DOUT: tl.tensor_descriptor, DQ: tl.tensor_descriptor,
    LSE: tl.tensor, DELTA: tl.tensor,
    kv_ranges: tl.tensor, spans: tl.tensor, slots: tl.tensor, scale: tl.tensor,
    GROUP: tl.constexpr, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    tile = tl.program_id(0) // GROUP
    head = tl.program_id(1) * GROUP + tl.program_id(0) % GROUP
    slot, column = tile * M + tl.arange(0, M), tl.program_id(1) * D
    q, dout = Q.load([tile * M, head * D]), DOUT.load([tile * M, head * D])
    delta = tl.sum(OUT.load([tile * M, head * D]).to(tl.float32) * dout.to(tl.float32), 1)
    tl.store(DELTA + head * slots + slot, delta)
    lse, dq = tl.load(LSE + head * slots + slot), tl.zeros([M, D], tl.float32)
    for EDGES in tl.static_range(2):
        count, run = _run(spans + 6 * tile, EDGES)
        for i in range(count):
            start = _nth(i, run, EDGES) * N
            k = K.load([start, column])
            scores, dp = tl.dot(q, k.T), tl.dot(dout, V.load([start, column]).T)
            p = tl.exp2(scores * scale - lse[:, None])
            if EDGES:
                seen = _visible(kv_ranges, slots, slot[:, None], start + tl.arange(0, N)[None, :])
                p = tl.where(seen, p, 0.0)
            dq = tl.dot((p * (dp - delta[:, None])).to(q.dtype), k, dq)
    DQ.store([tile * M, head * D], (dq * (scale * 0.6931471805599453)).to(q.dtype))


@triton.jit
def _key_gradient(
    Q: tl.tensor_descriptor, K: tl.tensor_descriptor, V: tl.tensor_descriptor,
    DOUT: tl.tensor_descriptor, DK: tl.tensor_descriptor, DV: tl.tensor_descriptor,
    LSE: tl.tensor, DELTA: tl.tensor,
    kv_ranges: tl.tensor, spans: tl.tensor, slots: tl.tensor, scale: tl.tensor,
    GROUP: tl.constexpr, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    span = spans + 7 * tl.program_id(1)
    tile, column = tl.load(span + 6), tl.program_id(0) * D
    key = tile * N + tl.arange(0, N)
    k, v = K.load([tile * N, column]), V.load([tile * N, column])
    dk, dv = tl.zeros([N, D], tl.float32), tl.zeros([N, D], tl.float32)
    for EDGES in tl.static_range(2):
        count, run = _run(span, EDGES)
        for i in range(count * GROUP):
            # From the end, where neighbouring tiles of keys read the same slots at the same time.
            start = _nth(count - 1 - i // GROUP, run, EDGES) * M
            head, slot = tl.program_id(0) * GROUP + i % GROUP, start + tl.arange(0, M)
            q, dout = Q.load([start, head * D]), DOUT.load([start, head * D])
            lse, delta = tl.load(LSE + head * slots + slot), tl.load(DELTA + head * slots + slot)
            scores, dp = tl.dot(k, q.T), tl.dot(v, dout.T)
            p = tl.exp2(scores * scale - lse[None, :])
            if EDGES:
                p = tl.where(_visible(kv_ranges, slots, slot[None, :], key[:, None]), p, 0.0)
            dv = tl.dot(p.to(k.dtype), dout, dv)
            dk = tl.dot((p * (dp - delta[None, :])).to(k.dtype), q, dk)
    DK.store([tile * N, column], (dk * (scale * 0.6931471805599453)).to(k.dtype))
    DV.store([tile * N, column], dv.to(k.dtype))


def _launch(
    kernel: Any, grid: tuple[int, int], tiling: Tiling, tensors: str, *arguments: Any, scale: float
) -> None:
    """Launch an attention kernel, with its leading arguments as tiled tensor descriptors.

    `tensors` has a letter for each leading argument: s if it is tiled by slots, k if by keys.
    """
    q, k = arguments[:2]
    rows = {"s": tiling.slots, "k": tiling.keys}
    tiled = [
        TensorDescriptor.from_tensor(tensor.flatten(1), [rows[letter], q.shape[2]])
        for letter, tensor in zip(tensors, arguments, strict=False)
    ]
    kernel[grid](
        *tiled, *arguments[len(tensors) :], len(q), scale * math.log2(math.e),
        q.shape[1] // k.shape[1], q.shape[2], tiling.slots, tiling.keys,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip


def _slot_grid(q: Tensor, k: Tensor, tiling: Tiling) -> tuple[int, int]:
    return len(q) // tiling.slots * q.shape[1] // k.shape[1], k.shape[1]


@torch.library.custom_op("dflash::attention", mutates_args=())
def attention(
    q: Tensor, k: Tensor, v: Tensor, kv_ranges: Tensor, spans: list[Tensor], scale: float
) -> tuple[Tensor, Tensor]:
    """The attention output, and each query's log-sum-exp. `spans` has a tensor for each tiling."""
    out, lse = _attention_outputs(q)
    arguments = q, k, v, out, lse, kv_ranges, spans[0]
    _launch(_forward, _slot_grid(q, k, FORWARD), FORWARD, "skks", *arguments, scale=scale)
    return out, lse


@torch.library.custom_op("dflash::attention_backward", mutates_args=())
def _attention_backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor,
    kv_ranges: Tensor, spans: list[Tensor], scale: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    (dq, dk, dv), delta = _backward_outputs(q, k, v), torch.empty_like(lse)
    arguments = q, k, v, out, dout, dq, lse, delta, kv_ranges, spans[1]
    grid = _slot_grid(q, k, QUERY_GRADIENT)
    _launch(_query_gradient, grid, QUERY_GRADIENT, "skksss", *arguments, scale=scale)
    arguments = q, k, v, dout, dk, dv, lse, delta, kv_ranges, spans[2]
    grid = k.shape[1], len(spans[2])
    _launch(_key_gradient, grid, KEY_GRADIENT, "skkskk", *arguments, scale=scale)
    return dq, dk, dv


def _attention_outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[1], q.shape[0], dtype=torch.float32)


def _backward_outputs(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _remember(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    q, k, v, kv_ranges, spans, ctx.scale = inputs
    ctx.save_for_backward(q, k, v, *output, kv_ranges, *spans)


def _backward(ctx: Any, dout: Tensor, _: Tensor) -> tuple:
    q, k, v, out, lse, kv_ranges, *spans = ctx.saved_tensors
    gradients = _attention_backward(
        q, k, v, out, lse, dout.contiguous(), kv_ranges, spans, ctx.scale
    )
    return *gradients, None, [None] * len(spans), None


attention.register_fake(_attention_outputs)
_attention_backward.register_fake(_backward_outputs)
attention.register_autograd(_backward, setup_context=_remember)


class RangeAttention:
    """Attention under the mask `kv_ranges` [4, slots], computed by our own Triton kernels."""

    def __init__(self, kv_ranges: Tensor, keys: int, backward: bool = True) -> None:
        self.kv_ranges, self.spans = kv_ranges, [key_spans(kv_ranges, FORWARD)]
        if backward:
            self.spans.append(key_spans(kv_ranges, QUERY_GRADIENT))
            self.spans.append(slot_spans(kv_ranges, keys, KEY_GRADIENT))

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
        scale = scale or q.shape[-1] ** -0.5
        q, k, v = (x[0].transpose(0, 1).contiguous() for x in (q, k, v))
        out, _ = torch.ops.dflash.attention(q, k, v, self.kv_ranges, self.spans, scale)
        return out.transpose(0, 1)[None]


def key_spans(kv_ranges: Tensor, tiling: Tiling) -> Tensor:
    """For each tile of slots, the span of the keys that it sees."""
    start, end, own_start, own_end = kv_ranges.view(4, -1, tiling.slots)
    lows = torch.stack([start.where(end > start, 2**30), end, own_start]).amin(2)
    highs = torch.stack([end, start, own_end]).amax(2)
    first, after, own = lows // tiling.keys
    last, whole, own_last = (highs + tiling.keys - 1) // tiling.keys
    own, own_last = own.maximum(last), own_last.maximum(last)  # no tile is read twice
    return _span(first.minimum(last), whole, after, last, own, own_last)


def slot_spans(kv_ranges: Tensor, keys: int, tiling: Tiling) -> Tensor:
    """For each tile of keys, the span of the slots that see it, and then the tile's number.

    The busiest come first, so that the GPU is not left waiting for one of them at the end.
    """
    tile = torch.arange(keys // tiling.keys, device=kv_ranges.device)
    bounds = key_spans(kv_ranges, tiling).T
    outer, inner, own = (
        (bounds[low] <= tile[:, None]) & (tile[:, None] < bounds[high])
        for low, high in ((0, 3), (1, 2), (4, 5))
    )
    (first, last), (whole, after) = _extent(outer | own), _extent(inner)
    after = after.where(after - whole == inner.sum(1), whole)  # with a gap, all need the mask
    spans = torch.cat([_span(first, whole, after, last, last, last), tile[:, None].int()], 1)
    return spans[(last - first).argsort(descending=True, stable=True)]


def _extent(marked: Tensor) -> tuple[Tensor, Tensor]:
    """In each row, the first marked index and the one after the last."""
    index = torch.arange(marked.shape[1], device=marked.device)
    end = (marked * (index + 1)).amax(1)
    return index.where(marked, end[:, None]).amin(1), end


def _span(first: Tensor, whole: Tensor, after: Tensor, *rest: Tensor) -> Tensor:
    some = whole < after
    return torch.stack([first, whole.where(some, first), after.where(some, first), *rest], 1).int()
