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
    """DSpark's draft head, which biases a slot's logits by the token before it.

    It is initialised to change nothing.
    """

    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.spec = spec
        self.markov_w1 = nn.Embedding(spec.vocab_size, spec.head["markov_rank"])
        self.markov_w2 = nn.Linear(spec.head["markov_rank"], spec.vocab_size, bias=False)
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


class TiedMarkovHead(MarkovHead):
    """A Markov head whose W2 is the target's LM head times `tie` [hidden, rank].

    Of the two, only `tie` is trained. So a new drafter need not learn which tokens are alike, and
    the loss needs no second table. W2 is worked out whenever it is read, and is exported as any
    other.
    """

    def __init__(self, spec: DrafterSpec, lm_head: Tensor) -> None:
        super().__init__(spec)
        self.lm_head = lm_head
        self.tie = nn.Parameter(torch.zeros(spec.hidden_size, spec.head["markov_rank"]))
        self.markov_w2.requires_grad_(False)
        self.register_state_dict_pre_hook(TiedMarkovHead._work_out_w2)

    def choose(self, hidden: Tensor, logits: Tensor, anchors: Tensor) -> Tensor:
        self._work_out_w2()
        return super().choose(hidden, logits, anchors)

    def loss(
        self, hidden: Tensor, blocks: Blocks, cross_entropy: Callable[..., Tensor]
    ) -> tuple[Tensor, float]:
        previous = self.markov_w1(blocks.previous_tokens).to(hidden.dtype)
        return cross_entropy(hidden + F.linear(previous, self.tie.to(hidden.dtype))), 0.0

    @torch.no_grad()
    def _work_out_w2(self, *_: object) -> None:
        self.markov_w2.weight.copy_(self.lm_head @ self.tie.to(self.lm_head.dtype))
