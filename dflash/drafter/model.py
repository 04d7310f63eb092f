"""The DFlash drafter: a few Qwen3 layers that fill in a block of mask tokens in one forward pass.

    target's tapped states ─ fc ─ norm ─ context ─ keys and values of every layer
    anchor, mask, mask, …  ─ target's embedding ─ layers ─ norm ─ target's LM head ─ drafts

A tap is a target layer whose output the drafter reads, and a slot is one position of a block.
Queries come only from the slots. Who attends to what is left to an `attend` function: under
mask.py's mask in training, over a KV cache in decoding. Modules are named as in the export.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from typing import NamedTuple, Protocol, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash.drafter.layer import Attend, Layer, Linear, RMSNorm, rope_frequencies
from dflash.drafter.mask import Blocks
from dflash.drafter.spec import FIRST_DRAFT_SLOT, DrafterSpec, MaskSpec

LOGIT_STD = 1.2  # of an untrained drafter's logits, after init_from_head
PROBED_RMS = 0.4  # of an inner layer's states as the probe reads them: near the output's own


class Drafted(NamedTuple):
    """The drafter's hidden states at a row's draft slots. Each is [blocks, drafts, hidden]."""

    hidden: Tensor  # the drafter's output
    probed: Tensor  # what the probe reads: an inner layer's, or the same


class Drafter(nn.Module):
    context_scale: Tensor

    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.spec = spec
        self.fc = Linear(spec.context_width, spec.hidden_size)
        self.hidden_norm = RMSNorm(spec.hidden_size, spec.norm_eps)
        self.layers = cast(list[Layer], nn.ModuleList(Layer(spec) for _ in range(spec.layers)))
        self.norm = RMSNorm(spec.hidden_size, spec.norm_eps)
        module, _, name = spec.kind.module.partition(".")
        head = getattr(import_module(f"dflash.drafter.{module}"), name)(spec)
        setattr(self, spec.kind.attribute, head)
        self.probe: Probe | None = None  # a recipe may add it
        # A fixed factor for each channel of the context. The export folds it into fc.
        self.register_buffer("context_scale", torch.ones(spec.context_width))
        self._frequencies = cache(partial(rope_frequencies, spec))

    @property
    def draft_head(self) -> "DraftHead":
        return getattr(self, self.spec.kind.attribute)

    def forward(
        self,
        embeddings: Tensor,  # [1 + blocks, hidden] of the mask token, then of each block's anchor
        block_size: int,
        states: Tensor,  # [1, row tokens, taps * hidden]
        positions: Tensor,  # [1, row tokens + slots]
        attention: Callable[[MaskSpec], Attend],
    ) -> Drafted:
        """Training: run all blocks of a packed row."""
        context, rope = self.context(states), self.rope(positions)
        # The masks are built only now, while the device is busy with the context.
        attends = {mask: attention(mask) for mask in set(self.spec.mask_specs)}
        slots = positions.shape[1] - states.shape[1]
        embeddings = embeddings * self.spec.input_embedding_scale
        x = expand_to_slots(embeddings, block_size, slots)
        block_offsets = self._block_offsets(slots, block_size)

        # Two shortcuts, which DFlash 2's convolutions rule out. Most slots hold the mask token, so
        # the first layer projects it once. And anchors predict nothing, so they skip the last MLP.
        shortcuts, qkv, probed = not self.spec.convolves, None, None
        if shortcuts:
            qkv = expand_to_slots(self.layers[0].qkv(embeddings), block_size, slots)
        for depth, (layer, mask) in enumerate(zip(self.layers, self.spec.mask_specs, strict=True)):
            skip_mlp = shortcuts and layer is self.layers[-1]
            if self.probe and self.probe.depth == depth:
                probed = F.rms_norm(draft_slots(x, block_size), x.shape[2:]) * PROBED_RMS
            x, qkv = layer(x, context, rope, attends[mask], block_offsets, qkv, skip_mlp), None
        hidden = self.draft_states(x, block_size).unflatten(0, (slots // block_size, -1))
        return Drafted(hidden, hidden if probed is None else probed)

    def forward_cached(
        self,
        embeddings: Tensor,  # [batch, block size, hidden]
        positions: Tensor,  # [batch, block size]
        attends: Sequence[Attend],  # for each layer, over a KV cache that holds its `context_kv`
    ) -> Tensor:
        """Decoding: run one block of each sequence. Gives [batch, drafts, hidden]."""
        x, rope = embeddings * self.spec.input_embedding_scale, self.rope(positions)
        block_offsets = self._block_offsets(x.shape[1], x.shape[1])
        for layer, attend in zip(self.layers, attends, strict=True):
            x = layer(x, None, rope, attend, block_offsets)
        return self.norm(x if self.spec.sample_from_anchor else x[:, FIRST_DRAFT_SLOT:])

    def context(self, states: Tensor) -> Tensor:
        """Project the target's tapped states to the context that every layer attends to."""
        weight = (self.fc.weight * self.context_scale).to(states.dtype)
        return self.hidden_norm(F.linear(states, weight))

    def draft_states(self, x: Tensor, block_size: int) -> Tensor:
        """The final hidden states of the draft slots, without the anchors' slots.

        They get the last MLP, if it was skipped, and the norm.
        """
        drafts = draft_slots(x, block_size).flatten(0, 1)
        if self.spec.convolves:
            return self.norm(drafts)
        padded = F.pad(drafts, (0, 0, 0, -len(drafts) % 16))  # as FP8 matmuls need
        return self.norm(self.layers[-1].feed_forward(padded)[: len(drafts)])

    def rope(self, positions: Tensor) -> Tensor:
        frequencies, factor = self._frequencies(positions.device)
        angles = positions[:, :, None, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], -1) * factor

    def _block_offsets(self, slots: int, block_size: int) -> Tensor | None:
        """Each slot's offset in its block, or None without convolutions.

        Only convolutions need them, to stop at the start of a block.
        """
        if not self.spec.convolves:
            return None
        return torch.arange(slots, device=self.norm.weight.device) % block_size


class DraftHead(Protocol):
    """A draft head, which turns hidden states [blocks, drafts, hidden] into tokens, and a loss.

    It works on top of the target's LM head, and does not replace it.
    """

    def choose(self, hidden: Tensor, logits: Tensor, anchors: Tensor) -> Tensor:
        """The drafted tokens [blocks, drafts]. `logits` are the target's LM head's."""

    def loss(
        self, hidden: Tensor, blocks: Blocks, cross_entropy: Callable[..., Tensor]
    ) -> tuple[Tensor, Tensor | float]:
        """Each slot's `cross_entropy(hidden)`, and whatever the head adds to it."""


class Argmax:
    """DFlash's draft head: each slot takes its likeliest token."""

    def __init__(self, spec: DrafterSpec) -> None:
        self.spec = spec

    def choose(self, hidden: Tensor, logits: Tensor, anchors: Tensor) -> Tensor:
        return logits.max(-1).indices  # on a CPU, three times as fast as argmax

    def loss(
        self, hidden: Tensor, blocks: Blocks, cross_entropy: Callable[..., Tensor]
    ) -> tuple[Tensor, float]:
        return cross_entropy(hidden), 0.0


class Probe(nn.Module):
    """The linear map of loss.probe_loss. It serves training only, and is not exported."""

    def __init__(self, width: int, depth: int | None = None) -> None:
        """Make a probe of the states after `depth` layers.

        With all, or None, it reads the output.
        """
        super().__init__()
        self.depth = depth
        self.weight = nn.Parameter(torch.randn(width, width) / (4 * width**0.5))


@torch.no_grad()
def init_from_head(drafter: Drafter, lm_head: Tensor) -> None:
    """Initialise the final norm and fc better than at random, given the target's LM head."""
    # Wide random logits are noise that the first steps would be spent on.
    drafter.norm.weight.fill_(LOGIT_STD / lm_head.var(0).float().sum().sqrt())
    # The taps share one basis, the head's. A context that is mostly their sum stays in it.
    width = drafter.spec.hidden_size
    for tap in drafter.fc.weight.split(width, 1):
        size = tap.std() * width**0.5
        tap.mul_(0.3).diagonal().add_(size)


def draft_slots(x: Tensor, block_size: int) -> Tensor:
    """Drop the anchors' slots: from [1, slots, width] to [blocks, drafts, width]."""
    blocks = x[0, : x.shape[1] // block_size * block_size].unflatten(0, (-1, block_size))
    return blocks[:, FIRST_DRAFT_SLOT:]


def expand_to_slots(distinct: Tensor, block_size: int, slots: int) -> Tensor:
    """Expand one vector for the mask token and one for each anchor to [1, slots, width]."""
    slot = torch.arange(slots, device=distinct.device)[None]
    index = (1 + slot // block_size) * (slot % block_size == 0)
    # A CPU would add up the mask token's many gradients in bf16.
    return F.embedding(index, distinct.float() if distinct.is_cpu else distinct).to(distinct.dtype)
