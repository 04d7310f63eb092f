"""A linear layer whose three matmuls run in FP8. Meant to be compiled.

Each tensor has one scale, taken from a sample of its rows, with headroom for the others. So no pass
over the whole tensor is needed to find it, and unlike delayed scaling it keeps no state, which
would make the loss depend on the ranks and on resumes. What is still too large saturates.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
HEADROOM = {VALUES: 8.0, GRADIENTS: 256.0}
STRIDE = 61  # a prime, so that the sample meets every slot of a block


def scale_of(dtype: torch.dtype, rows: Callable[[slice], Tensor]) -> Tensor:
    """The FP8 scale of a tensor, estimated from a sample of its rows, which `rows` gives."""
    # The first too: in a row that is mostly padding, only they have gradients.
    spread, first = rows(slice(None, None, STRIDE)), rows(slice(STRIDE))
    largest = torch.maximum(spread.abs().amax(), first.abs().amax()).float()
    return largest.clamp(min=1e-20) * (HEADROOM[dtype] / torch.finfo(dtype).max)


def quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """`x` in FP8, its transpose, and the scale that restores them."""
    top, scale = torch.finfo(dtype).max, scale_of(dtype, lambda some: x[some])
    small = (x.float() * scale.reciprocal()).clamp(-top, top).to(dtype)
    return small, small.T.contiguous(), scale


def scaled_matmul(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    long_sum: bool = False,
) -> Tensor:
    """Compute a @ b.T of scaled FP8 tensors. Fast accumulation is too coarse for a `long_sum`."""
    return torch._scaled_mm(a, b.T, a_scale, b_scale, out_dtype=dtype, use_fast_accum=not long_sum)


def gradients(
    rows: Tensor, columns: Tensor, scale: Tensor,
    x_columns: Tensor, x_scale: Tensor, w_columns: Tensor, w_scale: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The gradients of a linear layer's input and weight, from its output's, after `quantize`."""
    return (
        scaled_matmul(rows, scale, w_columns, w_scale),
        scaled_matmul(columns, scale, x_columns, x_scale, torch.float32, long_sum=True),
    )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        x_rows, x_columns, x_scale = quantize(x, VALUES)
        w_rows, w_columns, w_scale = quantize(weight, VALUES)
        ctx.save_for_backward(x_columns, x_scale, w_columns, w_scale)
        return scaled_matmul(x_rows, x_scale, w_rows, w_scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradients(*quantize(gradient, GRADIENTS), *ctx.saved_tensors)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """Apply a linear layer in FP8, to bf16 `x` with an fp32 weight."""
    return _Linear.apply(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])
