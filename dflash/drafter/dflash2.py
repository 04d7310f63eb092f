"""What DFlash 2 adds: convolutions inside the block, and a selector among each slot's top tokens.

DFlash predicts every slot by itself, so its drafts can be pieces of different replies. Both parts
tell a slot about the one before it. Both start by changing nothing.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash.drafter.spec import DrafterSpec


class Convolution(nn.Module):
    """Depthwise and backward-looking, on the input and on the output of an attention or an MLP."""

    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        size, groups = spec.conv_kernel_size, spec.hidden_size // spec.conv_group_size
        self.base_kernel = nn.Parameter(torch.zeros(2, size, spec.hidden_size))
        self.kernel_projection = nn.Linear(spec.hidden_size, 2 * size * groups, bias=False)
        nn.init.ones_(self.base_kernel[:, 0])
        nn.init.zeros_(self.kernel_projection.weight)

    def forward(self, x: Tensor, places: Tensor, inner: Callable[[Tensor], Tensor]) -> Tensor:
        """x: [rows, slots, hidden]. `places` [slots] number the slots within their blocks."""
        base = self.base_kernel.to(x.dtype)
        taps = F.linear(x, self.kernel_projection.weight.to(x.dtype))
        before, after = taps.unflatten(-1, (*base.shape[:2], -1)).unbind(2)
        return _convolve(inner(_convolve(x, base[0], before, places)), base[1], after, places)


def _convolve(x: Tensor, base: Tensor, taps: Tensor, places: Tensor) -> Tensor:
    """base: [size, hidden], one for each channel; taps: [rows, slots, size, groups]."""
    x, base = (t.unflatten(-1, (taps.shape[-1], -1)) for t in (x, base))
    y = x * (base[0] + taps[:, :, 0, :, None])
    for back in range(1, len(base)):
        earlier = x.roll(back, 1) * (places >= back)[:, None, None]
        y = y + earlier * (base[back] + taps[:, :, back, :, None])
    return y.flatten(-2)


class Candidates(NamedTuple):
    logits: Tensor  # [..., top k]
    tokens: Tensor


class Selector(nn.Module):
    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.top_k, shape = spec.selector_top_k, (spec.vocab_size, spec.selector_rank)
        self.hidden_projection = nn.Linear(spec.hidden_size, spec.selector_rank, bias=False)
        self.predecessor_codebook = nn.Parameter(torch.randn(shape) * 0.1)
        self.successor_codebook = nn.Parameter(torch.zeros(shape))

    def candidates(self, logits: Tensor) -> Candidates:
        """The top k lie in the k runs of tokens with the highest peaks, which are quick to find."""
        run = math.gcd(logits.shape[-1], 64 if logits.shape[-1] >= 64 * self.top_k else 1)
        peaks = logits.unflatten(-1, (-1, run)).amax(-1).topk(self.top_k).indices
        tokens = (peaks[..., None] * run + torch.arange(run, device=logits.device)).flatten(-2)
        best = logits.gather(-1, tokens).topk(self.top_k)
        return Candidates(best.values, tokens.gather(-1, best.indices))

    def walk(self, hidden: Tensor, candidates: Candidates, anchors: Tensor) -> Tensor:
        """Choose each slot's token given the one before. hidden: [blocks, slots, width]."""
        path = [anchors]
        slots = (t.unbind(1) for t in (self._project(hidden), *candidates))
        for projected, logits, tokens in zip(*slots, strict=True):
            scores = self._scores(projected, Candidates(logits, tokens), path[-1])
            path.append(tokens.gather(1, scores.argmax(1, keepdim=True))[:, 0])
        return torch.stack(path[1:], 1)

    def losses(
        self, hidden: Tensor, candidates: Candidates, anchors: Tensor, labels: Tensor
    ) -> Tensor:
        """Cross-entropy among the candidates, given the true token before; 0 if none is right."""
        previous = torch.cat([anchors[:, None], labels[:, :-1]], 1)
        scores = self._scores(self._project(hidden), candidates, previous)
        return -(scores.log_softmax(-1) * (candidates.tokens == labels[..., None])).sum(-1)

    def _project(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.hidden_projection.weight.to(hidden.dtype))

    def _scores(self, projected: Tensor, candidates: Candidates, previous: Tensor) -> Tensor:
        query = F.embedding(previous, self.predecessor_codebook) * projected
        successors = F.embedding(candidates.tokens, self.successor_codebook)
        return candidates.logits.float() + (successors * query[..., None, :]).sum(-1)
