"""The training recipes, and their schedules. Steps count from 1."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dflash.config import Config

WARM_UP = 0.04
# Up to each share of the steps, the block size. Later slots cannot be learned before earlier ones.
GROWTH = ((0.7, 4), (0.92, 8))


Polynomials = Sequence[tuple[float, float, float]]  # a, b and c of ax + bx^3 + cx^5


@dataclass(frozen=True)
class MuonSettings:
    momentum: float
    polynomials: Polynomials  # applied in turn to the singular values
    rates: dict[str, float] = field(default_factory=dict)  # factors, by the name of a linear map


USUAL_MUON = MuonSettings(0.95, [(3.4445, -4.7750, 2.0315)] * 5)


QUICK_MUON = MuonSettings(
    0.8,
    # Each is the best for the range that the one before leaves (arXiv 2505.16932). So four take
    # all from 0.003 to 1 to within a quarter of 1, which is closer than the usual five come.
    [
        (8.0605, -22.0619, 15.5482),
        (3.9332, -2.7576, 0.4978),
        (3.4907, -2.5177, 0.4823),
        (2.5261, -1.8080, 0.4088),
    ],
    {"q_proj": 2.0, "k_proj": 2.0, "gate_proj": 0.5, "up_proj": 0.5, "kernel_projection": 0.2},
)


class Shape(NamedTuple):
    """Of the rows of a step."""

    block_size: int
    shortlist: bool = False  # whether the loss is over a part of the vocabulary


@dataclass(frozen=True)
class Recipe:
    name: str
    steps: int
    peak_lr: float
    block_size: int
    warm: bool = False  # whether it starts from a trained drafter

    @classmethod
    def of(cls, config: Config) -> "Recipe":
        train, drafter = config.train, config.drafter
        return cls(
            train.recipe, train.steps, config.peak_lr, drafter.block_size, bool(drafter.init)
        )

    @property
    def muon(self) -> MuonSettings | None:
        return {"fast": QUICK_MUON, "muon": USUAL_MUON}.get(self.name)

    @property
    def scales_context(self) -> bool:
        return self.name == "fast"

    @property
    def aided(self) -> bool:
        """With the aids for a new drafter: short blocks, a shortlist, a head start and a probe."""
        return self.name == "fast" and not self.warm

    @property
    def shapes(self) -> list[Shape]:
        return list(dict.fromkeys(shape for _, shape in self._phases()))

    def shape_at(self, step: int) -> Shape:
        return next(shape for share, shape in self._phases() if step <= share * self.steps)

    def lr_at(self, step: int) -> float:
        warm = math.ceil(WARM_UP * self.steps)
        if step <= warm:
            return self.peak_lr * step / warm
        if self.name == "fast":
            return self.peak_lr * min(1.0, 2 * (self.steps + 1 - step) / self.steps)
        progress = (step - warm) / (self.steps + 1 - warm)
        return self.peak_lr * (1 + math.cos(math.pi * progress)) / 2

    def _phases(self) -> list[tuple[float, Shape]]:
        early = [(share, Shape(min(size, self.block_size), True)) for share, size in GROWTH]
        return [*(early if self.aided else []), (1.0, Shape(self.block_size))]
