"""Preallocated keys and values, where every row has its own length.

A token's keys are stored at its position, and a query sees positions up to its own. So a rejected
draft needs no cropping: its keys are out of sight until they are overwritten.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash.target import recurrent


class Rule(NamedTuple):
    """How a layer attends."""

    scale: float | None = None
    window: int | None = None
    sinks: Tensor | None = None  # [heads] the score of a key whose value is zero, as in gpt-oss
    causal: bool = True


class Cache:
    """Allocated on first use. A layer's keys are [rows, key heads, length, head_dim]."""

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

    def state(self, layer: int, module: Any, x: Tensor, first: int = 0) -> recurrent.State:
        """Of a recurrent layer, for the rows of `x`."""
        if layer not in self.layers:
            self.layers[layer] = recurrent.blank(module, self.rows, x)
        return recurrent.State(*(buffer[first : first + len(x)] for buffer in self.layers[layer]))

    def tensors(self) -> list[Tensor]:
        return [buffer for pair in self.layers.values() for buffer in pair]


@dataclass
class Prefill:
    """Causal attention over right-padded sequences, stored from row `first` of a cache, if any."""

    cache: Cache | None = None
    first: int = 0
    lengths: Tensor | None = None  # without the padding, which must not reach a recurrent state

    def store(self, layer: int, k: Tensor, v: Tensor) -> None:
        if self.cache:
            for buffer, new in zip(self.cache.buffers(layer, k, v), (k, v), strict=True):
                buffer[self.first : self.first + len(new), :, : new.shape[2]] = new

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        self.store(layer, k, v)
        mask, length = None, q.shape[2]
        window = min(rule.window or length, length)
        if window < length or rule.sinks is not None:
            mask = q.new_ones(length, length, dtype=torch.bool).tril().triu(1 - window)
        if mask is not None and rule.sinks is not None:
            k, v = (F.pad(x, (0, 0, 0, 1)) for x in (k, v))
            mask = F.pad(_bias(~mask, q.dtype), (0, 1)).repeat(1, len(rule.sinks), 1, 1)
            mask[..., -1] = rule.sinks[:, None]
        return F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, scale=rule.scale, enable_gqa=True
        )

    def recur(self, layer: int, module: Any, x: Tensor) -> Tensor:
        output, advance = recurrent.read(module, x, recurrent.blank(module, len(x), x))
        if self.cache and self.lengths is not None:
            _overwrite(self.cache.state(layer, module, x, self.first), advance(self.lengths))
        return output


@dataclass
class Extend:
    """Attention of a few new tokens in each row over the cache and each other."""

    cache: Cache
    positions: Tensor  # [rows, new tokens]

    def __post_init__(self) -> None:
        self._rows = torch.arange(len(self.positions), device=self.positions.device)[:, None]
        self._biases: dict[tuple[int, int | None, bool], Tensor] = {}
        self._unsettled: list[tuple[recurrent.State, recurrent.Advance]] = []

    def store(self, layer: int, k: Tensor, v: Tensor) -> None:
        for buffer, new in zip(self.cache.buffers(layer, k, v), (k, v), strict=True):
            buffer[self._rows, :, self.positions] = new.transpose(1, 2)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        self.store(layer, k, v)
        rows, heads, new, _ = q.shape
        keys, values = (buffer[:rows] for buffer in self.cache.layers[layer])
        # The query heads of a group become extra queries, so that keys are read only once.
        group = heads // k.shape[1]
        folded = q.reshape(rows, k.shape[1], group * new, -1)
        bias = self._bias(group, rule, q.dtype)
        if q.is_cuda and rule.sinks is None:
            mixed = F.scaled_dot_product_attention(folded, keys, values, bias, scale=rule.scale)
            return mixed.reshape(rows, heads, new, -1)
        # On a CPU, for so few queries, this is three times as fast as the fused kernel.
        scores = torch.add(bias, folded @ keys.mT, alpha=rule.scale or q.shape[-1] ** -0.5)
        if rule.sinks is not None:
            sinks = rule.sinks[:, None].expand(rows, heads, new).reshape(*scores.shape[:3], 1)
            scores = torch.cat([scores, sinks.to(scores.dtype)], -1)
        return (scores.softmax(-1)[..., : keys.shape[2]] @ values).reshape(rows, heads, new, -1)

    def recur(self, layer: int, module: Any, x: Tensor) -> Tensor:
        state = self.cache.state(layer, module, x)
        output, advance = recurrent.read(module, x, state)
        self._unsettled.append((state, advance))
        return output

    def commit(self, counts: Tensor) -> None:
        """Move the recurrent states on by the tokens that stand in each row."""
        for state, advance in self._unsettled:
            _overwrite(state, advance(counts))

    def _bias(self, group: int, rule: Rule, dtype: torch.dtype) -> Tensor:
        if (kind := (group, rule.window, rule.causal)) not in self._biases:
            query = self.positions.repeat(1, group)[:, None, :, None]
            key = torch.arange(self.cache.length, device=query.device)
            hidden = key > (query if rule.causal else query[:, :, -1:].expand_as(query))
            if rule.window:
                hidden |= (key - query).abs() >= rule.window
            self._biases[kind] = _bias(hidden, dtype)
        return self._biases[kind]


def _bias(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


def _overwrite(state: recurrent.State, new: recurrent.State) -> None:
    for buffer, values in zip(state, new, strict=True):
        buffer.copy_(values)
