"""The parts of a Qwen3 layer, named as in the export.

Parameters are cast to the input's dtype where they are used, so that fp32 weights compute in bf16.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dflash.drafter import fp8
from dflash.specs.drafter import DrafterSpec

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # q, k, v: [rows, heads, tokens, head_dim]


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
