"""The kernels that training runs on each kind of device. All compute the same, within rounding."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dflash.drafter.layer import Attend, Attention, Linear
from dflash.drafter.loss import (
    Bias,
    ChunkedCrossEntropy,
    CrossEntropy,
    OnLogits,
    biased_cross_entropy,
    chunk_size,
)
from dflash.drafter.mask import DenseAttention, SparseAttention
from dflash.drafter.model import Drafter
from dflash.drafter.spec import DrafterSpec
from dflash.system.device import is_hopper
from dflash.training.optimizer import Gram, gram

LARGE_MATRIX = 2048  # rows and columns, from which our kernel for `gram` is the faster
WIDE = 4096  # from this hidden size on, `save_memory` adds under 1% to a step


@dataclass(frozen=True)
class Backends:
    attention: Callable[[Tensor, int], Attend]  # for a row's `kv_ranges`, and its number of keys
    cross_entropy: CrossEntropy
    gram: Gram = gram


def choose_backends(spec: DrafterSpec, lm_head: Tensor, fp8_head: bool) -> Backends:
    cap = spec.final_logit_softcapping

    def chunked(
        x: Tensor, y: Tensor, shortlist: Tensor | None, on_logits: OnLogits, bias: Bias | None
    ) -> Tensor:
        head = lm_head if shortlist is None else lm_head[shortlist]
        if bias:
            return biased_cross_entropy(x, head, bias, y, cap)
        return ChunkedCrossEntropy.apply(x, head, y, chunk_size(head), on_logits, cap)

    if not lm_head.is_cuda:
        return Backends(DenseAttention, chunked)

    from dflash.kernels.attention import RangeAttention
    from dflash.kernels.cross_entropy import (
        Fp8Head,
        FusedCrossEntropy,
        Head,
        HopperHead,
        fused_biased_cross_entropy,
    )
    from dflash.kernels.gram import symmetric_gram

    hopper = is_hopper() and lm_head.dtype == torch.bfloat16  # what our tiles are chosen for
    bf16_head = HopperHead if hopper and spec.hidden_size % 8 == 0 else Head
    whole_head = Fp8Head(lm_head) if fp8_head else bf16_head(lm_head)

    def fused(
        x: Tensor, y: Tensor, shortlist: Tensor | None, on_logits: OnLogits, bias: Bias | None
    ) -> Tensor:
        weight = lm_head if shortlist is None else lm_head[shortlist]
        if bias:
            return fused_biased_cross_entropy(x, weight, bias, y, chunk_size(weight), bf16_head)
        head = whole_head if shortlist is None else bf16_head(weight)  # too small to gain by FP8
        return FusedCrossEntropy.apply(x, head, y, chunk_size(weight), on_logits)

    def fastest_gram(x: Tensor, **factors: float) -> Tensor:
        large = all(size >= LARGE_MATRIX and size % 8 == 0 for size in x.shape[1:])
        return (symmetric_gram if hopper and large else gram)(x, **factors)

    attention = RangeAttention if hopper and spec.head_dim in (64, 128) else SparseAttention
    return Backends(attention, chunked if cap else fused, fastest_gram)


def use_fp8(drafter: Drafter) -> None:
    """Run the layers' matmuls in FP8. fc stays in bf16: its input has the target's outliers."""
    from dflash.kernels.mlp import mlp

    for layer in drafter.layers:
        layer.mlp.in_fp8 = mlp
        for module in layer.modules():
            if isinstance(module, Linear):
                module.fp8 = True


def save_memory(drafter: Drafter) -> None:
    """Have the backward pass cast the weights again, and norm and rotate q and k again."""
    for module in drafter.modules():
        if isinstance(module, Attention | Linear):
            module.save_memory = True


def compile_drafter(drafter: Drafter) -> None:
    """Compile the drafter as whole graphs of fixed shapes. What cannot be compiled is an error."""
    options: dict[str, Any] = {"fullgraph": True, "dynamic": False}
    for layer in drafter.layers:
        layer.compile(**options)
    for name in ("context", "draft_states"):
        setattr(drafter, name, torch.compile(getattr(drafter, name), **options))
