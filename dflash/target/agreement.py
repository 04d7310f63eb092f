"""How often the target would itself have chosen the tokens of a text's replies."""

import torch

from dflash.target.kv_cache import Prefill
from dflash.target.model import Target
from dflash.tokens.shards import Document

MOST_TOKENS = 256  # of one document's replies, so that no document outweighs the others


@torch.no_grad()
def count_agreement(target: Target, document: Document) -> tuple[int, int]:
    """Count the reply tokens that are the target's first choice, and all that were looked at."""
    places = torch.tensor(document.supervised[1:].nonzero()[0][:MOST_TOKENS], device=target.device)
    if not len(places):
        return 0, 0
    tokens = torch.tensor(document.tokens[: int(places[-1]) + 2], device=target.device).long()
    positions = torch.arange(len(tokens), device=target.device)
    hidden, _ = target.forward(tokens[None], positions[None], Prefill())
    chosen = target.logits(hidden[0, places]).argmax(-1)
    return int((chosen == tokens[places + 1]).sum()), len(places)
