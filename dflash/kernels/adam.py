"""Adam in one pass that also scales the gradient. torch's fused one writes the gradient back."""

from collections.abc import Iterable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BETAS, EPSILON = (0.9, 0.999), 1e-8  # torch's
BLOCK = 2048


@triton.jit
def _update(
    WEIGHT: tl.tensor, GRADIENT: tl.tensor, MEAN: tl.tensor, SQUARE: tl.tensor,
    size: tl.tensor, scale: tl.tensor, rate: tl.tensor, correction: tl.tensor,
    FRESH1: tl.constexpr, FRESH2: tl.constexpr, EPSILON: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    gradient, weight = tl.load(GRADIENT + at, inside) * scale, tl.load(WEIGHT + at, inside)
    mean, square = tl.load(MEAN + at, inside), tl.load(SQUARE + at, inside)
    mean += FRESH1 * (gradient - mean)
    square += FRESH2 * (gradient * gradient - square)
    tl.store(MEAN + at, mean, inside)
    tl.store(SQUARE + at, square, inside)
    tl.store(WEIGHT + at, weight - rate * mean / (tl.sqrt(square) / correction + EPSILON), inside)


class Adam(torch.optim.Optimizer):
    """Its state is that of torch.optim.AdamW, so a run can move between devices."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__(weights, {"lr": 0.0, "scale": 1.0})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for weight in group["params"]:
            state = self.state[weight]
            if not state:
                state.update(exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
            step = float(state.get("step", 0)) + 1
            state["step"] = torch.tensor(step)
            _update[(triton.cdiv(weight.numel(), BLOCK),)](
                weight, weight.grad, state["exp_avg"], state["exp_avg_sq"], weight.numel(),
                group["scale"], group["lr"] / (1 - BETAS[0] ** step), (1 - BETAS[1] ** step) ** 0.5,
                1 - BETAS[0], 1 - BETAS[1], EPSILON, BLOCK, num_warps=8,
            )  # fmt: skip
