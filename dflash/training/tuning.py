"""What the trainer runs on each kind of device. All choices compute the same, within rounding."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dflash.drafter.attention import DenseAttention, SparseAttention
from dflash.drafter.loss import CrossEntropy, chunk_size
from dflash.drafter.model import Attend, Drafter, Linear
from dflash.runtime.device import is_hopper


def choose_kernels(
    drafter: Drafter, head: Tensor, fp8: bool
) -> tuple[Callable[[Tensor, int], Attend], Callable[[Tensor, Tensor], Tensor]]:
    """The attention for a row's `sight` and keys, and the losses for hidden states and labels."""
    chunk = chunk_size(head)
    if not head.is_cuda:
        return DenseAttention, lambda hidden, labels: CrossEntropy.apply(
            hidden, head, labels, chunk
        )
    from dflash.kernels.cross_entropy import Fp8Head, FusedCrossEntropy, Head
    from dflash.kernels.spans import RangeAttention

    for layer in drafter.layers:  # fc stays in bf16: its input has the target's outliers
        for module in layer.modules():
            if isinstance(module, Linear):
                module.fp8 = fp8
    fused = Fp8Head(head) if fp8 else Head(head)
    # Our kernel's tiles are chosen for this one shape, on Hopper. Flex attention takes any.
    tuned = drafter.spec.head_dim == 128 and head.dtype == torch.bfloat16 and is_hopper()
    attention: Any = RangeAttention if tuned else SparseAttention
    return attention, lambda hidden, labels: FusedCrossEntropy.apply(hidden, fused, labels, chunk)


def compile_drafter(drafter: Drafter) -> None:
    """Whole graphs of fixed shapes: whatever cannot be compiled is an error."""
    options: dict[str, Any] = {"fullgraph": True, "dynamic": False}
    for module in (*drafter.layers, drafter.norm):
        module.compile(**options)
    drafter.context = torch.compile(drafter.context, **options)  # type: ignore[method-assign]
