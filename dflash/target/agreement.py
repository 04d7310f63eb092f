"""How often the target would itself have chosen the tokens of a text's replies."""

import torch

from dflash.target.kv_cache import Prefill
from dflash.target.model import Target
from dflash.target.sampling import sampling_mass, sampling_settings
from dflash.tokens.sampling import Sampling
from dflash.tokens.shards import Document

MOST_TOKENS = 256  # of one document's replies, so that no document outweighs the others


@torch.no_grad()
def count_agreement(target: Target, document: Document, sampling: Sampling) -> tuple[int, float]:
    """Count the reply tokens that are the target's first choice, and how many are expected to be.

    If the target wrote them greedily, all are.
    """
    places = torch.tensor(document.supervised[1:].nonzero()[0][:MOST_TOKENS], device=target.device)
    if not len(places):
        return 0, 0
    tokens = torch.tensor(document.tokens[: int(places[-1]) + 2], device=target.device).long()
    positions = torch.arange(len(tokens), device=target.device)
    hidden, _ = target.forward(tokens[None], positions[None], Prefill())
    logits = target.logits(hidden[0, places])
    agreed = int((logits.argmax(-1) == tokens[places + 1]).sum())
    if not sampling.temperature:
        return agreed, len(places)
    settings = sampling_settings([sampling]).to(target.device)
    mass = sampling_mass(logits[None], settings, sampling.truncates)
    return agreed, float((mass.amax(-1) / mass.sum(-1)).sum())
