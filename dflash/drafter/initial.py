"""What the fast recipe gives a new drafter, beyond random weights."""

import torch
from torch import Tensor

from dflash.drafter.model import Drafter
from dflash.drafter.probe import Probe

LOGIT_SPREAD = 1.2  # the standard deviation of an untrained drafter's logits


@torch.no_grad()
def give_aids(drafter: Drafter, head: Tensor) -> None:
    """A head start for two of its weights, and a probe."""
    # Wide random logits are noise that the first steps would be spent on.
    drafter.norm.weight.fill_(LOGIT_SPREAD / head.var(0).float().sum().sqrt())
    # The taps share one basis, the head's. A context that is mostly their sum stays in it.
    width = drafter.spec.hidden_size
    for tap in drafter.fc.weight.split(width, 1):
        size = tap.std() * width**0.5
        tap.mul_(0.3).diagonal().add_(size)
    with head.device:
        drafter.probe = Probe(drafter.spec)
