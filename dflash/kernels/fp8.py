"""A linear map whose three matrix products run in FP8. Meant to be compiled.

Each tensor has one scale, taken from a sample of its rows, with headroom for the others. So no pass
over the whole tensor is needed to find it, and unlike delayed scaling it keeps no state, which
would make the loss depend on the ranks and on resumes. What is still too large saturates.
"""

from typing import Any

import torch
from torch import Tensor

VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
HEADROOM = {VALUES: 8.0, GRADIENTS: 256.0}
STRIDE = 61  # a prime, so that the sample meets every slot of a block


def quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """`x` in FP8, its transpose, and the value of their 1."""
    top = torch.finfo(dtype).max
    # The first rows too: in a row that is mostly padding, only they have gradients.
    largest = torch.maximum(x[::STRIDE].abs().amax(), x[:STRIDE].abs().amax()).float()
    unit = largest.clamp(min=1e-20) * (HEADROOM[dtype] / top)
    return *cast(x, unit, dtype), unit


def cast(x: Tensor, unit: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    top = torch.finfo(dtype).max
    small = (x.float() * unit.reciprocal()).clamp(-top, top).to(dtype)
    return small, small.T.contiguous()


def product(
    a: Tensor,
    a_unit: Tensor,
    b: Tensor,
    b_unit: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    long_sum: bool = False,
) -> Tensor:
    """a @ b.T. The fast way of adding up keeps too few digits for a `long_sum`."""
    return torch._scaled_mm(a, b.T, a_unit, b_unit, out_dtype=dtype, use_fast_accum=not long_sum)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        x_rows, x_columns, x_unit = quantize(x, VALUES)
        w_rows, w_columns, w_unit = quantize(weight, VALUES)
        ctx.save_for_backward(x_columns, x_unit, w_columns, w_unit)
        return product(x_rows, x_unit, w_rows, w_unit)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x_columns, x_unit, w_columns, w_unit = ctx.saved_tensors
        rows, columns, unit = quantize(gradient, GRADIENTS)
        return (
            product(rows, unit, w_columns, w_unit),
            product(columns, unit, x_columns, x_unit, torch.float32, long_sum=True),
        )


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """For bf16 `x` and an fp32 weight."""
    return _Linear.apply(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])
