"""The DFlash drafter: Qwen3 layers whose queries come from a block of mask tokens, and whose keys
and values also come from the target's hidden states.

Parameters are named as in the export. They are cast to the input's dtype where they are used, so
that fp32 weights compute in bf16. Who sees what is left to an `attend` function: masks over a
packed row in training, a cache in decoding.
"""

from collections.abc import Callable
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dflash.drafter import fp8
from dflash.drafter.spec import DrafterSpec

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # q, k, v: [rows, heads, tokens, head_dim]


class Linear(nn.Linear):
    fp8 = False

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.02)


def project(x: Tensor, *maps: Linear) -> Tensor:
    """Apply several linear maps in one matrix product."""
    weight = torch.cat([linear.weight for linear in maps]) if len(maps) > 1 else maps[0].weight
    small = maps[0].fp8 and torch.compiler.is_compiling()  # uncompiled, the casts cost too much
    return fp8.linear(x, weight) if small else F.linear(x, weight.to(x.dtype))


def unsaved(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """A cheap function whose result compiled code works out again for the backward pass."""
    if torch.compiler.is_compiling():
        return checkpoint(function, *inputs, use_reentrant=False)
    return function(*inputs)


def spread(distinct: Tensor, block_size: int, slots: int) -> Tensor:
    """From one row for the mask token and one for each anchor, to [1, slots, width]."""
    masks = distinct[0].expand(len(distinct) - 1, block_size - 1, -1)
    return torch.cat([distinct[1:, None], masks], 1).flatten(0, 1)[None, :slots]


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
        self.q_proj = Linear(spec.hidden_size, spec.heads * spec.head_dim)
        self.k_proj = Linear(spec.hidden_size, spec.kv_heads * spec.head_dim)
        self.v_proj = Linear(spec.hidden_size, spec.kv_heads * spec.head_dim)
        self.o_proj = Linear(spec.heads * spec.head_dim, spec.hidden_size)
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


class Layer(nn.Module):
    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(spec.hidden_size, spec.norm_eps)
        self.self_attn = Attention(spec)
        self.post_attention_layernorm = RMSNorm(spec.hidden_size, spec.norm_eps)
        self.mlp = MLP(spec)

    def qkv(self, x: Tensor) -> Tensor:
        return self.self_attn.qkv(unsaved(self.input_layernorm, x))

    def feed_forward(self, x: Tensor) -> Tensor:
        return x + self.mlp(unsaved(self.post_attention_layernorm, x))

    def forward(
        self,
        x: Tensor,
        context: Tensor | None,
        rope: Tensor,
        attend: Attend,
        qkv: Tensor | None = None,
        whole: bool = True,
    ) -> Tensor:
        """x: [rows, slots, hidden]. `rope` covers the context, if any, and then the slots."""
        x = x + self.self_attn(self.qkv(x) if qkv is None else qkv, context, rope, attend)
        return self.feed_forward(x) if whole else x


class Drafter(nn.Module):
    context_scale: Tensor

    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.spec = spec
        self.fc = Linear(spec.context_width, spec.hidden_size)
        self.hidden_norm = RMSNorm(spec.hidden_size, spec.norm_eps)
        self.layers = cast(list[Layer], nn.ModuleList(Layer(spec) for _ in range(spec.layers)))
        self.norm = RMSNorm(spec.hidden_size, spec.norm_eps)
        # A fixed factor for each channel of the context. The export folds it into fc.
        self.register_buffer("context_scale", torch.ones(spec.context_width))

    def context(self, states: Tensor) -> Tensor:
        """From the target's tapped states to what every layer attends to."""
        weight = (self.fc.weight * self.context_scale).to(states.dtype)
        return self.hidden_norm(F.linear(states, weight))

    def rope(self, positions: Tensor) -> Tensor:
        steps = torch.arange(0, self.spec.head_dim, 2, device=positions.device)
        angles = positions[:, :, None, None] / self.spec.rope_theta ** (steps / self.spec.head_dim)
        return torch.cat([angles.cos(), angles.sin()], -1)

    def forward(
        self,
        inputs: Tensor,
        block_size: int,
        states: Tensor,
        positions: Tensor,
        attention: Callable[[], Attend],
    ) -> Tensor:
        """Run many blocks over one row, and give the hidden states of their slots 1 and up.

        `inputs` embed the mask token and then each block's anchor. `positions` are the context's
        and then the slots'. The mask is built once the device has other work to do.
        """
        context, rope, attend = self.context(states), self.rope(positions), attention()
        slots, last = positions.shape[1] - states.shape[1], len(self.layers) - 1
        # Most slots start alike, so the first layer projects each distinct input once.
        x, qkv = (spread(rows, block_size, slots) for rows in (inputs, self.layers[0].qkv(inputs)))
        for index, layer in enumerate(self.layers):
            x = layer(x, context, rope, attend, None if index else qkv, whole=index < last)
        return self.finish(x, block_size)

    def finish(self, x: Tensor, block_size: int) -> Tensor:
        """The rest of the last layer, without the anchors: they have been attended to by now."""
        blocks = x[0, : x.shape[1] // block_size * block_size].unflatten(0, (-1, block_size))
        drafts = blocks[:, 1:].flatten(0, 1)
        padded = F.pad(drafts, (0, 0, 0, -len(drafts) % 16))  # FP8 products need multiples of 16
        return self.norm(self.layers[-1].feed_forward(padded)[: len(drafts)])
