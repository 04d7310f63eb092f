"""The training recipes, and their schedules. Steps count from 1."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from dflash.config import Config
from dflash.drafter.optimizer import QUICK_MUON, USUAL_MUON, MuonSettings

WARM_UP = 0.04
# Up to each share of the steps, the block size. Later slots cannot be learned before earlier ones.
GROWTH = ((0.7, 4), (0.92, 8))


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
