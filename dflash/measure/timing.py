"""The speed of our engine: one prompt at a time, and without the prefill."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dflash.engines.decoder import SpeculativeDecoder
from dflash.engines.interface import Reply, Request
from dflash.measure.intervals import interval, speedup
from dflash.planning.records import DraftLength, Speed

DRAFT_LENGTHS = (1, 2, 3, 5, 7, 11, 15, 23, 31, 63)
PROBE_STEPS = {"cpu": 5, "cuda": 15}

Timing = tuple[int, float]  # tokens and seconds


def speed(timings: Sequence[Sequence[float]]) -> Speed:
    """The speed-up and token rates, from each prompt's tokens and seconds: plain, then drafted."""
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


def time_requests(
    plain: SpeculativeDecoder,
    drafting: Sequence[SpeculativeDecoder],
    requests: list[Request],
    replies: Sequence[Reply],  # of the first of `drafting`
) -> list[list[Timing]]:
    """Time each request on `plain`, and then on each of `drafting`."""
    decoders = [plain, *drafting]
    if not (requests and all(decoder.uses_cuda_graphs for decoder in decoders)):
        return time_in_turns(decoders, requests)
    token_by_token = [Reply(reply.tokens, [1] * sum(reply.commits)) for reply in replies]
    decoded = [token_by_token, replies, *(decoder.decode(requests) for decoder in drafting[1:])]
    timings = (
        time_by_steps(decoder, requests, own)
        for decoder, own in zip(decoders, decoded, strict=True)
    )
    return [list(own) for own in zip(*timings, strict=True)]


def time_in_turns(
    decoders: Sequence[SpeculativeDecoder], requests: list[Request]
) -> list[list[Timing]]:
    """Time whole requests on the decoders in turn, so that a busy machine slows all alike."""

    def timed(decoder: SpeculativeDecoder, request: Request) -> Timing:
        decoder.step_seconds = 0.0
        (reply,) = decoder.decode([request])
        return sum(reply.commits), decoder.step_seconds

    for decoder in decoders if requests else ():
        timed(decoder, replace(requests[0], max_new_tokens=4))  # first calls are slow
    return [[timed(decoder, request) for decoder in decoders] for request in requests]


def time_by_steps(
    decoder: SpeculativeDecoder, requests: list[Request], replies: Sequence[Reply]
) -> list[Timing]:
    """Estimate each request's time as its number of steps times the measured time of a step.

    A CUDA graph reads all of its KV cache, so a request's steps all take as long. That time grows
    only with the cache. It is measured for the shortest and the longest request.
    """
    lengths = [len(request.prompt) + request.max_new_tokens for request in requests]
    ends = sorted({min(lengths), max(lengths)})
    measured = [_step_seconds(decoder, requests[lengths.index(length)]) for length in ends]
    return [
        (sum(reply.commits), len(reply.commits) * float(seconds))
        for reply, seconds in zip(replies, np.interp(lengths, ends, measured), strict=True)
    ]


def estimate_lengths(
    decoder: SpeculativeDecoder, request: Request, slots: list[float]
) -> list[DraftLength]:
    """Estimate the speed-up at each draft length, from timed steps and the slots' acceptance."""
    if not (decoder.proposer and slots):
        return []
    useful = max(1, sum(share > 0 for share in slots))
    lengths = sorted({*(k for k in DRAFT_LENGTHS if k < useful), useful})
    proposers = {0: None} | {k: replace(decoder.proposer, drafts=k) for k in lengths}
    decoders = {k: replace(decoder, proposer=proposer) for k, proposer in proposers.items()}
    best = dict.fromkeys(decoders, math.inf)
    for drafts, one in [*decoders.items()] * (1 if decoder.uses_cuda_graphs else 2):
        best[drafts] = min(best[drafts], _step_seconds(one, request))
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


def _step_seconds(decoder: SpeculativeDecoder, request: Request) -> float:
    return statistics.median(decoder.time_steps(request, PROBE_STEPS[decoder.device.type]))
