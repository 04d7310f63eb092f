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
from dflash.drafter.spec import DrafterSpec, Reach
from dflash.kernels import fp8
from dflash.target.head import soft_cap

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # q, k, v: [rows, heads, tokens, head_dim]


WEIGHT = 6.0  # of its mean squared error, beside the cross-entropy


LOGIT_SPREAD = 1.2  # the standard deviation of an untrained drafter's logits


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


class Linear(nn.Linear):
    fp8 = False

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.02)
        if self.bias is not None:
            nn.init.zeros_(self.bias)


def project(x: Tensor, *maps: Linear) -> Tensor:
    """Apply several linear maps in one matrix product."""
    weight = torch.cat([linear.weight for linear in maps]) if len(maps) > 1 else maps[0].weight
    small = maps[0].fp8 and torch.compiler.is_compiling()  # uncompiled, the casts cost too much
    y = fp8.linear(x, weight) if small else F.linear(x, weight.to(x.dtype))
    if maps[0].bias is None:
        return y
    return y + torch.cat([linear.bias for linear in maps]).to(x.dtype)


def unsaved(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """A cheap function whose result compiled code works out again for the backward pass."""
    if torch.compiler.is_compiling():
        return checkpoint(function, *inputs, use_reentrant=False)
    return function(*inputs)


def rope_frequencies(spec: DrafterSpec, device: torch.device) -> tuple[Tensor, float]:
    """The angle that a position adds for each pair of channels, and a factor for cos and sin."""
    if not spec.rope_scaling:
        steps = torch.arange(0, spec.head_dim, 2, device=device)
        return 1 / spec.rope_theta ** (steps / spec.head_dim), 1.0
    from transformers.models.qwen3.modeling_qwen3 import Qwen3Config, Qwen3RotaryEmbedding

    settings = {
        "head_dim": spec.head_dim,
        "max_position_embeddings": spec.max_positions,
        "rope_parameters": spec.rope_scaling | {"rope_theta": spec.rope_theta},
    }
    rotary = Qwen3RotaryEmbedding(Qwen3Config.from_dict(settings))
    return rotary.inv_freq.to(device), rotary.attention_scaling


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """RoPE. x: [rows, tokens, heads, head_dim]; rope: [rows, tokens, 1, head_dim]."""
    (cos, sin), (low, high) = rope.chunk(2, -1), x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.weight.shape, self.weight.float(), self.eps).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.head_dim = spec.head_dim
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self.q_proj = Linear(spec.hidden_size, queries, spec.attention_bias)
        self.k_proj = Linear(spec.hidden_size, keys, spec.attention_bias)
        self.v_proj = Linear(spec.hidden_size, keys, spec.attention_bias)
        self.o_proj = Linear(queries, spec.hidden_size, spec.attention_bias)
        self.q_norm = RMSNorm(spec.head_dim, spec.norm_eps)
        self.k_norm = RMSNorm(spec.head_dim, spec.norm_eps)

    def qkv(self, x: Tensor) -> Tensor:
        return project(x, self.q_proj, self.k_proj, self.v_proj)

    def context_kv(self, context: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
        k, v = project(context, self.k_proj, self.v_proj).chunk(2, -1)
        return self._heads(k, self.k_norm, rope), self._heads(v)

    def forward(self, qkv: Tensor, context: Tensor | None, rope: Tensor, attend: Attend) -> Tensor:
        q, k, v = qkv.split([p.out_features for p in (self.q_proj, self.k_proj, self.v_proj)], -1)
        before, own = rope.tensor_split([rope.shape[1] - q.shape[1]], 1)
        q, k, v = self._heads(q, self.q_norm, own), self._heads(k, self.k_norm, own), self._heads(v)
        if context is not None:
            context_k, context_v = self.context_kv(context, before)
            k, v = torch.cat([context_k, k], 1), torch.cat([context_v, v], 1)
        mixed = attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        return project(mixed.transpose(1, 2).flatten(2), self.o_proj)

    def _heads(self, x: Tensor, norm: RMSNorm | None = None, rope: Tensor | None = None) -> Tensor:
        x = x.unflatten(-1, (-1, self.head_dim))
        return x if norm is None or rope is None else rotate(norm(x), rope)


class MLP(nn.Module):
    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.gate_proj = Linear(spec.hidden_size, spec.intermediate_size)
        self.up_proj = Linear(spec.hidden_size, spec.intermediate_size)
        self.down_proj = Linear(spec.intermediate_size, spec.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        # Two products, not one: compiled, the backward pass is then a single kernel.
        gate, up = project(x, self.gate_proj), project(x, self.up_proj)
        return project(unsaved(lambda gate, up: F.silu(gate) * up, gate, up), self.down_proj)


class Probe(nn.Module):
    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        width, tap = spec.hidden_size, max(0, len(spec.target_layer_ids) - 2)
        self.weight = nn.Parameter(torch.randn(width, width) / (4 * width**0.5))
        self.channels = slice(tap * width, (tap + 1) * width)  # the last tap adds less to a label

    def losses(self, hidden: Tensor, states: Tensor, scale: Tensor, places: Tensor) -> Tensor:
        """Each slot's, against the row's `states` at its place, their channels times `scale`."""
        scaled = states[:, self.channels] * scale[self.channels]
        wanted = F.rms_norm(scaled, scaled.shape[1:]).to(hidden.dtype)
        errors = F.linear(hidden, self.weight.to(hidden.dtype)) - wanted[places]
        return WEIGHT * errors.square().mean(-1, dtype=torch.float32)


@torch.no_grad()
def give_aids(drafter: Drafter, head: Tensor) -> None:
    """A head start for two of its weights, and a probe."""
    # Wide random logits are noise that the first steps would be spent on.
    drafter.norm.weight.fill_(LOGIT_SPREAD / head.var(0).float().sum().sqrt())
    # The taps share one basis, the head's. A context that is mostly their sum stays in it.
    width = drafter.spec.hidden_size
    for tap in drafter.fc.weight.split(width, 1):
        size = tap.std() * width**0.5
        tap.mul_(0.3).diagonal().add_(size)
    with head.device:
        drafter.probe = Probe(drafter.spec)
