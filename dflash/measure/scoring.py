"""The figures of an evaluation: acceptance and losslessness."""

from collections.abc import Sequence

import numpy as np
import torch

from dflash.engines.interface import Reply
from dflash.measure.intervals import interval, speedup
from dflash.planning.records import Acceptance, Difference
from dflash.target.kv_cache import Prefill
from dflash.target.model import Target

# Two logits tie if they differ by less than this share of the largest one's size. A single rounding
# is 2**-7 of it in bf16, and those of all the layers add up to a few. fp32 is far finer.
TIE = {torch.bfloat16: 2**-5, torch.float32: 2**-16}
LOOP_TOKENS, LOOP_SHARE = 8, 0.4  # a reply loops if this share of its runs of tokens came before


def acceptance(replies: Sequence[Reply], block_size: int) -> Acceptance:
    commits = np.array([count for reply in replies for count in reply.commits], int)
    steps = len(commits)
    counts = np.array([[sum(r.commits), len(r.commits)] for r in replies if r.commits])
    bounds = interval(counts, np.divide)
    others = [count for reply in replies if not is_looping(reply.tokens) for count in reply.commits]
    return Acceptance(
        acceptance_length=float(commits.mean()) if steps else None,
        acceptance_interval=bounds and np.clip(bounds, 1, block_size).tolist(),
        slot_acceptance=[float((commits > k).mean()) for k in range(1, block_size) if steps],
        checks=steps,
        looping=sum(is_looping(reply.tokens) for reply in replies),
        acceptance_without_loops=float(np.mean(others)) if others else None,
    )


def difference(ours: Sequence[Reply], theirs: Sequence[Reply]) -> Difference | None:
    """The difference in acceptance length between two drafters' replies to the same prompts.

    None if no prompt has a verify step under both.
    """
    samples = np.array(
        [
            [sum(other.commits), len(other.commits), sum(own.commits), len(own.commits)]
            for own, other in zip(ours, theirs, strict=True)
            if own.commits and other.commits
        ]
    )
    if not len(samples):
        return None
    totals, bounds = samples.sum(0), interval(samples, speedup)  # of ours over theirs
    base = float(totals[0] / totals[1])
    return Difference(
        difference=float(totals[2] / totals[3]) - base,
        interval=bounds and [(bound - 1) * base for bound in bounds],
    )


def is_looping(tokens: Sequence[int]) -> bool:
    runs = [tuple(tokens[i : i + LOOP_TOKENS]) for i in range(len(tokens) - LOOP_TOKENS + 1)]
    return len(set(runs)) < (1 - LOOP_SHARE) * len(runs)


@torch.inference_mode()
def divergence_margin(
    target: Target, prompt: Sequence[int], one: list[int], other: list[int]
) -> float | None:
    """The logit gap where two greedy replies first diverge, on TIE's scale; None if they do not."""
    if one == other:
        return None
    shared = next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), None)
    if shared is None:
        return 1.0  # one stopped for no reason
    tokens = torch.tensor([[*prompt, *one[:shared]]], device=target.device)
    positions = torch.arange(tokens.shape[1], device=target.device)[None]
    logits = target.logits(target.forward(tokens, positions, Prefill())[0][0, -1]).float()
    return float((logits.max() - logits[[one[shared], other[shared]]].min()) / logits.abs().max())
