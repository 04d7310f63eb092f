"""The drafter's MLP in FP8, with the casts of its wide tensors fused into the activation.

In bf16 its gate and up would be half of all that a layer keeps for the backward pass. Here they are
kept in FP8, side by side as `wide` [slots, 2 * width], under one scale.

Transposes are left to torch. On an H100 under Triton 3.6, a kernel that also stored the gradient
transposed got a quarter of its FP8 bytes wrong.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from dflash.kernels.fp8 import GRADIENTS, VALUES, gradients, quantize, scale_of, scaled_matmul

ROWS, COLUMNS, WARPS = 8, 512, 4


@triton.jit
def _tile(slots: tl.tensor, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr) -> tl.tuple:
    slot = (tl.program_id(1) * M + tl.arange(0, M)).to(tl.int64)[:, None]
    column = (tl.program_id(0) * N + tl.arange(0, N)).to(tl.int64)[None, :]
    return slot, column, (slot < slots) & (column < WIDTH)


@triton.jit
def _store(at: tl.tensor, x: tl.tensor, scale: tl.tensor, inside: tl.tensor) -> None:
    tl.store(at, (x * (1 / scale)).to(at.dtype.element_ty), inside)  # this cast saturates


@triton.jit
def _forward(
    WIDE: tl.tensor, SCALES: tl.tensor, KEPT: tl.tensor, ACTIVE: tl.tensor, slots: tl.tensor,
    WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    slot, column, inside = _tile(slots, WIDTH, M, N)
    at, scale = slot * 2 * WIDTH + column, tl.load(SCALES)
    gate = tl.load(WIDE + at, inside).to(tl.float32)
    up = tl.load(WIDE + at + WIDTH, inside).to(tl.float32)
    _store(KEPT + at, gate, scale, inside)
    _store(KEPT + at + WIDTH, up, scale, inside)
    active = gate * tl.sigmoid(gate) * up
    _store(ACTIVE + slot * WIDTH + column, active, tl.load(SCALES + 1), inside)


@triton.jit
def _backward(
    KEPT: tl.tensor, OF_ACTIVE: tl.tensor, SCALES: tl.tensor,
    ACTIVE: tl.tensor, OF_WIDE: tl.tensor, slots: tl.tensor,
    WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    slot, column, inside = _tile(slots, WIDTH, M, N)
    at, narrow = slot * 2 * WIDTH + column, slot * WIDTH + column
    gate = tl.load(KEPT + at, inside).to(tl.float32) * tl.load(SCALES)
    up = tl.load(KEPT + at + WIDTH, inside).to(tl.float32) * tl.load(SCALES)
    of_active = tl.load(OF_ACTIVE + narrow, inside).to(tl.float32)
    sigmoid, scale = tl.sigmoid(gate), tl.load(SCALES + 2)
    _store(ACTIVE + narrow, gate * sigmoid * up, tl.load(SCALES + 1), inside)
    of_gate = of_active * up * sigmoid * (1 + gate * (1 - sigmoid))
    _store(OF_WIDE + at, of_gate, scale, inside)
    _store(OF_WIDE + at + WIDTH, of_active * gate * sigmoid, scale, inside)


def _launch(kernel: Any, wide: Tensor, *others: Tensor) -> None:
    slots, width = len(wide), wide.shape[1] // 2
    grid = triton.cdiv(width, COLUMNS), triton.cdiv(slots, ROWS)
    kernel[grid](wide, *others, slots, width, ROWS, COLUMNS, num_warps=WARPS)


@torch.library.custom_op("dflash::swiglu", mutates_args=())
def _swiglu(wide: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Cast `wide` and its activation, silu(gate) * up, to FP8 under the two `scales`."""
    outputs = _forward_outputs(wide)
    _launch(_forward, wide, scales, *outputs)
    return outputs


@torch.library.custom_op("dflash::swiglu_backward", mutates_args=())
def _swiglu_backward(kept: Tensor, of_active: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Recompute the SwiGLU activation, and compute `wide`'s gradient under a third scale."""
    outputs = _backward_outputs(kept)
    _launch(_backward, kept, of_active, scales, *outputs)
    return outputs


def _forward_outputs(wide: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    slots, both = wide.shape
    return wide.new_empty(slots, both, dtype=VALUES), wide.new_empty(slots, both // 2, dtype=VALUES)


def _backward_outputs(kept: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    slots, both = kept.shape
    return kept.new_empty(slots, both // 2), kept.new_empty(slots, both, dtype=GRADIENTS)


_swiglu.register_fake(_forward_outputs)
_swiglu_backward.register_fake(_backward_outputs)


class _MLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, first: Tensor, second: Tensor) -> Tensor:
        x_rows, x_columns, x_scale = quantize(x, VALUES)
        first_rows, first_columns, first_scale = quantize(first, VALUES)
        second_rows, second_columns, second_scale = quantize(second, VALUES)
        wide = scaled_matmul(x_rows, x_scale, first_rows, first_scale)
        gate, up = wide.chunk(2, 1)
        wide_scale = scale_of(VALUES, lambda some: wide[some])
        scale = scale_of(VALUES, lambda some: F.silu(gate[some]) * up[some])
        kept, active = torch.ops.dflash.swiglu(wide, torch.stack([wide_scale, scale]))
        weights = first_columns, first_scale, second_columns, second_scale
        ctx.save_for_backward(x_columns, x_scale, kept, wide_scale, scale, *weights)
        return scaled_matmul(active, scale, second_rows, second_scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x_columns, x_scale, kept, wide_scale, active_scale, *weights = ctx.saved_tensors
        rows, columns, scale = quantize(gradient, GRADIENTS)
        of_active = scaled_matmul(rows, scale, weights[2], weights[3])
        # silu's slope is at most 1.1, so the gradient is hardly larger than this product.
        pairs = kept.unflatten(1, (2, -1))
        bound = scale_of(GRADIENTS, lambda some: pairs[some].float() * of_active[some, None])
        of_wide_scale = (bound * wide_scale).clamp(min=1e-30)
        scales = torch.stack([wide_scale, active_scale, of_wide_scale])
        active, of_wide = torch.ops.dflash.swiglu_backward(kept, of_active, scales)
        small = of_wide, of_wide.T.contiguous(), of_wide_scale
        return (
            *gradients(*small, x_columns, x_scale, weights[0], weights[1]),
            scaled_matmul(columns, scale, active.T.contiguous(), active_scale, torch.float32, True),
        )


def mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """Apply a SwiGLU MLP in FP8, to bf16 `x` with fp32 weights."""
    return _MLP.apply(x.flatten(0, -2), torch.cat([gate, up]), down).unflatten(0, x.shape[:-1])
