"""The figures of an evaluation, from its replies."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dflash.engines.decoder import Engine
from dflash.engines.interface import Reply, Request
from dflash.target.kv_cache import Prefill
from dflash.target.model import Target

# Two logits tie if they differ by less than this share of the largest one's size. A single rounding
# is 2**-7 of it in bf16, and those of all the layers add up to a few. fp32 is far finer.
TIE = {torch.bfloat16: 2**-5, torch.float32: 2**-16}
# Student's t for a 95% interval, by degrees of freedom.
T95 = {
    1: 12.71,
    2: 4.30,
    3: 3.18,
    4: 2.78,
    5: 2.57,
    7: 2.36,
    10: 2.23,
    20: 2.09,
    60: 2.0,
    999: 1.96,
}
LOOP_TOKENS, LOOP_SHARE = 8, 0.4  # a reply loops if this share of its runs of tokens came before


def acceptance(replies: Sequence[Reply], block_size: int) -> dict[str, Any]:
    """`slot_acceptance` is, for slots 1 and up, the share of checks that accepted the slot."""
    commits = np.array([count for reply in replies for count in reply.commits], int)
    checks = len(commits)
    counts = np.array([[sum(r.commits), len(r.commits)] for r in replies if r.commits])
    bounds = interval(counts, np.divide)
    others = [count for reply in replies if not is_looping(reply.tokens) for count in reply.commits]
    return {
        "acceptance_length": float(commits.mean()) if checks else None,
        "acceptance_interval": bounds and np.clip(bounds, 1, block_size).tolist(),
        "slot_acceptance": [float((commits > k).mean()) for k in range(1, block_size) if checks],
        "checks": checks,
        "looping": sum(is_looping(reply.tokens) for reply in replies),
        "acceptance_without_loops": float(np.mean(others)) if others else None,
    }


def speed(timings: Sequence[Sequence[float]]) -> dict[str, Any]:
    """From each timed prompt's tokens and seconds: plain, and then with the drafter."""

    def speedup(plain: Any, plain_seconds: Any, drafted: Any, drafted_seconds: Any) -> Any:
        return (drafted / drafted_seconds) / (plain / plain_seconds)

    rows = np.array([timing for timing in timings if all(timing)])
    if not len(rows):
        return dict.fromkeys(["speedup", "speedup_interval", "plain_tokens_per_s", "tokens_per_s"])
    totals = rows.sum(0).tolist()
    return {
        "speedup": speedup(*totals),
        "speedup_interval": interval(rows, speedup),
        "plain_tokens_per_s": totals[0] / totals[1],
        "tokens_per_s": totals[2] / totals[3],
    }


def interval(rows: np.ndarray, ratio: Callable[..., Any]) -> list[float] | None:
    """95%, for a ratio of the columns' sums: a jackknife of its logarithm.

    A row is a prompt. The checks of one reply are far from independent.
    """
    if len(rows) < 2:
        return None
    without_each = np.log(ratio(*(rows.sum(0) - rows).T))
    t = np.interp(len(rows) - 1, list(T95), list(T95.values()))
    factor = np.exp(t * without_each.std() * np.sqrt(len(rows) - 1))
    return [float(ratio(*rows.sum(0)) * side) for side in (1 / factor, factor)]


def is_looping(tokens: Sequence[int]) -> bool:
    runs = [tuple(tokens[i : i + LOOP_TOKENS]) for i in range(len(tokens) - LOOP_TOKENS + 1)]
    return len(set(runs)) < (1 - LOOP_SHARE) * len(runs)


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


DRAFT_LENGTHS = (1, 2, 3, 5, 7, 11, 15, 23, 31, 63)
PROBE_TOKENS = {"cpu": 8, "cuda": 64}


def timed(engine: Engine, request: Request) -> tuple[Reply, float]:
    engine.step_seconds = 0.0
    (reply,) = engine.decode([request])
    return reply, engine.step_seconds


def compare(plain: Engine, speculative: Engine, requests: list[Request]) -> list[list[float]]:
    """Each request's tokens and seconds in both. In turns, so that a busy machine slows both."""
    if not requests:
        return []
    for engine in (plain, speculative):
        timed(engine, replace(requests[0], max_new_tokens=4))  # first calls are slow
    pairs = ([timed(engine, request) for engine in (plain, speculative)] for request in requests)
    return [[x for reply, seconds in pair for x in (sum(reply.commits), seconds)] for pair in pairs]


def draft_lengths(engine: Engine, request: Request, slots: list[float]) -> list[dict[str, Any]]:
    """What fewer drafts would give: the measured time of a check, and the slots' acceptance."""
    if not (engine.proposer and slots):
        return []
    useful = max(1, sum(share > 0 for share in slots))
    lengths = sorted({*(k for k in DRAFT_LENGTHS if k < useful), useful})
    proposers = {0: None} | {k: replace(engine.proposer, drafts=k) for k in lengths}
    engines = {k: replace(engine, stop_tokens=[], proposer=p) for k, p in proposers.items()}
    probe = replace(request, max_new_tokens=PROBE_TOKENS[engine.device.type])
    best = dict.fromkeys(engines, math.inf)
    for drafts, one in [*engines.items()] * 2:
        reply, seconds = timed(one, probe)
        best[drafts] = min(best[drafts], seconds / len(reply.commits))
    # Fewer drafts cannot take longer. Where they seem to, the machine was busy.
    best = {k: min(seconds for more, seconds in best.items() if more >= k) for k in best}
    return [
        {
            "drafts": k,
            "acceptance_length": (length := 1 + sum(slots[:k])),
            "check_ms": 1000 * best[k],
            "speedup": length * best[0] / best[k],
        }
        for k in lengths
    ]
