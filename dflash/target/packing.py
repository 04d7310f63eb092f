"""The target over documents laid end to end, with compiled layers: no padding, and no head.

Only the number of tokens varies, so one graph with that one free size serves every layer and call.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from dflash.data.shards import Document
from dflash.drafter.attention import TILE
from dflash.drafter.blocks import Text
from dflash.system.device import is_hopper, to_device
from dflash.target.cache import Rule
from dflash.target.interface import unsupported
from dflash.target.model import Target
from dflash.target.recurrent import is_recurrent


def can_pack(target: Target) -> bool:
    """Whether our attention kernel suits the target. If not, documents are batched and padded."""
    on_gpu = target.device.type == "cuda" and target.dtype == torch.bfloat16
    return on_gpu and is_hopper() and is_plain(target) and _head_dims(target) <= {64, 128}


def is_plain(target: Target) -> bool:
    """A recurrent state would run on into the next document, the kernel has no sinks, and a router
    of experts would be compiled again and again."""
    modules = target.decoder.modules()
    return not any(is_recurrent(m) or hasattr(m, "sinks") or hasattr(m, "experts") for m in modules)


def _head_dims(target: Target) -> set[int]:
    return {buffer.shape[-1] for buffer in target.sample.tensors()}


class Packed:
    """Causal attention within each document, for each window that the target's layers have."""

    def __init__(self, positions: np.ndarray, target: Target) -> None:
        from dflash.kernels.spans import RangeAttention

        self.by_window = {}
        end = np.arange(len(positions)) + 1
        for window in {None, getattr(target.config, "sliding_window", None)}:
            start = end - np.minimum(positions + 1, window or len(positions))
            sight = to_device(
                np.stack([start, end, 0 * end, 0 * end]).astype(np.int32), target.device
            )
            attention = self.by_window[window] = RangeAttention(
                sight, len(positions), backward=False
            )
            torch._dynamo.maybe_mark_dynamic(sight, 1)
            torch._dynamo.maybe_mark_dynamic(attention.spans[0], 0)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        return self.by_window[rule.window](q, k, v, rule.scale)

    def recur(self, layer: int, module: Any, x: Tensor) -> Tensor:
        raise unsupported()  # can_pack keeps such targets away


def packed_states(target: Target, documents: Sequence[Document]) -> Tensor:
    """[tokens, taps * hidden]. Each padding token is a document of its own."""
    length = sum(len(document.tokens) for document in documents)
    text = Text.of(documents, max(2, -(-length // TILE)) * TILE)  # a size of 1 would be a new graph
    tokens, positions = (to_device(x, target.device)[None] for x in (text.tokens, text.positions))
    return target.states(tokens, positions, Packed(text.positions, target))[0, :length]


def compile_layers(target: Target) -> None:
    for layer in target.layers:
        layer.forward = _with_free_length(torch.compile(layer.forward))


def _with_free_length(forward: Callable) -> Callable:
    def call(hidden: Tensor, *arguments: Any, **options: Any) -> Any:
        for tensor in tree_leaves((hidden, arguments, options)):
            if isinstance(tensor, Tensor) and tensor.shape[:2] == hidden.shape[:2]:
                torch._dynamo.maybe_mark_dynamic(tensor, 1)
        return forward(hidden, *arguments, **options)

    return call
