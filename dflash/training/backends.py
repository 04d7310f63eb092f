"""What the trainer runs on each kind of device. All choices compute the same, within rounding."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dflash.drafter.loss import CrossEntropy, Observer, chunk_size
from dflash.drafter.mask import DenseAttention, SparseAttention
from dflash.drafter.model import Attend, Drafter, Linear
from dflash.system.device import is_hopper
from dflash.training.optimizer import Adam, Gram, gram

LARGE_MATRIX = 2048  # rows and columns, from which our kernel for `gram` is the faster


@dataclass(frozen=True)
class Kernels:
    attention: Callable[[Tensor, int], Attend]  # for a row's `sight`, and its number of keys
    # Of hidden states and labels. With a shortlist, the labels are places in it.
    cross_entropy: Callable[[Tensor, Tensor, Tensor | None, Observer], Tensor]
    adam: Callable[[list[Tensor]], torch.optim.Optimizer]
    gram: Gram = gram


def choose_kernels(drafter: Drafter, head: Tensor, fp8: bool) -> Kernels:
    cap = drafter.spec.final_logit_softcapping

    def plain(x: Tensor, y: Tensor, listed: Tensor | None, observe: Observer) -> Tensor:
        rows = head if listed is None else head[listed]
        return CrossEntropy.apply(x, rows, y, chunk_size(rows), observe, cap)

    def fused(x: Tensor, y: Tensor, listed: Tensor | None, observe: Observer) -> Tensor:
        rows = whole_head if listed is None else bf16_head(head[listed])  # too small to gain by FP8
        return FusedCrossEntropy.apply(x, rows, y, chunk_size(rows.weight), observe)

    def halved_gram(x: Tensor, **factors: float) -> Tensor:
        fits = all(size >= LARGE_MATRIX and size % 8 == 0 for size in x.shape[1:])
        return (products.gram if hopper and fits else gram)(x, **factors)

    if not head.is_cuda:
        return Kernels(DenseAttention, plain, Adam)
    from dflash.kernels import adam, products
    from dflash.kernels.attention import RangeAttention
    from dflash.kernels.cross_entropy import Fp8Head, FusedCrossEntropy, Head, HopperHead

    for layer in drafter.layers:  # fc stays in bf16: its input has the target's outliers
        for module in layer.modules():
            if isinstance(module, Linear):
                module.fp8 = fp8
    hopper = is_hopper() and head.dtype == torch.bfloat16  # what our kernels' tiles are chosen for
    bf16_head = HopperHead if hopper and drafter.spec.hidden_size % 8 == 0 else Head
    whole_head = Fp8Head(head) if fp8 else bf16_head(head)
    attention = RangeAttention if hopper and drafter.spec.head_dim in (64, 128) else SparseAttention
    return Kernels(attention, plain if cap else fused, adam.Adam, halved_gram)


def compile_drafter(drafter: Drafter) -> None:
    """Whole graphs of fixed shapes: whatever cannot be compiled is an error."""
    options: dict[str, Any] = {"fullgraph": True, "dynamic": False}
    for layer in drafter.layers:
        layer.compile(**options)
    for name in ("context", "finish"):
        setattr(drafter, name, torch.compile(getattr(drafter, name), **options))
