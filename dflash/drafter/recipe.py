"""The two training recipes, and their schedules. Steps count from 1."""

import math
from dataclasses import dataclass

from dflash.config import Config

WARM_UP = 0.04
GROWTH = ((0.5, 4), (0.85, 8))  # the block size up to each share of the steps


@dataclass(frozen=True)
class Recipe:
    fast: bool
    steps: int
    peak_lr: float
    block_size: int

    @classmethod
    def of(cls, config: Config) -> "Recipe":
        train = config.train
        return cls(train.recipe == "fast", train.steps, train.peak_lr, config.drafter.block_size)

    @property
    def scales_context(self) -> bool:
        return self.fast

    @property
    def block_sizes(self) -> list[int]:
        early = [size for _, size in GROWTH if self.fast and size < self.block_size]
        return [*early, self.block_size]

    def block_size_at(self, step: int) -> int:
        """Short blocks first: later slots cannot be learned before earlier ones are."""
        early = [size for share, size in GROWTH if self.fast and step <= share * self.steps]
        return min([*early, self.block_size])

    def lr_at(self, step: int) -> float:
        warm = math.ceil(WARM_UP * self.steps)
        if step <= warm:
            return self.peak_lr * step / warm
        if self.fast:
            return self.peak_lr * min(1.0, 2 * (self.steps + 1 - step) / self.steps)
        progress = (step - warm) / (self.steps + 1 - warm)
        return self.peak_lr * (1 + math.cos(math.pi * progress)) / 2
