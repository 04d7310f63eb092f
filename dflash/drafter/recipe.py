"""The training recipes, and their schedules. Steps count from 1."""

import math
from dataclasses import dataclass

from dflash.config import Config

WARM_UP = 0.04
GROWTH = ((0.5, 4), (0.85, 8))  # the block size up to each share of the steps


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
    def muon(self) -> bool:
        return self.name != "paper"

    @property
    def scales_context(self) -> bool:
        return self.name == "fast"

    @property
    def growth(self) -> list[tuple[float, int]]:
        """Short blocks first: later slots cannot be learned before earlier ones are."""
        grows = self.name == "fast" and not self.warm
        return [(share, size) for share, size in GROWTH if grows and size < self.block_size]

    @property
    def block_sizes(self) -> list[int]:
        return [*(size for _, size in self.growth), self.block_size]

    def block_size_at(self, step: int) -> int:
        early = (size for share, size in self.growth if step <= share * self.steps)
        return next(early, self.block_size)

    def lr_at(self, step: int) -> float:
        warm = math.ceil(WARM_UP * self.steps)
        if step <= warm:
            return self.peak_lr * step / warm
        if self.name == "fast":
            return self.peak_lr * min(1.0, 2 * (self.steps + 1 - step) / self.steps)
        progress = (step - warm) / (self.steps + 1 - warm)
        return self.peak_lr * (1 + math.cos(math.pi * progress)) / 2
