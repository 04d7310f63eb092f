"""What training measures over fixed rows: the context's scale, and validation acceptance."""

from collections.abc import Iterable

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from dflash.drafter.recipe import Shape
from dflash.training.loader import Batch, Batcher
from dflash.training.step import Trainer


def context_scale(batches: Iterable[Batch], batcher: Batcher) -> Tensor:
    """One over each channel's RMS. A few channels of an LLM are thousands of times the rest."""
    sums = torch.zeros(batcher.spec.context_width + 1, dtype=torch.float64, device=batcher.device)
    for batch in batches:
        for part in batch.states[0].split(1024):
            sums[:-1] += part.double().square().sum(0)
        sums[-1] += batch.text.length
    _sum_over_ranks(sums)
    rms = (sums[:-1] / sums[-1]).sqrt().float()
    return 1 / rms.where(rms > 0, 1.0)


def acceptance_length(trainer: Trainer, batches: Iterable[Batch], batcher: Batcher) -> float | None:
    """Tokens committed per check, if the target wrote these rows' replies with this drafter."""
    size = batcher.spec.block_size
    totals = np.zeros(2)
    for batch in batches:
        anchors, accepted = batch.text.anchors(), []
        for first in range(0, len(anchors), batcher.row_slots // size):
            part = anchors[first : first + batcher.row_slots // size]
            blocks = batcher.blocks(batch.text, part, Shape(size))
            right = (trainer.predict(batch.states, blocks) == blocks.labels) & blocks.valid
            accepted += right.cumprod(1).sum(1)[: len(part)].tolist()
        totals += len(anchors), count_checks(anchors.tolist(), accepted)
    tokens, checks = _sum_over_ranks(torch.from_numpy(totals).to(batcher.device)).tolist()
    return tokens / checks if checks else None


def count_checks(anchors: list[int], accepted: list[int]) -> int:
    """Walk the replies as a server would: each block starts where the one before it ended.

    A mean over all anchors would be higher, since it counts an easy stretch many times.
    """
    checks, reached = 0, 0
    for anchor, drafts in zip(anchors, accepted, strict=True):
        if anchor >= reached:
            checks, reached = checks + 1, anchor + drafts + 1
    return checks


def _sum_over_ranks(tensor: Tensor) -> Tensor:
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor
