"""A trainer for small drafters, whose kernels take longer to launch than to run.

It records the work of a row, for each shape of row, and that of an update, as CUDA graphs. These
read and write fixed places, so rows are copied into theirs, and gradients stay allocated.
"""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dflash.drafter.blocks import Blocks
from dflash.drafter.cost import row_flops
from dflash.system import graphs
from dflash.training.batches import Batch, Batcher
from dflash.training.step import Trainer

MOST_FLOPS = 20e12  # in a row: about 50 ms on an H100, which is enough to hide the launches

Replay = Callable[[], None]


def gains_by_replay(batcher: Batcher) -> bool:
    spec = batcher.spec
    contexts = np.zeros(batcher.row_slots // spec.block_size)
    flops = row_flops(spec, batcher.row_tokens, contexts, spec.block_size, spec.vocab_size)
    return batcher.device.type == "cuda" and flops < MOST_FLOPS


class ReplayingTrainer(Trainer):
    def record(self, empty: Iterable[Batch]) -> None:
        """Before the first step, and before loading a state. `empty` has a row of each shape."""
        self._rows: dict[tuple, tuple[list[Tensor], Replay]] = {}
        self._gradients = []
        for weight in self.drafter.parameters():
            weight.grad = torch.zeros_like(weight)
            self._gradients.append(weight.grad)
        pool = torch.cuda.graph_pool_handle()

        def recorded(work: Replay) -> Replay:
            return graphs.record(work, pool) if graphs.can_record(work) else work

        for batch in empty:
            inputs = _inputs(batch.states, batch.blocks)
            work = partial(super()._add_gradient, batch.states, batch.blocks)
            self._rows[_shapes(inputs)] = inputs, recorded(work)
        self._update = recorded(super()._apply)
        for moment in self.optimizer.state().values():  # Adam has counted the trial runs
            moment.zero_()

    def _add_gradient(self, states: Tensor, blocks: Blocks) -> None:
        inputs = _inputs(states, blocks)
        places, replay = self._rows[_shapes(inputs)]
        torch._foreach_copy_(places, inputs)
        replay()

    def _apply(self) -> None:
        self._update()

    def _drop_gradient(self) -> None:
        torch._foreach_zero_(self._gradients)


def _inputs(states: Tensor, blocks: Blocks) -> list[Tensor]:
    return [states, *vars(blocks).values()]


def _shapes(tensors: list[Tensor]) -> tuple:
    return tuple(tensor.shape for tensor in tensors)
