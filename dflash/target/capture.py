"""Capture in our own engine: the target's tapped hidden states for excerpts of documents.

Where our attention kernel suits the target, documents are packed end to end and its layers are
compiled. Only the number of tokens then varies, so one graph with that one dynamic size serves
every layer and call. A prefix that documents share is packed once. Any other target gets padded
batches.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from dflash.errors import UserError
from dflash.system.device import (
    compile_counts,
    is_hopper,
    synchronize,
    to_device,
)
from dflash.target.kv_cache import AttentionOptions, Prefill
from dflash.target.linear_attention import is_recurrent
from dflash.target.model import Target, unsupported
from dflash.target.storing import Capturing, PendingStates, are_sound
from dflash.tokens.excerpts import Excerpt
from dflash.tokens.packing import TILE, pad, token_budget
from dflash.tokens.sharing import Branch, branches, readings
from dflash.tokens.states import encode_states

Read = tuple[Tensor, Tensor]  # a sequence's states: of the prefix that it shares, and of the rest


class Capturer(Capturing):
    def __init__(self, target: Target, fp8: bool = False, may_pack: bool = True) -> None:
        super().__init__(target.dtype, fp8)
        self.target, self.packs = target, may_pack and can_pack(target)
        if self.packs:
            compile_layers(target)

    @torch.no_grad()
    def states(self, excerpts: Sequence[Excerpt]) -> Tensor:
        groups, found = readings([excerpt.tokens for excerpt in excerpts]), {}
        read = self._packed if self.packs else self._padded
        for number, (shared, own) in read([excerpts[group[-1]].tokens for group in groups]):
            for index in groups[number]:
                start, end = excerpts[index].start, excerpts[index].end
                rest = slice(*(max(0, place - len(shared)) for place in (start, end)))
                found[index] = torch.cat([shared[start:end], own[rest]])  # a copy frees the batch
        return torch.cat([found[index] for index in range(len(excerpts))])

    def compile_counts(self) -> dict[str, int]:
        return compile_counts()

    def begin(self, excerpts: Sequence[Excerpt]) -> PendingStates:
        states, taps = self.states(excerpts), self.target.taps
        sound = are_sound(states.unflatten(1, (len(taps), -1)).norm(torch.inf, 2))
        copy = _fetch_later(sound, encode_states(states, len(taps), self.fp8))

        def fetch() -> np.ndarray:
            sound, stored = copy()
            if not sound.all():  # a drafter would train on these without complaint
                raise UserError(
                    f"The output of the target's layer {taps[sound.tolist().index(False)]} is zero "
                    "or not finite, so it was not stored. Check that the target's files are whole, "
                    "or set `dtype: float32`."
                )
            return stored.numpy()

        return PendingStates(lambda: synchronize(self.target.device), fetch)

    def _packed(self, sequences: list[np.ndarray]) -> Iterator[tuple[int, Read]]:
        """Each sequence's number and states. The sequences come in the order of their prefixes."""
        done = 0
        for batch in branches(sequences, token_budget(self.target.device)):
            yield from enumerate(packed_states(self.target, batch), done)
            done += len(batch)
            self.on_batch()

    def _padded(self, sequences: list[np.ndarray]) -> Iterator[tuple[int, Read]]:
        """Each sequence's number and states, batched by length so that little is padding."""
        lengths, device = list(map(len, sequences)), self.target.device
        order = sorted(range(len(sequences)), key=lambda index: -lengths[index])
        while order:
            width = lengths[order[0]]
            size = max(1, token_budget(device) // width)
            batch, order = order[:size], order[size:]
            tokens = torch.from_numpy(pad([sequences[index] for index in batch], width))
            positions = torch.arange(width, device=device)[None]
            states = self.target.states(tokens.to(device), positions, Prefill())
            yield from ((index, (own[:0], own)) for index, own in zip(batch, states, strict=True))
            self.on_batch()


def _fetch_later(*tensors: Tensor) -> Callable[[], Sequence[Tensor]]:
    """A function that copies the tensors to the host, beside whatever the GPU does next."""
    if not tensors[0].is_cuda:
        return lambda: tensors
    computed = torch.cuda.Event(blocking=True)
    computed.record()

    def fetch() -> Sequence[Tensor]:
        computed.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            return [torch.empty(t.shape, dtype=t.dtype, pin_memory=True).copy_(t) for t in tensors]

    return fetch


def can_pack(target: Target) -> bool:
    """Whether our attention kernel suits the target. If not, documents are batched and padded."""
    on_gpu = target.device.type == "cuda" and target.dtype == torch.bfloat16
    return on_gpu and is_hopper() and is_plain(target) and _head_dims(target) <= {64, 128}


def is_plain(target: Target) -> bool:
    """Whether the target has no recurrent layers, attention sinks or experts, which bar packing.

    A recurrent state would run on into the next document, the kernel has no sinks, and a router of
    experts would be compiled again and again.
    """
    modules = target.decoder.modules()
    return not any(is_recurrent(m) or hasattr(m, "sinks") or hasattr(m, "experts") for m in modules)


def _head_dims(target: Target) -> set[int]:
    return {buffer.shape[-1] for buffer in target.sample.tensors()}


class PackedAttention:
    """Causal attention within each document, for each window that the target's layers have.

    A token at `positions` attends to its `shared` prefix, which is packed from `trunks` on, and to
    its document's own tokens. Each array is [tokens].
    """

    def __init__(
        self, positions: np.ndarray, trunks: np.ndarray, shared: np.ndarray, target: Target
    ) -> None:
        from dflash.kernels.attention import RangeAttention

        self.by_window = {}
        end = np.arange(len(positions)) + 1
        for window in {None, getattr(target.config, "sliding_window", None)}:
            first = (positions + 1 - (window or len(positions))).clip(0)  # the position seen
            own = np.stack([end - (positions + 1 - first.clip(shared)), end])
            prefix, nothing = np.stack([trunks + first, trunks + shared]), np.stack([end, end])
            ranges = np.where(first < shared, np.vstack([prefix, own]), np.vstack([own, nothing]))
            kv_ranges = to_device(ranges.astype(np.int32), target.device)
            attention = self.by_window[window] = RangeAttention(
                kv_ranges, len(positions), backward=False
            )
            torch._dynamo.maybe_mark_dynamic(kv_ranges, 1)
            torch._dynamo.maybe_mark_dynamic(attention.spans[0], 0)

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor:
        return self.by_window[options.window](q, k, v, options.scale)

    def recur(self, layer: int, module: Any, x: Tensor) -> Tensor:
        raise unsupported()  # can_pack keeps such targets away


def packed_states(target: Target, batch: Sequence[Branch]) -> list[Read]:
    """The states of a batch's sequences, from one packed forward pass.

    Each padding token is a document of its own.
    """
    length = sum(len(branch.tokens) for branch in batch)
    tiles = max(2, math.ceil(length / TILE))  # a size of 1 would be a new graph
    row, spans, end = np.zeros((4, tiles * TILE), np.int64), [], 0
    for tokens, trunk, shared in batch:
        own = slice(end, end := end + len(tokens))
        row[:2, own] = tokens, shared + np.arange(len(tokens))
        row[2:, own] = [trunk], [shared]
        spans.append((slice(trunk, trunk + shared), own))
    ids, positions = (to_device(array, target.device)[None] for array in row[:2])
    states = target.states(ids, positions, PackedAttention(row[1], row[2], row[3], target))[0]
    return [(states[prefix], states[own]) for prefix, own in spans]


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
