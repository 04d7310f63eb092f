"""Whether the target wrote a text's replies: by its first choices, and by their likelihood."""

import torch
from torch import Tensor

from dflash.target.kv_cache import Prefill
from dflash.target.model import Target
from dflash.target.sampling import sampling_mass, sampling_settings
from dflash.tokens.sampling import Sampling
from dflash.tokens.shards import Document, reply_bounds

MOST_TOKENS = 256  # of one document's replies, so that no document outweighs the others
ROUNDING = 0.02  # the share of tokens that another engine may choose otherwise


@torch.no_grad()
def count_agreement(target: Target, document: Document, sampling: Sampling) -> tuple[int, float]:
    """Count the reply tokens that are the target's first choice, and how many are expected to be.

    If the target wrote them greedily, all are.
    """
    logits, written = _reply_logits(target, document, 0)
    if not len(written):
        return 0, 0
    agreed = int((logits.argmax(-1) == written).sum())
    if not sampling.temperature:
        return agreed, len(written)
    settings = sampling_settings([sampling]).to(target.device)
    mass = sampling_mass(logits[None], settings, sampling.truncates)
    return agreed, float((mass.amax(-1) / mass.sum(-1)).sum())


@torch.no_grad()
def excess_surprise(target: Target, document: Document, sampling: Sampling) -> tuple[float, int]:
    """The last reply's negative log-likelihood less its expected one, and its number of tokens.

    It is near 0 if the target wrote the reply under this sampling.
    """
    logits, written = _reply_logits(target, document, reply_bounds(document)[-1][0])
    settings = sampling_settings([sampling]).to(target.device)
    mass = sampling_mass(logits[None], settings, sampling.truncates)[0]
    mass /= mass.sum(-1, keepdim=True)
    surprise = -((1 - ROUNDING) * mass + ROUNDING * logits.float().softmax(-1)).clamp(1e-9).log()
    return float(surprise.gather(1, written[:, None]).sum() - (mass * surprise).sum()), len(written)


def _reply_logits(target: Target, document: Document, start: int) -> tuple[Tensor, Tensor]:
    """The target's logits for the first reply tokens from `start` on, and those tokens."""
    places = document.supervised[1:].nonzero()[0]
    places = places[places + 1 >= start][:MOST_TOKENS]
    tokens = torch.tensor(document.tokens[: places.max(initial=0) + 2], device=target.device).long()
    positions = torch.arange(len(tokens), device=target.device)
    hidden, _ = target.forward(tokens[None], positions[None], Prefill())
    return target.logits(hidden[0, places]), tokens[places + 1]
