"""The sampler, which decides which excerpts make up which row of which step.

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
from dflash.drafter.spec import DrafterSpec
from dflash.errors import UserError
from dflash.planning.topology import Layout
from dflash.tokens.excerpts import Span, excerpt_spans
from dflash.tokens.packing import pack
from dflash.tokens.shards import Corpus

CALIBRATION_TOKENS = 16384


@dataclass(frozen=True)
class RowPlan:
    """The plan of one packed row."""

    excerpts: tuple[Span, ...]
    phase: Phase
    seed: tuple[int, ...]  # of its anchors


class RowSampler:
    def __init__(self, config: Config, spans: np.ndarray, validation: np.ndarray) -> None:
        """`spans` are those of `excerpt_spans`, and `validation` is a mask of the documents."""
        if validation[spans[:, 0]].all():
            raise UserError("Every reply of two tokens is in the validation split. Add more data.")
        self.config, self.spans, self.lengths = config, spans, spans[:, 3] - spans[:, 1]
        self.firsts = spans[:, 0].searchsorted(np.arange(len(validation) + 1))  # of each document
        self.schedule = choose_schedule(config)
        self.training = np.flatnonzero(~validation)
        rows = -(-CALIBRATION_TOKENS // config.train.row_tokens)
        self.calibration = self._fixed(np.random.default_rng(0).permutation(self.training), rows)
        self.validation = self._fixed(np.flatnonzero(validation), config.train.validation_rows)

    @classmethod
    def of(cls, config: Config, spec: DrafterSpec, corpus: Corpus) -> "RowSampler":
        window = (spec.sliding_window or 0) if config.window else 0
        spans = excerpt_spans(corpus, window, config.train.row_tokens)
        return cls(config, spans, corpus.validation)

    @property
    def read_per_token(self) -> float:
        """About how many tokens a streaming target reads for each that the drafter trains on."""
        lasts = self.spans[np.unique(self.firsts)[1:] - 1]
        return max(1.0, lasts[:, 3].sum() / self.lengths.sum())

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

    def _epoch(self, number: int) -> Iterator[tuple[Span, ...]]:
        order = np.random.default_rng((self.config.seed, number)).permutation(self.training)
        return self._rows(order)

    def _rows(self, documents: np.ndarray) -> Iterator[tuple[Span, ...]]:
        """Pack these documents' excerpts. Those of one stay near, so that one reading serves."""
        bounds = zip(self.firsts[documents], self.firsts[documents + 1], strict=True)
        excerpts = itertools.chain.from_iterable(itertools.starmap(range, bounds))
        for row in pack(excerpts, self.lengths, self.config.train.row_tokens):
            yield tuple(map(Span._make, self.spans[list(row)].tolist()))

    def _fixed(self, documents: np.ndarray, rows: int) -> list[RowPlan]:
        phase = Phase(self.schedule.block_size)
        return [RowPlan(row, phase, (0,)) for row in itertools.islice(self._rows(documents), rows)]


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
