"""The figures of an evaluation: acceptance, losslessness, and speed without the prefill."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from dflash.engines.decoder import SpeculativeDecoder
from dflash.engines.interface import Reply, Request
from dflash.engines.intervals import interval, speedup
from dflash.planning.records import Acceptance, Difference, DraftLength, Speed
from dflash.target.kv_cache import Prefill
from dflash.target.model import Target

# Two logits tie if they differ by less than this share of the largest one's size. A single rounding
# is 2**-7 of it in bf16, and those of all the layers add up to a few. fp32 is far finer.
TIE = {torch.bfloat16: 2**-5, torch.float32: 2**-16}
LOOP_TOKENS, LOOP_SHARE = 8, 0.4  # a reply loops if this share of its runs of tokens came before


DRAFT_LENGTHS = (1, 2, 3, 5, 7, 11, 15, 23, 31, 63)
PROBE_TOKENS = {"cpu": 8, "cuda": 64}


Timing = tuple[int, float]  # tokens and seconds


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
    """From two drafters' replies to the same prompts. None if none has a verify step."""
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


def speed(timings: Sequence[Sequence[float]]) -> Speed:
    """From each timed prompt's tokens and seconds: plain, and then with the drafter."""

    samples = np.array([timing for timing in timings if all(timing)])
    if not len(samples):
        return Speed(
            speedup=None, speedup_interval=None, plain_tokens_per_s=None, tokens_per_s=None
        )
    totals = samples.sum(0).tolist()
    return Speed(
        speedup=speedup(*totals),
        speedup_interval=interval(samples, speedup),
        plain_tokens_per_s=totals[0] / totals[1],
        tokens_per_s=totals[2] / totals[3],
    )


def is_looping(tokens: Sequence[int]) -> bool:
    runs = [tuple(tokens[i : i + LOOP_TOKENS]) for i in range(len(tokens) - LOOP_TOKENS + 1)]
    return len(set(runs)) < (1 - LOOP_SHARE) * len(runs)


@torch.inference_mode()
def divergence_margin(
    target: Target, prompt: Sequence[int], one: list[int], other: list[int]
) -> float | None:
    """How far from a tie two greedy replies first diverge, as TIE measures; None if they do not."""
    if one == other:
        return None
    shared = next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), None)
    if shared is None:
        return 1.0  # one stopped for no reason
    tokens = torch.tensor([[*prompt, *one[:shared]]], device=target.device)
    positions = torch.arange(tokens.shape[1], device=target.device)[None]
    logits = target.logits(target.forward(tokens, positions, Prefill())[0][0, -1]).float()
    return float((logits.max() - logits[[one[shared], other[shared]]].min()) / logits.abs().max())


def timed(decoder: SpeculativeDecoder, request: Request) -> tuple[Reply, float]:
    decoder.step_seconds = 0.0
    (reply,) = decoder.decode([request])
    return reply, decoder.step_seconds


def time_in_turns(
    decoders: Sequence[SpeculativeDecoder], requests: list[Request]
) -> list[list[Timing]]:
    """For each request, each decoder's timing. In turns, so that a busy machine slows all alike."""
    for decoder in decoders if requests else ():
        timed(decoder, replace(requests[0], max_new_tokens=4))  # first calls are slow
    runs = ([timed(decoder, request) for decoder in decoders] for request in requests)
    return [[(sum(reply.commits), seconds) for reply, seconds in own] for own in runs]


def draft_lengths(
    decoder: SpeculativeDecoder, request: Request, slots: list[float]
) -> list[DraftLength]:
    """What fewer drafts would give: the measured time of a step, and the slots' acceptance."""
    if not (decoder.proposer and slots):
        return []
    useful = max(1, sum(share > 0 for share in slots))
    lengths = sorted({*(k for k in DRAFT_LENGTHS if k < useful), useful})
    proposers = {0: None} | {k: replace(decoder.proposer, drafts=k) for k in lengths}
    decoders = {k: replace(decoder, stop_tokens=[], proposer=p) for k, p in proposers.items()}
    probe = replace(request, max_new_tokens=PROBE_TOKENS[decoder.device.type])
    best = dict.fromkeys(decoders, math.inf)
    for drafts, one in [*decoders.items()] * 2:
        reply, seconds = timed(one, probe)
        best[drafts] = min(best[drafts], seconds / len(reply.commits))
    # Fewer drafts cannot take longer. Where they seem to, the machine was busy.
    best = {k: min(seconds for more, seconds in best.items() if more >= k) for k in best}
    return [
        DraftLength(
            drafts=k,
            acceptance_length=(length := 1 + sum(slots[:k])),
            check_ms=1000 * best[k],
            speedup=length * best[0] / best[k],
        )
        for k in lengths
    ]
