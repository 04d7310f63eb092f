"""The KV cache, and attention over it: for a prefill, and for a decode or verify step.

Buffers are preallocated, and every sequence has its own length. A token's keys are stored at its
position. The target's queries attend up to their own position, and the drafter's to the end of
their block. So a rejected draft's keys need no rollback: they are masked until overwritten.
Linear attention's state cannot be masked, so it advances only in `commit`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash.target import linear_attention

GROWTH = 16  # tokens
WHOLE_MASK = 4096  # up to this many tokens, a sliding layer's mask is made at once
SHORT = 512  # up to this many tokens, plain matmuls beat the fused kernel on a CPU


class AttentionOptions(NamedTuple):
    """A layer's attention settings: its scale, sliding window, sinks and causality."""

    scale: float | None = None
    window: int | None = None
    sinks: Tensor | None = None  # [heads] the score of a key whose value is zero, as in gpt-oss
    causal: bool = True


class KVCache:
    """A KV cache, allocated on first use.

    A layer's keys are [batch, key heads, length, head_dim].
    """

    def __init__(self, batch_size: int, length: int, capacity: int = 0) -> None:
        self.batch_size, self.length, self.capacity = batch_size, length, max(length, capacity)
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}

    def buffers(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self.layers:
            self.layers[layer] = self._zeros(k), self._zeros(v)
        return self.layers[layer]

    def state(self, layer: int, module: Any, x: Tensor, first: int = 0) -> linear_attention.State:
        """The recurrent state of a linear-attention layer, for the sequences of `x`."""
        if layer not in self.layers:
            self.layers[layer] = linear_attention.blank(module, self.batch_size, x)
        return linear_attention.State(
            *(buffer[first : first + len(x)] for buffer in self.layers[layer])
        )

    def repeated(self, layer: int, batch_size: int) -> list[Tensor]:
        """What a cache of one sequence holds for a layer, expanded to a batch."""
        return [buffer.expand(batch_size, *buffer.shape[1:]) for buffer in self.layers[layer]]

    def reserve(self, length: int) -> None:
        """Grow the cache in place to at least `length`.

        A CPU reads all of a cache at every step.
        """
        if (more := length - self.length) > 0:
            more += -length % GROWTH
            self.length += more
            for pair in self.layers.values():
                for buffer in () if isinstance(pair, linear_attention.State) else pair:
                    grown = F.pad(buffer[: self.batch_size], (0, 0, 0, more))
                    buffer.resize_(grown.shape).copy_(grown)

    def _zeros(self, like: Tensor) -> Tensor:
        _, heads, _, width = like.shape
        room = like.new_empty(self.batch_size, heads, self.capacity, width)
        return room.resize_(self.batch_size, heads, self.length, width).zero_()

    def tensors(self) -> list[Tensor]:
        return [buffer for pair in self.layers.values() for buffer in pair]


@dataclass
class Prefill:
    """Causal attention over right-padded prompts. Their keys go into `cache`, if there is one."""

    cache: KVCache | None = None
    first: int = 0  # an index into the cache's batch
    lengths: Tensor | None = None  # without the padding, which must not reach a recurrent state
    prefix: KVCache | None = None  # a shared prefix, which all the sequences go on from

    def __post_init__(self) -> None:
        self._masks = _Masks()

    def store(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Store a layer's keys and values in any cache, and give them from position 0 on."""
        if self.prefix:
            earlier = zip(self.prefix.repeated(layer, len(k)), (k, v), strict=True)
            k, v = (torch.cat(pair, 2) for pair in earlier)
        if self.cache:
            for buffer, new in zip(self.cache.buffers(layer, k, v), (k, v), strict=True):
                buffer[self.first : self.first + len(new), :, : new.shape[2]] = new
        return k, v

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor:
        k, v = self.store(layer, k, v)
        mask, count, length = None, q.shape[2], k.shape[2]
        is_long = options.window and length > max(options.window, WHOLE_MASK)
        if options.sinks is not None or is_long or (q.is_cpu and length <= SHORT):
            return _joined(
                [self._piece(q, k, v, options, first) for first in range(0, count, SHORT)], 2
            )
        if self.prefix:  # the causal kernel wants a query for every key
            q = F.pad(q, (0, 0, length - count, 0))
        if options.window and options.window < length:
            mask = q.new_ones(length, length, dtype=torch.bool).tril().triu(1 - options.window)
        if q.is_cuda and (mask is not None or q.shape[3] > 256):
            # Flash attention takes neither, and the other kernel that saves memory takes no groups.
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        grouped = q.shape[1] != k.shape[1]
        return F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, scale=options.scale, enable_gqa=grouped
        )[:, :, -count:]

    def _piece(
        self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, first: int
    ) -> Tensor:
        """Attention for one chunk of the queries, from `first` on.

        Chunks are small, since all their scores are held.
        """
        start = k.shape[2] - q.shape[2] + first
        end = min(start + SHORT, k.shape[2])
        seen = slice(max(0, start - (options.window or start)), end)
        q, k, v = q[:, :, first : first + SHORT], k[:, :, seen], v[:, :, seen]
        positions = torch.arange(start, end, device=q.device)[None] - seen.start
        masks = self._masks if end <= SHORT else _Masks()  # all chunks' would be the square
        return _plain_attention(q, k, v, masks.get(q, k, positions, options), options)

    def recur(self, layer: int, module: Any, x: Tensor) -> Tensor:
        if self.prefix:
            state = linear_attention.State(*self.prefix.repeated(layer, len(x)))
        else:
            state = linear_attention.blank(module, len(x), x)
        output, advance = linear_attention.read(module, x, state)
        if self.cache and self.lengths is not None:
            _overwrite(self.cache.state(layer, module, x, self.first), advance(self.lengths))
        return output


@dataclass
class DecodeStep:
    """Attention of a few new tokens of each sequence, over the cache and each other."""

    cache: KVCache
    positions: Tensor  # [batch, new tokens]

    def __post_init__(self) -> None:
        self._batch_index = torch.arange(len(self.positions), device=self.positions.device)[:, None]
        self._masks = _Masks()
        self._uncommitted: list[tuple[linear_attention.State, linear_attention.Advance]] = []

    def store(self, layer: int, k: Tensor, v: Tensor) -> None:
        for buffer, new in zip(self.cache.buffers(layer, k, v), (k, v), strict=True):
            buffer[self._batch_index, :, self.positions] = new.transpose(1, 2)

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor:
        self.store(layer, k, v)
        keys, values = (buffer[: len(q)] for buffer in self.cache.layers[layer])
        mask = self._masks.get(q, keys, self.positions, options)
        if q.is_cpu or options.sinks is not None:
            return _plain_attention(q, keys, values, mask, options)
        mixed = F.scaled_dot_product_attention(
            _folded(q, k), keys, values, mask, scale=options.scale
        )
        return mixed.reshape(*q.shape[:3], -1)

    def recur(self, layer: int, module: Any, x: Tensor) -> Tensor:
        state = self.cache.state(layer, module, x)
        output, advance = linear_attention.read(module, x, state)
        self._uncommitted.append((state, advance))
        return output

    def commit(self, counts: Tensor) -> None:
        """Move the recurrent states on by each sequence's number of committed tokens."""
        for state, advance in self._uncommitted:
            _overwrite(state, advance(counts))


class GroupedDecodeStep:
    """A DecodeStep over several caches, each of which holds the next few sequences of the batch."""

    def __init__(self, caches: list[KVCache], positions: Tensor) -> None:
        self.positions, self.sizes = positions, [cache.batch_size for cache in caches]
        self.parts = [
            DecodeStep(*pair) for pair in zip(caches, positions.split(self.sizes), strict=True)
        ]

    def store(self, layer: int, k: Tensor, v: Tensor) -> None:
        for part, *own in self._split(k, v):
            part.store(layer, *own)

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor:
        return _joined([part.attend(layer, *own, options) for part, *own in self._split(q, k, v)])

    def recur(self, layer: int, module: Any, x: Tensor) -> Tensor:
        return _joined([part.recur(layer, module, own) for part, own in self._split(x)])

    def commit(self, counts: Tensor) -> None:
        for part, own in self._split(counts):
            part.commit(own)

    def _split(self, *tensors: Tensor) -> Iterator[Any]:
        return zip(self.parts, *(tensor.split(self.sizes) for tensor in tensors), strict=True)


class _Masks:
    """Additive masks for `_folded` queries, each made once for all the layers that share it."""

    def __init__(self) -> None:
        self.known: dict[tuple[int, int, int | None, bool], Tensor] = {}

    def get(self, q: Tensor, keys: Tensor, positions: Tensor, options: AttentionOptions) -> Tensor:
        group = q.shape[1] // keys.shape[1]
        if (kind := (group, keys.shape[2], options.window, options.causal)) not in self.known:
            query = positions.repeat(1, group)[:, None, :, None]
            key = torch.arange(keys.shape[2], device=query.device)
            masked = key > (query if options.causal else query[:, :, -1:].expand_as(query))
            if options.window:
                masked |= (key <= query - options.window) | (key >= query + options.window)
            self.known[kind] = q.new_zeros(masked.shape).masked_fill_(masked, -torch.inf)
        return self.known[kind]


def _folded(q: Tensor, k: Tensor) -> Tensor:
    """Reshape each group's query heads into extra queries, so that keys are read only once."""
    return q.reshape(len(q), k.shape[1], -1, q.shape[3])


def _plain_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: AttentionOptions
) -> Tensor:
    scores = torch.add(mask, _folded(q, k) @ k.mT, alpha=options.scale or q.shape[3] ** -0.5)
    if options.sinks is not None:
        sinks = options.sinks[:, None].expand(q.shape[:3]).reshape(*scores.shape[:3], 1)
        scores = torch.cat([scores, sinks.to(scores.dtype)], -1)
    return (scores.softmax(-1)[..., : k.shape[2]] @ v).reshape(*q.shape[:3], -1)


def _joined(parts: list[Tensor], dim: int = 0) -> Tensor:
    return torch.cat(parts, dim) if len(parts) > 1 else parts[0]


def _overwrite(state: linear_attention.State, new: linear_attention.State) -> None:
    for buffer, values in zip(state, new, strict=True):
        buffer.copy_(values)
