"""The sampler, which decides which documents make up which row of which step.

All of it follows from the seed and the step number, and none from the ranks. So every rank, a
streaming target and a resumed run work out the same rows without talking to each other, and a
checkpoint needs no random state.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from dflash.config import Config
from dflash.drafter.recipe import Phase, choose_schedule
from dflash.planning.topology import Layout
from dflash.tokens.packing import pack

CALIBRATION_TOKENS = 16384


@dataclass(frozen=True)
class RowPlan:
    """The plan of one packed row."""

    documents: tuple[int, ...]  # indices into the corpus
    phase: Phase
    seed: tuple[int, ...]  # of its anchors


class RowSampler:
    def __init__(self, config: Config, lengths: np.ndarray, validation: np.ndarray) -> None:
        self.config, self.lengths = config, lengths
        self.schedule = choose_schedule(config)
        self.training = np.flatnonzero(~validation)
        rows = -(-CALIBRATION_TOKENS // config.train.row_tokens)
        self.calibration = self._fixed(np.random.default_rng(0).permutation(self.training), rows)
        self.validation = self._fixed(np.flatnonzero(validation), config.train.validation_rows)

    def validates(self, step: int) -> bool:
        due = step % self.config.train.validate_every == 0 or step == self.config.train.steps
        return due and bool(self.validation)

    def groups(self, done: int) -> Iterator[list[RowPlan]]:
        """All rows that training asks for after step `done`, in order.

        A group is the rows of a step, of a validation, or of the context scale. Ranks share each.
        """
        if done == 0 and self.schedule.recipe.scale_context:
            yield self.calibration
        size = self.config.train.rows_per_step
        epochs = itertools.chain.from_iterable(map(self._epoch, itertools.count()))
        stream = itertools.islice(epochs, done * size, None)
        for step in range(done + 1, self.config.train.steps + 1):
            phase = self.schedule.phase_at(step)
            yield [RowPlan(next(stream), phase, (self.config.seed, step, i)) for i in range(size)]
            if self.validates(step):
                yield self.validation

    def rows_in_an_epoch(self) -> int:
        return sum(1 for _ in self._epoch(0))

    def _epoch(self, number: int) -> Iterator[tuple[int, ...]]:
        order = np.random.default_rng((self.config.seed, number)).permutation(self.training)
        return pack(order.tolist(), self.lengths, self.config.train.row_tokens)

    def _fixed(self, documents: np.ndarray, rows: int) -> list[RowPlan]:
        packed = pack(documents.tolist(), self.lengths, self.config.train.row_tokens)
        phase = Phase(self.schedule.block_size)
        return [RowPlan(row, phase, (0,)) for row in itertools.islice(packed, rows)]


def node_rows(
    groups: Iterable[list[RowPlan]], node: int, layout: Layout
) -> Iterator[tuple[int, int, RowPlan]]:
    """One node's rows: each with its number on that node, and the drafter rank that takes it."""
    numbers = itertools.count()
    for group in groups:
        for index, row in enumerate(group):
            owner = index % (layout.nodes * layout.drafters)
            if owner // layout.drafters == node:
                yield next(numbers), owner, row
