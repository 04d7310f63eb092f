"""A loss on the total variation distance to the target, for long_runs.py to try.

It takes nine tenths of the cross-entropy's place, for DFlash. The slots' weights stay those of the
cross-entropy.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM

from dflash.drafter.loss import CrossEntropy, RowLoss, chunk_size, row_loss
from dflash.drafter.mask import Blocks
from dflash.planning.experiment import Experiment
from dflash.system import machine
from dflash.system.device import open_device
from dflash.training.loader import Batch
from dflash.training.step import Trainer

SHARE = 0.9


class Teacher:
    """The target, as transformers runs it. No shard has its last states, so it reads each row."""

    def __init__(self, experiment: Experiment) -> None:
        folder, row_tokens = experiment.target_folder, experiment.config.train.row_tokens
        device = open_device(experiment.gpus > 0, machine.cores())
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=experiment.dtype).to(device)
        self.head = self.model.requires_grad_(False).get_output_embeddings().weight
        self.states = self.head.new_zeros(row_tokens, self.head.shape[1])  # CUDA graphs read it

    def read(self, batch: Batch) -> None:
        row = (batch.row.tokens, batch.row.positions)
        tokens, positions = (torch.tensor(one, device=self.head.device).long()[None] for one in row)
        found = self.model.base_model(tokens, position_ids=positions, use_cache=False)
        self.states.copy_(found.last_hidden_state[0])

    def distance(self, hidden: Tensor, blocks: Blocks, shortlist: Tensor | None) -> Tensor:
        head = self.head if shortlist is None else self.head[shortlist]

        def of_chunk(*states: Tensor) -> Tensor:
            ours, theirs = ((one @ head.T).softmax(-1, dtype=torch.float32) for one in states)
            return 1 - torch.minimum(ours, theirs).sum(1)

        run = partial(checkpoint, of_chunk, use_reentrant=False, preserve_rng_state=False)
        both = hidden, self.states[blocks.label_sources.flatten()]
        chunks = (one.split(chunk_size(head)) for one in both)
        return torch.cat([run(*chunk) for chunk in zip(*chunks, strict=True)])


@contextmanager
def trained_on_distance(teacher: Teacher) -> Iterator[None]:
    accumulate = Trainer.accumulate

    def reading(trainer: Trainer, batch: Batch, last: bool = True) -> None:
        teacher.read(batch)
        accumulate(trainer, batch, last)

    def loss(*given: Any) -> RowLoss:
        *rest, blocks, weighting, cross_entropy = given
        return row_loss(*rest, blocks, weighting, partial(mixed, cross_entropy, blocks))

    def mixed(own: CrossEntropy, blocks: Blocks, *given: Any) -> Tensor:
        (hidden, _, shortlist, *_), plain = given, own(*given)
        mix = SHARE * teacher.distance(hidden, blocks, shortlist) + (1 - SHARE) * plain
        return plain.detach() + mix - mix.detach()

    with patch("dflash.training.step.row_loss", loss), patch.object(Trainer, "accumulate", reading):
        yield
