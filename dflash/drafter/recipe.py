"""The training recipes, and the schedule of a run. docs/recipes.md compares them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from dflash.config import Config

LR_WARMUP = 0.04  # of the steps
FINE_TUNING_LR = 0.2  # of the recipe's
SMALL_STEP = 1024  # slots

Coefficients = Sequence[tuple[float, float, float]]  # a, b and c of ax + bx^3 + cx^5, for each step

NEWTON_SCHULZ: Coefficients = [(3.4445, -4.7750, 2.0315)] * 5  # Muon's original iteration
# Polar Express (arXiv 2505.16932): each step is the best for the range that the one before leaves.
# Four take all singular values from 0.003 to 1 to within a quarter of 1, closer than those five.
POLAR_EXPRESS: Coefficients = [
    (8.0605, -22.0619, 15.5482),
    (3.9332, -2.7576, 0.4978),
    (3.4907, -2.5177, 0.4823),
    (2.5261, -1.8080, 0.4088),
]


@dataclass(frozen=True)
class MuonSettings:
    momentum: float
    coefficients: Coefficients
    lr_factors: dict[str, float] = field(default_factory=dict)  # by the name of a linear layer


@dataclass(frozen=True)
class Recipe:
    lr: float  # at the peak
    decay: Literal["cosine", "linear"]  # linear: flat, and then down over the last half
    slot_weights: Literal["exponential", "dpace"]  # see loss.py
    muon: MuonSettings | None = None  # for the weight matrices; without it, AdamW for everything
    scale_context: bool = False  # divide each channel of the target's states by its RMS
    init_from_head: bool = False  # see model.init_from_head
    probe: bool = False  # add loss.probe_loss
    probe_depth: float = 1.0  # the share of the layers that lie before it
    tied_markov_head: bool = False  # for DSpark
    # Under train.fp8. A drafter may learn the frozen head's rounding, and then miss it when served.
    fp8_head: bool = True
    # Pairs of (share of the steps, block size). Until then, train with that block size, and over a
    # shortlist of the vocabulary. Later slots cannot be learned before earlier ones.
    curriculum: tuple[tuple[float, int], ...] = ()
    lr_growth: float = 1.0  # the most by which a large step raises the rate

    @property
    def always_rounds_the_head(self) -> bool:
        """Whether train.fp8 rounds the target's head in every step, and not only in the last."""
        return self.fp8_head and not self.curriculum

    def for_fine_tuning(self) -> "Recipe":
        """This recipe without the parts that only a new drafter needs.

        The FP8 head is off too: with no shortlist phase, every step would use it.
        """
        return replace(
            self,
            init_from_head=False,
            probe=False,
            tied_markov_head=False,
            fp8_head=False,
            curriculum=(),
            lr_growth=1.0,
        )

    def auto_lr(self, slots: int) -> float:
        """The peak learning rate for steps of `slots` slots.

        The best rate rises with the slots, and not with the drafter's width.
        """
        growth = min(max(slots / SMALL_STEP, 1) ** 0.25, self.lr_growth)
        return float(f"{self.lr * growth:.0e}")  # one digit: the optimum is flat


PAPER = Recipe(lr=6e-4, decay="cosine", slot_weights="exponential")
MUON = Recipe(
    lr=3e-3,
    decay="cosine",
    slot_weights="dpace",
    muon=MuonSettings(0.95, NEWTON_SCHULZ),
    fp8_head=False,
)
FAST = Recipe(
    lr=5e-3,
    decay="linear",
    slot_weights="dpace",
    muon=MuonSettings(
        0.8,
        POLAR_EXPRESS,
        {"q_proj": 2.0, "k_proj": 2.0, "gate_proj": 0.5, "up_proj": 0.5, "kernel_projection": 0.2},
    ),
    scale_context=True,
    init_from_head=True,
    probe=True,
    tied_markov_head=True,
    curriculum=((0.7, 4), (0.92, 8)),
    lr_growth=2.0,
)
FASTER = replace(FAST, probe_depth=0.6)
RECIPES = {"paper": PAPER, "muon": MUON, "fast": FAST, "faster": FASTER}


SHORTLIST_SHARE = 1 / 8  # of the vocabulary, if that has room for a row of distinct tokens


class Phase(NamedTuple):
    """A phase of training: its block size and its loss's vocabulary.

    Each phase has compiled graphs of its own.
    """

    block_size: int
    shortlist: bool = False  # whether the loss is over a part of the vocabulary


@dataclass(frozen=True)
class Schedule:
    """A recipe's learning rate and phase for each of a run's steps, which count from 1."""

    recipe: Recipe
    steps: int
    block_size: int  # of the finished drafter

    @property
    def phases(self) -> list[Phase]:
        return list(dict.fromkeys(phase for _, phase in self._phase_ends()))

    @property
    def last_flat_step(self) -> int:
        """The last step before the learning rate decays, or 0 under cosine decay.

        Up to this step a longer run would be the same, but for its warm-up.
        """
        return self.steps // 2 if self.recipe.decay == "linear" else 0

    def phase_at(self, step: int) -> Phase:
        return next(phase for share, phase in self._phase_ends() if step <= share * self.steps)

    def lr_at(self, step: int) -> float:
        peak, warmup = self.recipe.lr, math.ceil(LR_WARMUP * self.steps)
        if step <= warmup:
            return peak * step / warmup
        if self.recipe.decay == "linear":
            return peak * min(1.0, 2 * (self.steps + 1 - step) / self.steps)
        progress = (step - warmup) / (self.steps + 1 - warmup)
        return peak * (1 + math.cos(math.pi * progress)) / 2

    def _phase_ends(self) -> list[tuple[float, Phase]]:
        early = [
            (share, Phase(min(size, self.block_size), shortlist=True))
            for share, size in self.recipe.curriculum
        ]
        return [*early, (1.0, Phase(self.block_size))]


def choose_schedule(config: Config) -> Schedule:
    train, recipe = config.train, RECIPES[config.train.recipe]
    if config.drafter.init:
        recipe = recipe.for_fine_tuning()
    lr = recipe.auto_lr(train.rows_per_step * train.row_slots) if train.lr == "auto" else train.lr
    share = train.lr_share
    if share == "auto":
        share = FINE_TUNING_LR if config.drafter.init and train.lr == "auto" else 1.0
    return Schedule(replace(recipe, lr=lr * share), train.steps, config.drafter.block_size)
