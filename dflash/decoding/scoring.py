"""The figures of an evaluation, from its replies."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from dflash.decoding.requests import Reply
from dflash.target.cache import Prefill
from dflash.target.model import Target

# Two logits tie if they differ by less than this share of the largest one's size. A single rounding
# is 2**-7 of it in bf16, and those of all the layers add up to a few. fp32 is far finer.
TIE = {torch.bfloat16: 2**-5, torch.float32: 2**-16}


def acceptance(replies: Sequence[Reply], block_size: int) -> dict[str, Any]:
    """`slot_acceptance` is, for slots 1 and up, the share of checks that accepted the slot."""
    commits = np.array([count for reply in replies for count in reply.commits], int)
    checks = len(commits)
    return {
        "acceptance_length": float(commits.mean()) if checks else None,
        "slot_acceptance": [float((commits > k).mean()) for k in range(1, block_size) if checks],
        "checks": checks,
    }


@torch.inference_mode()
def parting_gap(
    target: Target, prompt: Sequence[int], one: list[int], other: list[int]
) -> float | None:
    """How far from a tie two greedy replies first part, in TIE's terms; None if they do not."""
    if one == other:
        return None
    shared = next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), None)
    if shared is None:
        return 1.0  # one stopped for no reason
    tokens = torch.tensor([[*prompt, *one[:shared]]], device=target.device)
    positions = torch.arange(tokens.shape[1], device=target.device)[None]
    logits = target.logits(target.forward(tokens, positions, Prefill())[0][0, -1]).float()
    return float((logits.max() - logits[[one[shared], other[shared]]].min()) / logits.abs().max())
