"""Adam in one pass that also scales the gradient. torch's fused one writes the gradient back."""

import math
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
    LR: tl.tensor, SCALE: tl.tensor, STEP: tl.tensor, size: tl.tensor,
    FRESH1: tl.constexpr, FRESH2: tl.constexpr, LOG1: tl.constexpr, LOG2: tl.constexpr,
    EPSILON: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, step = at < size, tl.load(STEP)
    gradient, weight = tl.load(GRADIENT + at, inside) * tl.load(SCALE), tl.load(WEIGHT + at, inside)
    mean, square = tl.load(MEAN + at, inside), tl.load(SQUARE + at, inside)
    mean += FRESH1 * (gradient - mean)
    square += FRESH2 * (gradient * gradient - square)
    tl.store(MEAN + at, mean, inside)
    tl.store(SQUARE + at, square, inside)
    rate, correction = tl.load(LR) / (1 - tl.exp(LOG1 * step)), tl.sqrt(1 - tl.exp(LOG2 * step))
    tl.store(WEIGHT + at, weight - rate * mean / (tl.sqrt(square) / correction + EPSILON), inside)


class Adam(torch.optim.Optimizer):
    """Its state is that of torch.optim.AdamW, so a run can move between devices."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__(weights, {})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        states = [self.state[weight] for weight in group["params"]]
        for weight, state in zip(group["params"], states, strict=True):
            if not state:
                state.update(exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
                state["step"] = weight.new_zeros(())
        torch._foreach_add_([state["step"] for state in states], 1)
        for weight, state in zip(group["params"], states, strict=True):
            _update[(triton.cdiv(weight.numel(), BLOCK),)](
                weight, weight.grad, state["exp_avg"], state["exp_avg_sq"],
                group["lr"], group["scale"], state["step"], weight.numel(),
                *(1 - beta for beta in BETAS), *map(math.log, BETAS), EPSILON, BLOCK, num_warps=8,
            )  # fmt: skip
