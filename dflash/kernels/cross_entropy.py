"""drafter/loss.py's cross-entropy for the GPU: one kernel between the head's two products.

The kernel turns a slot's logits into the odds of every wrong token against one token. The label's
own term is added afterwards, as one row of the head. In bf16 the odds are against the label, which
takes one pass, or on Hopper none: the first product gives them. FP8 has too little range for that,
so a pass before finds the likeliest wrong token.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash.drafter.loss import Observer
from dflash.kernels import fp8, products


@triton.jit
def _odds(
    LOGITS: tl.tensor, ODDS: tl.tensor, LABELS: tl.tensor, LOSS: tl.tensor, SHARE: tl.tensor,
    VOCABULARY: tl.constexpr, TOP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    slot = tl.program_id(0)
    row, label = slot.to(tl.int64) * VOCABULARY, tl.load(LABELS + slot).to(tl.int32)
    right = tl.load(LOGITS + row + label).to(tl.float32)
    base = right
    if ODDS.dtype.element_ty.is_fp8():
        peaks = tl.full([BLOCK], -1e30, tl.float32)
        for start in range(0, VOCABULARY, BLOCK):
            token = start + tl.arange(0, BLOCK)
            x = tl.load(LOGITS + row + token, token < VOCABULARY, -1e30).to(tl.float32)
            peaks = tl.maximum(peaks, tl.where(token == label, -1e30, x))
        base = tl.max(peaks)
    totals = tl.zeros([BLOCK], tl.float32)
    for back in range(tl.cdiv(VOCABULARY, BLOCK)):  # from the end, which may still be in the cache
        token = ((VOCABULARY - 1) // BLOCK - back) * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(LOGITS + row + token, token < VOCABULARY, -1e30).to(tl.float32) - base
        # The cap keeps sums finite. It bites only where a slot's loss is above it.
        odds = tl.where(token == label, 0.0, tl.exp(tl.where(x > 64.0, 64.0, x)))
        totals += odds
        odds = (odds * TOP).to(ODDS.dtype.element_ty)
        tl.store(ODDS + row + token, odds, token < VOCABULARY)
    top = tl.maximum(base, right)
    whole = tl.exp(right - top) + tl.sum(totals) * tl.exp(base - top)
    tl.store(LOSS + slot, top + tl.log(whole) - right)
    tl.store(SHARE + slot, tl.exp(base - top) / whole)  # the probability at odds of 1


@triton.jit
def _gradient(
    MIXED: tl.tensor, HEAD: tl.tensor, LABELS: tl.tensor, WRONG: tl.tensor, RIGHT: tl.tensor,
    OUT: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    slot, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    wrong = tl.load(MIXED + slot * WIDTH + column, column < WIDTH) * tl.load(WRONG + slot)
    right = tl.load(HEAD + tl.load(LABELS + slot) * WIDTH + column, column < WIDTH)
    tl.store(OUT + slot * WIDTH + column, wrong + right * tl.load(RIGHT + slot), column < WIDTH)


class Head:
    """The frozen output head, as the loss uses it."""

    top, warps = 1.0, 8

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    def odds(self, hidden: Tensor, labels: Tensor, observe: Observer) -> tuple[Tensor, Tensor]:
        """The wrong tokens' odds; and [2, slots], the loss and the probability at odds of 1."""
        logits, odds = self.logits_and_odds(hidden)
        if observe:
            observe(logits)
        figures = hidden.new_empty(2, len(hidden), dtype=torch.float32)
        constants = len(self.weight), self.top, 512 * self.warps
        _odds[(len(hidden),)](logits, odds, labels, *figures, *constants, num_warps=self.warps)
        return odds, figures

    def logits_and_odds(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and a place for their odds."""
        logits = hidden @ self.weight.T
        return logits, logits

    def mix(self, odds: Tensor, out: Tensor) -> None:
        torch.mm(odds, self.weight, out=out)


class HopperHead(Head):
    def odds(self, hidden: Tensor, labels: Tensor, observe: Observer) -> tuple[Tensor, Tensor]:
        if observe:
            return super().odds(hidden, labels, observe)
        odds, sums = products.odds(hidden, self.weight, labels)
        return odds, torch.stack([sums.log1p(), 1 / (1 + sums)])


class Fp8Head(Head):
    top = 448.0  # the largest FP8 number, so that the long tail of small odds is not lost
    warps = 32  # few rows at a time, so that the second pass finds part of each in the cache

    def __init__(self, weight: Tensor) -> None:
        # The softmax ignores what all rows share, so FP8's few digits are not spent on that.
        super().__init__(weight - weight.mean(0))
        self.unit = self.weight.abs().amax().float() / self.top
        self.rows = (self.weight / self.unit).clamp_(-self.top, self.top).to(fp8.VALUES)
        self.columns = self.rows.T.contiguous()
        self.odds_unit = torch.full_like(self.unit, 1 / self.top)

    def logits_and_odds(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        unit = hidden.norm(torch.inf).float().clamp(min=1e-20) / (self.top / 2)
        logits = fp8.product((hidden / unit).to(fp8.VALUES), unit, self.rows, self.unit)
        return logits, torch.empty_like(logits, dtype=fp8.VALUES)

    def mix(self, odds: Tensor, out: Tensor) -> None:
        out.copy_(fp8.product(odds, self.odds_unit, self.columns, self.unit, long_sum=True))


class FusedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Head, labels: Tensor, chunk: int, observe: Observer = None
    ) -> Tensor:
        mixed, found = torch.empty_like(hidden), []
        parts = (tensor.split(chunk) for tensor in (hidden.detach(), labels, mixed))
        for rows, wanted, out in zip(*parts, strict=True):
            odds, figures = head.odds(rows, wanted, observe)
            head.mix(odds, out)
            found.append(figures)
            del odds  # before the next are made
        losses, shares = (torch.cat(column) for column in zip(*found, strict=True))
        ctx.save_for_backward(mixed, head.weight, labels, losses, shares)
        return losses

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        mixed, head, labels, losses, shares = ctx.saved_tensors
        out, width = torch.empty_like(mixed), mixed.shape[1]
        factors = weights * shares, weights * torch.expm1(-losses)
        block = triton.next_power_of_2(width)
        _gradient[(len(out),)](mixed, head, labels, *factors, out, width, block)
        return out, *[None] * 4
