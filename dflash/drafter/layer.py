"""One layer of the drafter: Qwen3's, with keys and values from the context as well as the slots.

Weights are cast to their input's dtype where they are used, so that fp32 weights compute in bf16.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dflash.drafter.dflash2 import Convolution
from dflash.drafter.spec import DrafterSpec
from dflash.kernels import fp8

T = TypeVar("T")
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # q, k, v: [batch, heads, tokens, head_dim]


class Layer(nn.Module):
    recompute = False  # activation checkpointing

    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(spec.hidden_size, spec.norm_eps)
        self.self_attn = Attention(spec)
        self.post_attention_layernorm = RMSNorm(spec.hidden_size, spec.norm_eps)
        self.mlp = MLP(spec)
        if spec.convolves:
            self.attention_conv, self.mlp_conv = Convolution(spec), Convolution(spec)

    def forward(
        self,
        x: Tensor,  # [batch, slots, hidden]
        context: Tensor | None,  # None if `attend` has it cached
        rope: Tensor,  # for the context, if any, and then the slots
        attend: Attend,
        block_offsets: Tensor | None = None,  # DFlash 2 only
        qkv: Tensor | None = None,  # `self.qkv(x)`, if that is known
        skip_mlp: bool = False,
    ) -> Tensor:
        def dflash(x: Tensor) -> Tensor:
            x = x + self.self_attn(self.qkv(x) if qkv is None else qkv, context, rope, attend)
            return x if skip_mlp else self.feed_forward(x)

        def dflash2(x: Tensor) -> Tensor:
            def attention(normed: Tensor) -> Tensor:
                return self.self_attn(self.self_attn.qkv(normed), context, rope, attend)

            x = x + self.attention_conv(self.input_layernorm(x), block_offsets, attention)
            return x + self.mlp_conv(self.post_attention_layernorm(x), block_offsets, self.mlp)

        run = dflash if block_offsets is None else dflash2
        return checkpoint(run, x, use_reentrant=False) if self.recompute else run(x)

    def qkv(self, x: Tensor) -> Tensor:
        return self.self_attn.qkv(recomputed(self.input_layernorm, x))

    def feed_forward(self, x: Tensor) -> Tensor:
        return x + self.mlp(recomputed(self.post_attention_layernorm, x))


class Attention(nn.Module):
    """The drafter's attention, from a block's slots to the context and the slots.

    The context goes through the same k_proj and v_proj as the slots, and has no queries.
    """

    save_memory = False  # see backends.save_memory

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
        return self._kv(project(context, self.k_proj, self.v_proj), rope)

    def forward(self, qkv: Tensor, context: Tensor | None, rope: Tensor, attend: Attend) -> Tensor:
        inputs = [qkv, rope]
        if context is not None:
            inputs.append(project(context, self.k_proj, self.v_proj))
        q, k, v = recomputed(self._qkv, *inputs) if self.save_memory else self._qkv(*inputs)
        mixed = attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        return project(mixed.transpose(1, 2).flatten(2), self.o_proj)

    def _qkv(self, qkv: Tensor, rope: Tensor, context: Tensor | None = None) -> tuple[Tensor, ...]:
        """The q, k and v that attention reads, from the slots' projections and the context's."""
        q, kv = qkv.split([self.q_proj.out_features, 2 * self.k_proj.out_features], -1)
        context_rope, slot_rope = rope.tensor_split([rope.shape[1] - q.shape[1]], 1)
        q = rotate(self.q_norm(q.unflatten(-1, (-1, self.head_dim))), slot_rope)
        k, v = self._kv(kv, slot_rope)
        if context is None:
            return q, k, v
        context_k, context_v = self._kv(context, context_rope)
        return q, torch.cat([context_k, k], 1), torch.cat([context_v, v], 1)

    def _kv(self, kv: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
        k, v = (x.unflatten(-1, (-1, self.head_dim)) for x in kv.chunk(2, -1))
        return rotate(self.k_norm(k), rope), v


class MLP(nn.Module):
    in_fp8: Callable[..., Tensor] | None = None  # kernels/mlp.py, which needs Triton

    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.gate_proj = Linear(spec.hidden_size, spec.intermediate_size)
        self.up_proj = Linear(spec.hidden_size, spec.intermediate_size)
        self.down_proj = Linear(spec.intermediate_size, spec.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        if self.in_fp8 and torch.compiler.is_compiling():
            return self.in_fp8(x, self.gate_proj.weight, self.up_proj.weight, self.down_proj.weight)
        # Two matmuls, not one: compiled, the backward pass is then a single kernel.
        gate, up = project(x, self.gate_proj), project(x, self.up_proj)
        return project(recomputed(lambda gate, up: F.silu(gate) * up, gate, up), self.down_proj)


class Linear(nn.Linear):
    fp8 = False
    save_memory = False  # see backends.save_memory

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.02)
        if self.bias is not None:
            nn.init.zeros_(self.bias)


def project(x: Tensor, *linears: Linear) -> Tensor:
    """Apply several linear layers in one matmul."""

    def joined(*weights: Tensor) -> Tensor:
        return torch.cat(weights) if len(weights) > 1 else weights[0]

    def in_dtype(*weights: Tensor) -> Tensor:
        return joined(*weights).to(x.dtype)

    weights = [linear.weight for linear in linears]
    if linears[0].fp8 and torch.compiler.is_compiling():  # or the casts cost too much
        y = fp8.linear(x, joined(*weights))
    else:
        y = F.linear(
            x, recomputed(in_dtype, *weights) if linears[0].save_memory else in_dtype(*weights)
        )
    if linears[0].bias is None:
        return y
    return y + torch.cat([linear.bias for linear in linears]).to(x.dtype)


def recomputed(function: Callable[..., T], *inputs: Tensor) -> T:
    """Call a cheap function. Compiled code recomputes it in the backward pass, to save memory."""
    if torch.compiler.is_compiling():
        return checkpoint(function, *inputs, use_reentrant=False)
    return function(*inputs)


def rope_frequencies(spec: DrafterSpec, device: torch.device) -> tuple[Tensor, float]:
    """RoPE's angle per position for each pair of channels, and a factor for cos and sin."""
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
    """Apply RoPE. x: [batch, tokens, heads, head_dim]; rope: [batch, tokens, 1, head_dim]."""
    (cos, sin), (low, high) = rope.chunk(2, -1), x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.weight.shape, self.weight.float(), self.eps).to(x.dtype)
