"""What DSpark adds: a Markov head, which tells each slot the token that was drafted before it.

    logits += W2 · W1[previous token]

The layers still run once for a block. Training gives the head the true previous token, so its slots
stay parallel. Decoding walks the block from its anchor.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash.drafter.mask import Blocks
from dflash.drafter.spec import DrafterSpec
from dflash.target.head import soft_cap


class MarkovHead(nn.Module):
    """It is initialised to change nothing."""

    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.spec = spec
        self.markov_w1 = nn.Embedding(spec.vocab_size, spec.markov_rank)
        self.markov_w2 = nn.Linear(spec.markov_rank, spec.vocab_size, bias=False)
        nn.init.normal_(self.markov_w1.weight, std=0.1)
        nn.init.zeros_(self.markov_w2.weight)

    def choose(self, hidden: Tensor, logits: Tensor, anchors: Tensor) -> Tensor:
        if self.spec.output_multiplier != 1:
            logits = logits * self.spec.output_multiplier
        w2, path = self.markov_w2.weight.to(logits.dtype), [anchors]
        for slot_logits in soft_cap(logits, self.spec.final_logit_softcapping).unbind(1):
            bias = F.linear(self.markov_w1(path[-1]).to(w2.dtype), w2)
            path.append((slot_logits + bias).max(-1).indices)
        return torch.stack(path[1:], 1)

    def loss(
        self, hidden: Tensor, blocks: Blocks, cross_entropy: Callable[..., Tensor]
    ) -> tuple[Tensor, float]:
        previous = self.markov_w1(blocks.previous_tokens).flatten(0, 1)
        return cross_entropy(hidden, bias=(previous, self.markov_w2.weight)), 0.0
