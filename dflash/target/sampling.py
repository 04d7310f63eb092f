"""The distribution from which the target samples: temperature, then top_k, then top_p, as vLLM."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dflash.tokens.sampling import Sampling

LEAST_TEMPERATURE = 1e-5  # logits divided by less might overflow


def sampling_settings(samplings: Sequence[Sampling]) -> Tensor:
    """Each sequence's temperature, top_k and top_p, as [batch, 3]."""
    return torch.tensor(
        [
            (max(one.temperature, LEAST_TEMPERATURE), one.top_k or torch.inf, one.top_p)
            for one in samplings
        ]
    )


def sampling_mass(logits: Tensor, settings: Tensor, truncates: bool) -> Tensor:
    """The probability of each token [batch, positions, vocabulary], up to a factor.

    Unless any sequence `truncates`, the vocabulary need not be sorted.
    """
    temperature, top_k, top_p = settings.T[:, :, None, None]
    mass = (logits.float() / temperature).softmax(-1)
    if not truncates:
        return mass
    ranked, order = mass.sort(-1, descending=True)
    ranked *= torch.arange(mass.shape[-1], device=mass.device) < top_k
    reached = ranked.cumsum(-1)
    ranked *= reached - ranked < top_p * reached[..., -1:]  # the token that crosses top_p stays
    return mass.scatter_(-1, order, ranked)
