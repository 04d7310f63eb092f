"""What DFlash 2 adds: convolutions inside the block, and a selector among each slot's top tokens.

DFlash predicts every slot independently, so its drafts can be pieces of different replies. Both
parts tell a slot about the one before it. Both are initialised to change nothing.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash.drafter.mask import Blocks
from dflash.drafter.spec import DrafterSpec
from dflash.target.head import soft_cap


class Convolution(nn.Module):
    """A depthwise causal convolution, on the input and on the output of an attention or an MLP."""

    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        size, groups = (
            spec.head["conv_kernel_size"],
            spec.hidden_size // spec.head["conv_group_size"],
        )
        self.base_kernel = nn.Parameter(torch.zeros(2, size, spec.hidden_size))
        self.kernel_projection = nn.Linear(spec.hidden_size, 2 * size * groups, bias=False)
        nn.init.ones_(self.base_kernel[:, 0])
        nn.init.zeros_(self.kernel_projection.weight)

    def forward(
        self, x: Tensor, block_offsets: Tensor, inner: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Apply `inner` to x, with a convolution before it and after it.

        x: [batch, slots, hidden]. `block_offsets` [slots] number them within their blocks.
        """
        base = self.base_kernel.to(x.dtype)
        dynamic = F.linear(x, self.kernel_projection.weight.to(x.dtype))
        before, after = dynamic.unflatten(-1, (*base.shape[:2], -1)).unbind(2)
        return _convolve(
            inner(_convolve(x, base[0], before, block_offsets)), base[1], after, block_offsets
        )


def _convolve(x: Tensor, base: Tensor, dynamic: Tensor, block_offsets: Tensor) -> Tensor:
    """Convolve x causally within each block.

    The kernel is base [size, hidden] plus dynamic [batch, slots, size, groups], made from x.
    """
    x, base = (t.unflatten(-1, (dynamic.shape[-1], -1)) for t in (x, base))
    y = x * (base[0] + dynamic[:, :, 0, :, None])
    for back in range(1, len(base)):
        earlier = x.roll(back, 1) * (block_offsets >= back)[:, None, None]
        y = y + earlier * (base[back] + dynamic[:, :, back, :, None])
    return y.flatten(-2)


class Candidates(NamedTuple):
    logits: Tensor  # [..., top k]
    tokens: Tensor


class Selector(nn.Module):
    """A draft head that rescores each slot's top k tokens, given the token drafted before it."""

    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.spec, shape = spec, (spec.vocab_size, spec.head["selector_rank"])
        self.hidden_projection = nn.Linear(spec.hidden_size, spec.head["selector_rank"], bias=False)
        self.predecessor_codebook = nn.Parameter(torch.randn(shape) * 0.1)
        self.successor_codebook = nn.Parameter(torch.zeros(shape))

    def choose(self, hidden: Tensor, logits: Tensor, anchors: Tensor) -> Tensor:
        """Walk each block from its anchor, taking the best successor at every slot."""
        top, tokens = self.candidates(logits)
        top = soft_cap(top * self.spec.output_multiplier, self.spec.final_logit_softcapping)
        path = [anchors]
        slots = (t.unbind(1) for t in (self._project(hidden), top, tokens))
        for projected, slot_logits, slot_tokens in zip(*slots, strict=True):
            scores = self._scores(projected, Candidates(slot_logits, slot_tokens), path[-1])
            path.append(slot_tokens.gather(1, scores.argmax(1, keepdim=True))[:, 0])
        return torch.stack(path[1:], 1)

    def loss(
        self, hidden: Tensor, blocks: Blocks, cross_entropy: Callable[..., Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Each slot's token loss, and the selector's own cross-entropy among the candidates.

        The selector is given the true token before each slot. Its loss is 0 where no candidate is
        right.
        """
        labels, chunks = blocks.labels, []
        token_loss = cross_entropy(hidden, on_logits=lambda x: chunks.append(self.candidates(x)))
        top, tokens = (torch.cat(c).unflatten(0, labels.shape) for c in zip(*chunks, strict=True))
        if len(blocks.shortlist):
            tokens = blocks.shortlist[tokens]
        scores = self._scores(
            self._project(hidden), Candidates(top, tokens), blocks.previous_tokens
        )
        return token_loss, -(scores.log_softmax(-1) * (tokens == labels[..., None])).sum(-1)

    def candidates(self, logits: Tensor) -> Candidates:
        """Each slot's top k tokens and their logits.

        They lie in the k runs of tokens with the highest peaks, which are quick to find.
        """
        top_k = self.spec.head["selector_top_k"]
        run = math.gcd(logits.shape[-1], 64 if logits.shape[-1] >= 64 * top_k else 1)
        peaks = logits.unflatten(-1, (-1, run)).amax(-1).topk(top_k).indices
        tokens = (peaks[..., None] * run + torch.arange(run, device=logits.device)).flatten(-2)
        best = logits.gather(-1, tokens).topk(top_k)
        return Candidates(best.values, tokens.gather(-1, best.indices))

    def _project(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.hidden_projection.weight.to(hidden.dtype))

    def _scores(self, projected: Tensor, candidates: Candidates, previous: Tensor) -> Tensor:
        query = F.embedding(previous, self.predecessor_codebook) * projected
        successors = F.embedding(candidates.tokens, self.successor_codebook)
        return candidates.logits.float() + (successors * query[..., None, :]).sum(-1)
