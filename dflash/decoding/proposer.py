"""The drafter's part in decoding: it remembers the target's states, and proposes blocks."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash.drafter.model import Drafter
from dflash.target.cache import Groups, Prefill, Rule
from dflash.target.model import Target


@dataclass
class Proposer:
    drafter: Drafter
    target: Target
    drafts: int | None = None  # if fewer than the drafter was trained for

    @property
    def block_size(self) -> int:
        return self.drafts + 1 if self.drafts else self.drafter.spec.block_size

    def remember(self, tapped: list[Tensor], positions: Tensor, cache: Prefill | Groups) -> None:
        context = self.drafter.context(torch.cat(tapped, -1))
        rope = self.drafter.rope(positions)
        for index, layer in enumerate(self.drafter.layers):
            k, v = layer.self_attn.context_kv(context, rope)
            cache.store(index, k.transpose(1, 2), v.transpose(1, 2))

    def propose(self, anchors: Tensor, cache: Groups) -> Tensor:
        """From anchors [rows, 1] to whole blocks [rows, block]: each anchor, then its drafts."""
        spec = self.drafter.spec
        tokens = F.pad(anchors, (0, self.block_size - 1), value=spec.mask_token_id)
        x = self.target.tables.embedding[tokens] * spec.input_embedding_scale
        rope = self.drafter.rope(cache.positions)
        places = torch.arange(self.block_size, device=x.device) if spec.dflash2 else None
        for index, reach in enumerate(spec.reaches):
            attend = partial(
                cache.attend, index, rule=Rule(window=reach.window, causal=reach.causal)
            )
            x = self.drafter.layers[index](x, None, rope, attend, places)
        drafts = self.drafter.choose(self.drafter.norm(x[:, 1:]), self.target.head, anchors[:, 0])
        return torch.cat([anchors, drafts], 1)
