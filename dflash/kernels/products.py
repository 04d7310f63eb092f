"""Matrix products that save work which cuBLAS cannot. Their tiles are chosen for bf16 on Hopper.

One spares the loss a pass over the logits, which counts for a narrow drafter with a large
vocabulary. The other spares Muon half of its symmetric products, which counts for a wide one.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

ROWS, COLUMNS, DEPTH = 128, 256, 64  # of a tile
BAND = 16  # tiles of rows that pass over the head together, and share it in the cache
LAUNCH = {"num_warps": 8, "num_stages": 3}


@triton.jit
def _odds(
    HIDDEN: tl.tensor_descriptor, HEAD: tl.tensor_descriptor, ODDS: tl.tensor_descriptor,
    LABELS: tl.tensor, RIGHT: tl.tensor, SUMS: tl.tensor,
    slots: tl.tensor, vocabulary: tl.tensor, width: tl.tensor,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BAND: tl.constexpr,
) -> None:  # fmt: skip
    down, across = tl.cdiv(slots, M), tl.cdiv(vocabulary, N)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        first, within = tile // (BAND * across) * BAND, tile % (BAND * across)
        height = tl.minimum(down - first, BAND)
        row, column = first + within % height, within // height
        logits = tl.zeros([M, N], tl.float32)
        for k in range(tl.cdiv(width, K)):
            logits = tl.dot(HIDDEN.load([row * M, k * K]), HEAD.load([column * N, k * K]).T, logits)
        slot, token = row * M + tl.arange(0, M), column * N + tl.arange(0, N)[None, :]
        label = tl.load(LABELS + slot, slot < slots).to(tl.int32)[:, None]
        x = logits - tl.load(RIGHT + slot, slot < slots)[:, None]
        # The cap keeps sums finite. It bites only where a slot's loss is above it.
        odds = tl.exp(tl.minimum(x, 64.0, tl.PropagateNan.ALL))
        odds = tl.where((token == label) | (token >= vocabulary), 0.0, odds)
        tl.store(SUMS + column * slots + slot, tl.sum(odds, 1), slot < slots)
        ODDS.store([row * M, column * N], odds.to(ODDS.dtype))


def odds(hidden: Tensor, head: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each wrong token's odds against the label, and each slot's sum. No logit is stored."""
    (slots, width), vocabulary = hidden.shape, len(head)
    right = (hidden * head[labels]).sum(1, dtype=torch.float32)
    out = hidden.new_empty(slots, vocabulary + -vocabulary % 8)[:, :vocabulary]  # aligned rows
    sums = right.new_empty(triton.cdiv(vocabulary, COLUMNS), slots)
    tiles = [ROWS, DEPTH], [COLUMNS, DEPTH], [ROWS, COLUMNS]
    tiled = map(TensorDescriptor.from_tensor, (hidden, head, out), tiles)
    programs = torch.cuda.get_device_properties().multi_processor_count if head.is_cuda else 2
    _odds[(programs,)](
        *tiled, labels, right, sums, slots, vocabulary, width, ROWS, COLUMNS, DEPTH, BAND, **LAUNCH
    )
    return out, sums.sum(0)


@triton.jit
def _gram(
    LEFT: tl.tensor_descriptor, RIGHT: tl.tensor_descriptor, X: tl.tensor_descriptor,
    OUT: tl.tensor_descriptor, MIRROR: tl.tensor_descriptor,
    depth: tl.tensor, alpha: tl.tensor, beta: tl.tensor,
    ADD: tl.constexpr, TRANSPOSED: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    row, column, matrix = tl.program_id(0) * M, tl.program_id(1) * N, tl.program_id(2)
    if row >= column + N:  # below the diagonal
        return
    total = tl.zeros([M, N], tl.float32)
    for k in range(0, depth, K):
        if TRANSPOSED:
            left = LEFT.load([matrix, k, row]).reshape(K, M).T
            right = RIGHT.load([matrix, k, column]).reshape(K, N)
        else:
            left = LEFT.load([matrix, row, k]).reshape(M, K)
            right = RIGHT.load([matrix, column, k]).reshape(N, K).T
        total = tl.dot(left, right, total)
    total *= alpha
    if ADD:
        total += beta * X.load([matrix, row, column]).reshape(M, N).to(tl.float32)
    tile = total.to(OUT.dtype)
    OUT.store([matrix, row, column], tile.reshape(1, M, N))
    if row < column:
        MIRROR.store([matrix, column, row], tile.T.reshape(1, N, M))


def gram(x: Tensor, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    """As drafter/optimizer.py's, in half the work: one triangle is computed, and mirrored."""
    (count, size, depth), transposed = x.shape, not x.is_contiguous()
    out = x.new_empty(count, size, size)

    def tiled(tensor: Tensor, *tile: int) -> TensorDescriptor:
        return TensorDescriptor.from_tensor(tensor, [1, *tile])

    sides = (tiled(x.mT, DEPTH, n) if transposed else tiled(x, n, DEPTH) for n in (ROWS, COLUMNS))
    _gram[triton.cdiv(size, ROWS), triton.cdiv(size, COLUMNS), count](
        *sides, tiled(x if beta else out, ROWS, COLUMNS),
        tiled(out, ROWS, COLUMNS), tiled(out, COLUMNS, ROWS),
        depth, alpha, beta, bool(beta), transposed, ROWS, COLUMNS, DEPTH, **LAUNCH,
    )  # fmt: skip
    return out
