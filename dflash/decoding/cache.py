"""Preallocated keys and values, where every row has its own length.

A token's keys are stored at its position, and a query sees positions up to its own. So a rejected
draft needs no cropping: its keys are out of sight until they are overwritten.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash.drafter.spec import Reach


class Cache:
    """Each layer's buffers are [rows, key heads, length, head_dim], allocated on first use."""

    def __init__(self, rows: int, length: int) -> None:
        self.rows, self.length = rows, length
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}

    def buffers(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self.layers:
            keys, values = (
                x.new_zeros(self.rows, x.shape[1], self.length, x.shape[3]) for x in (k, v)
            )
            self.layers[layer] = keys, values
        return self.layers[layer]

    def tensors(self) -> list[Tensor]:
        return [buffer for pair in self.layers.values() for buffer in pair]


@dataclass
class Prefill:
    """Causal attention over right-padded sequences, stored from row `first` of a cache, if any."""

    cache: Cache | None = None
    first: int = 0

    def store(self, layer: int, k: Tensor, v: Tensor) -> None:
        if self.cache:
            for buffer, new in zip(self.cache.buffers(layer, k, v), (k, v), strict=True):
                buffer[self.first : self.first + len(new), :, : new.shape[2]] = new

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        self.store(layer, k, v)
        mask, length = None, q.shape[2]
        if window and window < length:
            mask = q.new_ones(length, length, dtype=torch.bool).tril().triu(1 - window)
        return F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True
        )


@dataclass
class Extend:
    """Attention of a few new tokens in each row over the cache and each other."""

    cache: Cache
    positions: Tensor  # [rows, new tokens]

    def __post_init__(self) -> None:
        self._rows = torch.arange(len(self.positions), device=self.positions.device)[:, None]
        self._biases: dict[tuple[int, Reach], Tensor] = {}

    def store(self, layer: int, k: Tensor, v: Tensor) -> None:
        for buffer, new in zip(self.cache.buffers(layer, k, v), (k, v), strict=True):
            buffer[self._rows, :, self.positions] = new.transpose(1, 2)

    def attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float | None = None,
        window: int | None = None,
        causal: bool = True,
    ) -> Tensor:
        self.store(layer, k, v)
        rows, heads, new, _ = q.shape
        keys, values = (buffer[:rows] for buffer in self.cache.layers[layer])
        # The query heads of a group become extra queries, so that keys are read only once.
        group = heads // k.shape[1]
        folded = q.reshape(rows, k.shape[1], group * new, -1)
        bias = self._bias(group, Reach(window, causal), q.dtype)
        if q.is_cpu:  # for so few queries, three times as fast as the fused kernel
            scores = torch.add(bias, folded @ keys.mT, alpha=scale or q.shape[-1] ** -0.5)
            mixed = scores.softmax(-1) @ values
        else:
            mixed = F.scaled_dot_product_attention(folded, keys, values, bias, scale=scale)
        return mixed.reshape(rows, heads, new, -1)

    def _bias(self, group: int, reach: Reach, dtype: torch.dtype) -> Tensor:
        if (group, reach) not in self._biases:
            query = self.positions.repeat(1, group)[:, None, :, None]
            key = torch.arange(self.cache.length, device=query.device)
            hidden = key > (query if reach.causal else query[:, :, -1:].expand_as(query))
            if reach.window:
                hidden |= (key - query).abs() >= reach.window
            bias = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
            self._biases[group, reach] = bias
        return self._biases[group, reach]
