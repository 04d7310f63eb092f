"""The DFlash drafter: Qwen3 layers whose queries come from a block of mask tokens, and whose keys
and values also come from the target's hidden states.

Who sees what is left to an `attend` function: masks over a packed row in training, a cache in
decoding.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dflash.drafter.dflash2 import Candidates, Convolution, Selector
from dflash.drafter.loss import soft_cap
from dflash.drafter.parts import MLP, Attend, Attention, Linear, RMSNorm, rope_frequencies, unsaved
from dflash.drafter.probe import Probe
from dflash.specs.drafter import DrafterSpec, Reach


class Layer(nn.Module):
    recomputes = False  # all its activations in the backward pass, to save memory

    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(spec.hidden_size, spec.norm_eps)
        self.self_attn = Attention(spec)
        self.post_attention_layernorm = RMSNorm(spec.hidden_size, spec.norm_eps)
        self.mlp = MLP(spec)
        if spec.dflash2:
            self.attention_conv, self.mlp_conv = Convolution(spec), Convolution(spec)

    def forward(
        self,
        x: Tensor,
        context: Tensor | None,
        rope: Tensor,
        attend: Attend,
        places: Tensor | None = None,
        qkv: Tensor | None = None,
        whole: bool = True,
    ) -> Tensor:
        """x: [rows, slots, hidden]. `rope` covers the context, if any, and then the slots.

        DFlash 2 gives the slots' `places` in their blocks. DFlash may bring its `qkv` ready.
        """

        def attention(normed: Tensor) -> Tensor:
            return self.self_attn(self.self_attn.qkv(normed), context, rope, attend)

        def run(x: Tensor) -> Tensor:
            if places is not None:
                x = x + self.attention_conv(self.input_layernorm(x), places, attention)
                return x + self.mlp_conv(self.post_attention_layernorm(x), places, self.mlp)
            x = x + self.self_attn(self.qkv(x) if qkv is None else qkv, context, rope, attend)
            return self.feed_forward(x) if whole else x

        return checkpoint(run, x, use_reentrant=False) if self.recomputes else run(x)

    def qkv(self, x: Tensor) -> Tensor:
        return self.self_attn.qkv(unsaved(self.input_layernorm, x))

    def feed_forward(self, x: Tensor) -> Tensor:
        return x + self.mlp(unsaved(self.post_attention_layernorm, x))


class Drafter(nn.Module):
    context_scale: Tensor

    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.spec = spec
        self.fc = Linear(spec.context_width, spec.hidden_size)
        self.hidden_norm = RMSNorm(spec.hidden_size, spec.norm_eps)
        self.layers = cast(list[Layer], nn.ModuleList(Layer(spec) for _ in range(spec.layers)))
        self.norm = RMSNorm(spec.hidden_size, spec.norm_eps)
        self.candidate_selector = Selector(spec) if spec.dflash2 else None
        self.probe: Probe | None = None  # a recipe may add it
        # A fixed factor for each channel of the context. The export folds it into fc.
        self.register_buffer("context_scale", torch.ones(spec.context_width))
        self._frequencies = cache(partial(rope_frequencies, spec))

    def context(self, states: Tensor) -> Tensor:
        """From the target's tapped states to what every layer attends to."""
        weight = (self.fc.weight * self.context_scale).to(states.dtype)
        return self.hidden_norm(F.linear(states, weight))

    def rope(self, positions: Tensor) -> Tensor:
        frequencies, factor = self._frequencies(positions.device)
        angles = positions[:, :, None, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], -1) * factor

    def forward(
        self,
        inputs: Tensor,
        block_size: int,
        states: Tensor,
        positions: Tensor,
        attention: Callable[[Reach], Attend],
    ) -> Tensor:
        """Run many blocks over one row, and give the hidden states of their slots 1 and up.

        `inputs` embed the mask token and then each block's anchor. `positions` are the context's
        and then the slots'. The masks are built once the device has other work to do.
        """
        context, rope, reaches = self.context(states), self.rope(positions), self.spec.reaches
        attends = {reach: attention(reach) for reach in set(reaches)}
        slots, last = positions.shape[1] - states.shape[1], len(self.layers) - 1
        inputs = inputs * self.spec.input_embedding_scale
        x, places, qkv = spread(inputs, block_size, slots), None, None
        if self.spec.dflash2:
            places = torch.arange(slots, device=x.device) % block_size
        else:  # most slots start alike, so the first layer projects each distinct input once
            qkv = spread(self.layers[0].qkv(inputs), block_size, slots)
        for index, layer in enumerate(self.layers):
            whole = index < last or self.spec.dflash2
            x = layer(x, context, rope, attends[reaches[index]], places, qkv, whole)
            qkv = None
        return self.finish(x, block_size)

    def finish(self, x: Tensor, block_size: int) -> Tensor:
        """Leave out the anchors. In DFlash they need no last MLP: they have been attended to."""
        blocks = x[0, : x.shape[1] // block_size * block_size].unflatten(0, (-1, block_size))
        drafts = blocks[:, 1:].flatten(0, 1)
        if self.spec.dflash2:
            return self.norm(drafts)
        padded = F.pad(drafts, (0, 0, 0, -len(drafts) % 16))  # FP8 products need multiples of 16
        return self.norm(self.layers[-1].feed_forward(padded)[: len(drafts)])

    def choose(self, hidden: Tensor, head: Callable[[Tensor], Tensor], anchors: Tensor) -> Tensor:
        """The drafts [blocks, block size - 1], from those slots' hidden states."""
        logits = head(hidden)
        if not (selector := self.candidate_selector):
            return logits.max(-1).indices  # on a CPU, three times as fast as argmax
        top, tokens = selector.candidates(logits)
        top = soft_cap(top * self.spec.output_multiplier, self.spec.final_logit_softcapping)
        return selector.walk(hidden, Candidates(top, tokens), anchors)


def spread(distinct: Tensor, block_size: int, slots: int) -> Tensor:
    """From one row for the mask token and one for each anchor, to [1, slots, width]."""
    slot = torch.arange(slots, device=distinct.device)[None]
    rows = (1 + slot // block_size) * (slot % block_size == 0)
    # A CPU would add up the mask token's many gradients in bf16.
    return F.embedding(rows, distinct.float() if distinct.is_cpu else distinct).to(distinct.dtype)
