"""Cross-entropy over a head's tokens, without ever holding all logits, and the slots' weights.

The head is frozen, so a slot's gradient is known as soon as its logits are: the head's rows
averaged under the softmax, less the label's row. It is kept in place of the logits, and scaled by
the slot's weight in the backward pass. Nothing is computed twice.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dflash.target.head import soft_cap

DPACE_ALPHA = 0.5

Observer = Callable[[Tensor], None] | None  # shown each chunk's logits, before they are gone


class CrossEntropy(torch.autograd.Function):
    """From hidden [slots, width] to each slot's loss, `chunk` slots at a time."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        labels: Tensor,
        chunk: int,
        observe: Observer = None,
        cap: float | None = None,
    ) -> Tensor:
        gradient, right = head[labels], []
        parts = (tensor.split(chunk) for tensor in (hidden.detach(), labels[:, None], gradient))
        for rows, wanted, part in zip(*parts, strict=True):
            logits = soft_cap(rows @ head.T, cap)
            if observe:
                observe(logits)
            probabilities = logits.softmax(-1)
            right.append(probabilities.gather(1, wanted)[:, 0])
            if cap:
                slope = 1 - (logits / cap).square()
                probabilities *= slope
                part *= slope.gather(1, wanted)
            part.addmm_(probabilities, head, beta=-1)
        ctx.save_for_backward(gradient)
        return -torch.cat(right).float().clamp(min=1e-37).log()

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = ctx.saved_tensors
        return gradient * weights[:, None].to(gradient.dtype), *[None] * 5


def chunk_size(head: Tensor) -> int:
    """Slots whose logits are held at once: a GiB or two on a GPU, and far less on a CPU."""
    return max(2, 2**30 // (head.itemsize * len(head)) // 2048) * 2048 if head.is_cuda else 512


def decaying_weights(losses: Tensor, valid: Tensor) -> Tensor:
    """The paper's exp(-(k - 1) / gamma) for slot k. Both inputs are [blocks, block size - 1]."""
    gamma = float(np.interp(valid.shape[1] + 1, [8, 10, 16], [4, 5, 7]))
    return valid * torch.exp(-torch.arange(valid.shape[1], device=valid.device) / gamma)


def dpace_weights(losses: Tensor, valid: Tensor) -> Tensor:
    """D-PACE (arXiv 2605.18810): a slot weighs as much as the accepted length that rests on it."""
    smoothed = (1 - DPACE_ALPHA) * torch.exp(-losses.detach()) + DPACE_ALPHA
    reached = smoothed.cumprod(1) * valid
    return reached.flip(1).cumsum(1).flip(1)
