"""The symmetric matmuls of Newton-Schulz, in half the work that cuBLAS does. For bf16 on Hopper."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

ROWS, COLUMNS, DEPTH = 128, 256, 64  # of a tile
LAUNCH = {"num_warps": 8, "num_stages": 3}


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


def symmetric_gram(x: Tensor, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    """The Gram matrices of `x`, computed for one triangle and mirrored.

    The result is that of `gram` in training/optimizer.py.
    """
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
