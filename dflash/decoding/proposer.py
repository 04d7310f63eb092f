"""The drafter's part in decoding: it remembers the target's states, and proposes blocks."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash.decoding.cache import Extend, Prefill
from dflash.drafter.model import Drafter
from dflash.target.model import Target


@dataclass
class Proposer:
    drafter: Drafter
    target: Target

    def remember(self, tapped: list[Tensor], positions: Tensor, cache: Prefill | Extend) -> None:
        context = self.drafter.context(torch.cat(tapped, -1))
        rope = self.drafter.rope(positions)
        for index, layer in enumerate(self.drafter.layers):
            k, v = layer.self_attn.context_kv(context, rope)
            cache.store(index, k.transpose(1, 2), v.transpose(1, 2))

    def propose(self, anchors: Tensor, cache: Extend) -> Tensor:
        """From anchors [rows, 1] to whole blocks [rows, block]: each anchor, then its drafts."""
        spec = self.drafter.spec
        tokens = F.pad(anchors, (0, spec.block_size - 1), value=spec.mask_token_id)
        x, rope = self.target.tables.embedding[tokens], self.drafter.rope(cache.positions)
        for index, layer in enumerate(self.drafter.layers):
            x = layer(x, None, rope, partial(cache.attend, index))
        drafts = self.target.head(self.drafter.norm(x[:, 1:])).max(-1).indices
        return torch.cat([anchors, drafts], 1)
