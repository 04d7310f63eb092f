"""Frozen weights in oneDNN's own layout, for the CPU.

Otherwise every product rearranges its weight first, which in bf16 is half the time of a step.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LEAST_FP32 = 2**18  # elements; with a smaller weight, calling oneDNN costs more than it saves


def can_repack(weight: Tensor) -> bool:
    if not (weight.is_cpu and torch.backends.mkldnn.is_available()):
        return False
    if weight.dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return weight.dtype == torch.float32 and weight.numel() >= LEAST_FP32


def frozen_linear(weight: Tensor, bias: Tensor | None = None) -> Callable[[Tensor], Tensor]:
    if not can_repack(weight):
        return lambda x: F.linear(x, weight, bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 256)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")


def repack(model: nn.Module) -> None:
    """Do so for all of a model's linear layers, and free their plain weights."""
    for layer in model.modules():
        if type(layer) is nn.Linear and can_repack(layer.weight):
            layer.forward = frozen_linear(layer.weight, layer.bias)  # type: ignore[method-assign, assignment]
            layer.weight = nn.Parameter(layer.weight.new_empty(0), requires_grad=False)
