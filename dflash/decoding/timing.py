"""Decoding speed, one prompt at a time and without the prefill."""

import math
from dataclasses import replace
from typing import Any

from dflash.decoding.engine import Engine
from dflash.decoding.requests import Reply, Request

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
