"""A second lesson for each slot: the target's own state as it chose the slot's token.

A label says little, and a state has a number for every channel. The states are in the row anyway,
as the context of later blocks. The probe serves training only, and is not exported.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash.specs.drafter import DrafterSpec

WEIGHT = 6.0  # of its mean squared error, beside the cross-entropy


class Probe(nn.Module):
    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        width, tap = spec.hidden_size, max(0, len(spec.target_layer_ids) - 2)
        self.weight = nn.Parameter(torch.randn(width, width) / (4 * width**0.5))
        self.channels = slice(tap * width, (tap + 1) * width)  # the last tap adds less to a label

    def losses(self, hidden: Tensor, states: Tensor, scale: Tensor, places: Tensor) -> Tensor:
        """Each slot's, against the row's `states` at its place, their channels times `scale`."""
        scaled = states[:, self.channels] * scale[self.channels]
        wanted = F.rms_norm(scaled, scaled.shape[1:]).to(hidden.dtype)
        errors = F.linear(hidden, self.weight.to(hidden.dtype)) - wanted[places]
        return WEIGHT * errors.square().mean(-1, dtype=torch.float32)
