"""What training measures over fixed rows: the context's scale, and the validation acceptance."""

from collections.abc import Iterable

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from dflash.drafter.recipe import Phase
from dflash.training.loader import Batch, Collator
from dflash.training.step import Trainer


def context_scale(batches: Iterable[Batch], collator: Collator) -> Tensor:
    """The scale for each channel of the target's states: one over its RMS.

    A few channels of an LLM are thousands of times the rest.
    """
    sums = torch.zeros(collator.spec.context_width + 1, dtype=torch.float64, device=collator.device)
    for batch in batches:
        for part in batch.states[0].split(1024):
            sums[:-1] += part.double().square().sum(0)
        sums[-1] += batch.row.length
    _sum_over_ranks(sums)
    rms = (sums[:-1] / sums[-1]).sqrt().float()
    return 1 / rms.where(rms > 0, 1.0)


def acceptance_length(
    trainer: Trainer, batches: Iterable[Batch], collator: Collator
) -> float | None:
    """Tokens committed per verify step, if the target wrote these replies with this drafter."""
    size = collator.spec.block_size
    totals = np.zeros(2)
    for batch in batches:
        anchors, accepted = batch.row.anchors(), []
        for first in range(0, len(anchors), collator.row_slots // size):
            part = anchors[first : first + collator.row_slots // size]
            blocks = collator.blocks(batch.row, part, Phase(size))
            right = (trainer.predict(batch.states, blocks) == blocks.labels) & blocks.valid
            accepted += right.cumprod(1).sum(1)[: len(part)].tolist()
        totals += len(anchors), count_verify_steps(anchors.tolist(), accepted)
    tokens, verify_steps = _sum_over_ranks(torch.from_numpy(totals).to(collator.device)).tolist()
    return tokens / verify_steps if verify_steps else None


def count_verify_steps(anchors: list[int], accepted: list[int]) -> int:
    """Count a server's verify steps over these replies: each block starts where the last ended.

    A mean over all anchors would be higher, since it counts an easy stretch many times.
    """
    steps, reached = 0, 0
    for anchor, drafts in zip(anchors, accepted, strict=True):
        if anchor >= reached:
            steps, reached = steps + 1, anchor + drafts + 1
    return steps


def _sum_over_ranks(tensor: Tensor) -> Tensor:
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor
