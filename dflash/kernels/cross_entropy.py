"""The LM head and its cross-entropy, fused: drafter/loss.py's ChunkedCrossEntropy for the GPU.

There are two matmuls, hidden states to logits and probabilities back to a gradient. Between them a
kernel turns a slot's logits into the odds, exp(logit - base), of every wrong token. The label's own
term is added afterwards. In bf16 the base is the label's logit, which takes one pass, or on Hopper
none: the first matmul gives the odds. FP8 has too little range for that, so its base is the
likeliest wrong token's logit, which a pass before finds.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from dflash.kernels import fp8
from dflash.kernels.gram import COLUMNS, DEPTH, LAUNCH, ROWS

OnLogits = Callable[[Tensor], None] | None

BAND = 16  # tiles of rows that pass over the head together, and share it in the cache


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
    MIXED: tl.tensor, HEAD: tl.tensor, CENTRE: tl.tensor, LABELS: tl.tensor,
    WRONG: tl.tensor, RIGHT: tl.tensor, OUT: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    slot, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    wrong = tl.load(MIXED + slot * WIDTH + column, column < WIDTH) * tl.load(WRONG + slot)
    right = tl.load(HEAD + tl.load(LABELS + slot) * WIDTH + column, column < WIDTH)
    right -= tl.load(CENTRE + column, column < WIDTH)
    tl.store(OUT + slot * WIDTH + column, wrong + right * tl.load(RIGHT + slot), column < WIDTH)


@triton.jit
def _matmul_odds(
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


def matmul_odds(hidden: Tensor, head: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each wrong token's odds against the label, and each slot's sum. No logit is stored."""
    (slots, width), vocabulary = hidden.shape, len(head)
    right = (hidden * head[labels]).sum(1, dtype=torch.float32)
    out = hidden.new_empty(slots, vocabulary + -vocabulary % 8)[:, :vocabulary]  # aligned rows
    sums = right.new_empty(triton.cdiv(vocabulary, COLUMNS), slots)
    tiles = [ROWS, DEPTH], [COLUMNS, DEPTH], [ROWS, COLUMNS]
    tiled = map(TensorDescriptor.from_tensor, (hidden, head, out), tiles)
    programs = torch.cuda.get_device_properties().multi_processor_count if head.is_cuda else 2
    _matmul_odds[(programs,)](
        *tiled, labels, right, sums, slots, vocabulary, width, ROWS, COLUMNS, DEPTH, BAND, **LAUNCH
    )
    return out, sums.sum(0)


class Head:
    """The frozen output head, as the loss uses it."""

    top, warps = 1.0, 8

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self.centre = weight.new_zeros(weight.shape[1])  # what `mix` takes off every row

    def odds(self, hidden: Tensor, labels: Tensor, on_logits: OnLogits) -> tuple[Tensor, Tensor]:
        """The wrong tokens' odds, and the loss and the probability at odds of 1, as [2, slots]."""
        logits, odds = self.logits_and_odds(hidden)
        if on_logits:
            on_logits(logits)
        figures = hidden.new_empty(2, len(hidden), dtype=torch.float32)
        constants = len(self.weight), self.top, 512 * self.warps
        _odds[(len(hidden),)](logits, odds, labels, *figures, *constants, num_warps=self.warps)
        return odds, figures

    def logits_and_odds(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and a buffer for their odds."""
        logits = hidden @ self.weight.T
        return logits, logits

    def mix(self, odds: Tensor, out: Tensor) -> None:
        torch.mm(odds, self.weight, out=out)


class HopperHead(Head):
    """An LM head for Hopper GPUs, whose matmul gives the odds directly.

    That spares a pass over the logits, which counts for a narrow drafter with a large vocabulary.
    """

    def odds(self, hidden: Tensor, labels: Tensor, on_logits: OnLogits) -> tuple[Tensor, Tensor]:
        if on_logits:
            return super().odds(hidden, labels, on_logits)
        odds, sums = matmul_odds(hidden, self.weight, labels)
        return odds, torch.stack([sums.log1p(), 1 / (1 + sums)])


class Fp8Head(Head):
    top = 448.0  # the largest FP8 number, so that the long tail of small odds is not lost
    warps = 32  # few rows at a time, so that the second pass finds part of each in the cache

    def __init__(self, weight: Tensor) -> None:
        super().__init__(weight)
        # The softmax ignores what all rows share, so FP8's few digits are not spent on that.
        self.centre = weight.mean(0)
        centred = weight - self.centre
        self.scale = centred.norm(torch.inf).float() / self.top
        self.rows = centred.div_(self.scale).clamp_(-self.top, self.top).to(fp8.VALUES)
        self.columns = self.rows.T.contiguous()
        self.odds_scale = torch.full_like(self.scale, 1 / self.top)

    def logits_and_odds(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        scale = hidden.norm(torch.inf).float().clamp(min=1e-20) / (self.top / 2)
        logits = fp8.scaled_matmul((hidden / scale).to(fp8.VALUES), scale, self.rows, self.scale)
        return logits, torch.empty_like(logits, dtype=fp8.VALUES)

    def mix(self, odds: Tensor, out: Tensor) -> None:
        out.copy_(fp8.scaled_matmul(odds, self.odds_scale, self.columns, self.scale, long_sum=True))


class FusedCrossEntropy(torch.autograd.Function):
    """Each slot's cross-entropy through the LM head, without ever holding all logits.

    `table`, if given, is the head's last columns, which are trained.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Head,
        labels: Tensor,
        chunk: int,
        on_logits: OnLogits = None,
        table: Tensor | None = None,
    ) -> Tensor:
        mixed, found = torch.empty_like(hidden), []
        parts = (tensor.split(chunk) for tensor in (hidden.detach(), labels, mixed))
        for rows, wanted, out in zip(*parts, strict=True):
            odds = None  # before the next are made
            odds, figures = head.odds(rows, wanted, on_logits)
            head.mix(odds, out)
            found.append(figures)
        losses, shares = (torch.cat(column) for column in zip(*found, strict=True))
        for_table = () if table is None else (table, hidden, odds)
        ctx.save_for_backward(mixed, labels, losses, shares, *for_table)
        ctx.head, ctx.chunk = head, chunk
        return losses

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        mixed, labels, losses, shares, *for_table = ctx.saved_tensors
        out, width = torch.empty_like(mixed), mixed.shape[1]
        wrong, right = weights * shares, torch.expm1(-losses)
        block = triton.next_power_of_2(width)
        _gradient[(len(out),)](
            mixed,
            ctx.head.weight,
            ctx.head.centre,
            labels,
            wrong,
            weights * right,
            out,
            width,
            block,
        )
        if not for_table:
            return out, *[None] * 5
        # This needs the slots' weights, so all odds but the last chunk's are made again.
        table, hidden, last_odds = for_table
        gradient, vectors = torch.zeros_like(table), hidden[:, -table.shape[1] :] * wrong[:, None]
        per_slot = hidden, labels, (right / shares).to(out.dtype), vectors.to(out.dtype)
        parts = list(zip(*(tensor.split(ctx.chunk) for tensor in per_slot), strict=True))
        for count, (rows, wanted, own_term, vector) in enumerate(parts, 1):
            odds = last_odds if count == len(parts) else ctx.head.odds(rows, wanted, None)[0]
            gradient += odds.scatter_(1, wanted[:, None], own_term[:, None]).T @ vector
            del odds
        return out, *[None] * 4, gradient


def fused_biased_cross_entropy(
    hidden: Tensor,
    lm_head: Tensor,
    bias: tuple[Tensor, Tensor],
    labels: Tensor,
    chunk: int,
    kind: type[Head],
) -> Tensor:
    """The fused cross-entropy with DSpark's low-rank `bias` added to the logits.

    The bias's vectors widen the hidden states, and its table the head.
    """
    vectors, table = bias
    wide = torch.cat([hidden, vectors.to(hidden.dtype)], 1)
    head = kind(torch.cat([lm_head, table.detach().to(lm_head.dtype)], 1))
    return FusedCrossEntropy.apply(wide, head, labels, chunk, None, table)
