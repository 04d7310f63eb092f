"""A linear layer whose three matmuls run in FP8. Meant to be compiled.

Each tensor has one scale, taken from a sample of its rows, with headroom for the others. So no pass
over the whole tensor is needed to find it, and unlike delayed scaling it keeps no state, which
would make the loss depend on the ranks and on resumes. What is still too large saturates.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
HEADROOM = {VALUES: 8.0, GRADIENTS: 256.0}
STRIDE = 61  # a prime, so that the sample meets every slot of a block

Scaled = tuple[Tensor, Tensor]  # in FP8, and the scale that restores it


def quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """`x` in FP8, its transpose, and the scale that restores them."""
    top = torch.finfo(dtype).max
    # The first rows too: in a row that is mostly padding, only they have gradients.
    largest = torch.maximum(x[::STRIDE].abs().amax(), x[:STRIDE].abs().amax()).float()
    scale = largest.clamp(min=1e-20) * (HEADROOM[dtype] / top)
    return *cast(x, scale, dtype), scale


def cast(x: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    top = torch.finfo(dtype).max
    small = (x.float() * scale.reciprocal()).clamp(-top, top).to(dtype)
    return small, small.T.contiguous()


def scaled_matmul(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    long_sum: bool = False,
) -> Tensor:
    """a @ b.T. Fast accumulation keeps too few digits for a `long_sum`."""
    return torch._scaled_mm(a, b.T, a_scale, b_scale, out_dtype=dtype, use_fast_accum=not long_sum)


def _forward(x: Tensor, weight: Tensor) -> tuple[Tensor, Scaled, Scaled]:
    """Also gives both transposes, for the backward pass."""
    x_rows, x_columns, x_scale = quantize(x, VALUES)
    w_rows, w_columns, w_scale = quantize(weight, VALUES)
    y = scaled_matmul(x_rows, x_scale, w_rows, w_scale)
    return y, (x_columns, x_scale), (w_columns, w_scale)


def _backward(gradient: Tensor, x_columns: Scaled, w_columns: Scaled) -> tuple[Tensor, Tensor]:
    rows, columns, scale = quantize(gradient, GRADIENTS)
    return (
        scaled_matmul(rows, scale, *w_columns),
        scaled_matmul(columns, scale, *x_columns, torch.float32, long_sum=True),
    )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        y, x_columns, w_columns = _forward(x, weight)
        ctx.save_for_backward(*x_columns, *w_columns)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return _backward(gradient, ctx.saved_tensors[:2], ctx.saved_tensors[2:])


class _GatedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        y, _, w_columns = _forward(F.silu(gate) * up, weight)
        ctx.save_for_backward(*quantize(gate, VALUES)[::2], *quantize(up, VALUES)[::2], *w_columns)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        gate, gate_scale, up, up_scale, w_columns, w_scale = ctx.saved_tensors
        gate, up = gate.float() * gate_scale, up.float() * up_scale
        x_columns = quantize(F.silu(gate) * up, VALUES)[1:]
        of_x, of_weight = _backward(gradient, x_columns, (w_columns, w_scale))
        of_gate = torch.ops.aten.silu_backward(of_x * up, gate)
        return of_gate.to(of_x.dtype), (of_x * F.silu(gate)).to(of_x.dtype), of_weight


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """For bf16 `x` and an fp32 weight."""
    return _Linear.apply(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])


def gated_linear(gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
    """linear(silu(gate) * up, weight). In bf16 those two would be half of all that a layer keeps
    for the backward pass, so it keeps them in FP8."""
    y = _GatedLinear.apply(gate.flatten(0, -2), up.flatten(0, -2), weight)
    return y.unflatten(0, gate.shape[:-1])
