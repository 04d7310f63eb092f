"""Linear attention as in Qwen3.5 and 3.6: a short convolution, and then the gated delta rule.

Its state cannot be cropped as keys can. So a run of tokens is read first, and the state moves on
only when it is known how many are accepted. Padding is handled alike, and never reaches the state.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64  # tokens of a prompt that are read at a time


class State(NamedTuple):
    memory: Tensor  # [batch, heads, key width, value width], fp32
    inputs: Tensor  # [batch, taps - 1, channels], the last that the convolution saw


class _Chunk(NamedTuple):
    keys: Tensor  # [batch, heads, tokens, key width]
    updates: Tensor  # what each token adds to the memory under its key
    faded: Tensor  # [batch, heads, tokens] the logarithm of the decay since the chunk's start

    def write(self, memory: Tensor, counts: Tensor) -> Tensor:
        """The memory after each sequence's first `counts` tokens."""
        counts = counts.clamp(0, self.keys.shape[2])[:, None, None]
        total = F.pad(self.faded, (1, 0)).take_along_dim(counts, 2)
        later = torch.arange(self.keys.shape[2], device=counts.device) >= counts
        weights = (total - self.faded).masked_fill(later, -torch.inf).exp()
        return memory * total.exp()[..., None] + (self.keys * weights[..., None]).mT @ self.updates


Advance = Callable[[Tensor], State]  # the state after each sequence's first few tokens


def is_recurrent(module: Any) -> bool:
    return hasattr(module, "in_proj_qkv") and hasattr(module, "A_log")


def blank(module: Any, batch_size: int, like: Tensor) -> State:
    shape = batch_size, module.num_v_heads, module.head_k_dim, module.head_v_dim
    inputs = like.new_zeros(batch_size, module.conv_kernel_size - 1, module.conv_dim)
    return State(like.new_zeros(shape, dtype=torch.float32), inputs)


def read(module: Any, x: Tensor, state: State) -> tuple[Tensor, Advance]:
    """The layer's output for x [batch, tokens, hidden], which follows `state`."""
    (batch_size, length, _), history = x.shape, state.inputs.shape[1]
    inputs = torch.cat([state.inputs, module.in_proj_qkv(x)], 1)
    mixed = F.silu(F.conv1d(inputs.mT, module.conv1d.weight, groups=module.conv_dim)).mT
    q, k, v = mixed.split([module.key_dim, module.key_dim, module.value_dim], -1)
    q, k = (_unit_heads(module, t) for t in (q, k))
    v = v.unflatten(-1, (module.num_v_heads, -1)).transpose(1, 2).float()
    strength = module.in_proj_b(x).sigmoid().mT.float()
    decay = -module.A_log.float().exp() * F.softplus(module.in_proj_a(x).float() + module.dt_bias)
    parts = (t.split(CHUNK, 2) for t in (q * module.head_k_dim**-0.5, k, v, strength, decay.mT))

    memory, outputs = state.memory, []
    chunks: list[_Chunk] = []
    for chunk_q, chunk_k, chunk_v, beta, gates in zip(*parts, strict=True):
        if chunks:
            memory = chunks[-1].write(memory, x.new_full([batch_size], CHUNK, dtype=torch.long))
        faded = gates.cumsum(-1)
        output, updates = _delta_rule(memory, chunk_q, chunk_k, chunk_v, beta, faded)
        outputs.append(output)
        chunks.append(_Chunk(chunk_k, updates, faded))

    def advance(counts: Tensor) -> State:
        memory = state.memory
        for number, chunk in enumerate(chunks):
            memory = chunk.write(memory, counts - number * CHUNK)
        last = counts[:, None] + torch.arange(history, device=x.device)
        return State(memory, inputs.take_along_dim(last[:, :, None], 1))

    y = torch.cat(outputs, 2).transpose(1, 2).reshape(-1, module.head_v_dim).to(x.dtype)
    y = module.norm(y, module.in_proj_z(x).reshape(y.shape))
    return module.out_proj(y.view(batch_size, length, -1)), advance


def _unit_heads(module: Any, x: Tensor) -> Tensor:
    x = x.unflatten(-1, (module.num_k_heads, -1)).transpose(1, 2).float()
    x = x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    group = module.num_v_heads // module.num_k_heads
    return x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2)


def _delta_rule(
    memory: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, faded: Tensor
) -> tuple[Tensor, Tensor]:
    """Each token's output, and what it adds to the memory under its key.

    That is beta times its value, less what the memory gives for its key by then. So it depends on
    the additions before it, and all of them together solve one triangular system.
    """
    since_start = faded.exp()[..., None]
    between = (faded[..., :, None] - faded[..., None, :]).tril().exp().tril()
    updates = beta[..., None] * (v - since_start * (k @ memory))
    if k.shape[2] > 1:
        overlap = beta[..., None] * between * (k @ k.mT)
        updates = torch.linalg.solve_triangular(overlap, updates, upper=False, unitriangular=True)
    return since_start * (q @ memory) + (between * (q @ k.mT)) @ updates, updates
