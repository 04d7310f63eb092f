"""The report's serving figures, from measurements of servers with and without the drafter."""

import itertools
from collections.abc import Iterable, Mapping

import numpy as np

from dflash.engines.interface import Counters
from dflash.measure.intervals import interval, speedup
from dflash.measure.load import Answered, Measurement, Timing, Workload
from dflash.planning.records import Decoded, Served, ServedAcceptance, ServedRun


def summarise(
    engine: str,
    version: str,
    device: str,
    workload: Workload,
    plain: Measurement | None,
    drafted: Mapping[
        int, Measurement
    ],  # by draft length; the longest may have answered every prompt
) -> Served:
    runs = [
        _run(
            concurrency,
            length,
            drafted[length].timings[concurrency],
            plain.timings[concurrency] if plain else None,
        )
        for concurrency in workload.concurrency
        for length in sorted(drafted)
        if drafted[length].timings
    ]
    by_concurrency = itertools.groupby(runs, lambda run: run.concurrency)
    longest, ours = drafted[max(drafted)], workload.datasets
    measured = ({0: plain} if plain else {}) | dict(sorted(drafted.items()))
    names = [name for name in ours if name in longest.datasets]
    return Served(
        engine=engine,
        version=version,
        device=device,
        draft_length=max(drafted),
        **dict(
            _acceptance([longest.datasets[name] for name in names], map(ours.__getitem__, names))
        ),
        datasets={name: _acceptance([longest.datasets[name]], [ours[name]]) for name in names},
        runs=runs,
        best=[max(group, key=lambda run: run.tokens_per_s) for _, group in by_concurrency],
        commands={length: one.command for length, one in measured.items() if one.command},
        kv_cache_tokens=longest.kv_cache_tokens,
        plain_kv_cache_tokens=plain.kv_cache_tokens if plain else None,
    )


def _acceptance(answered: Iterable[Answered], ours: Iterable[list[Decoded]]) -> ServedAcceptance:
    """A server's acceptance on one data set or all, and how many replies match our engine's."""
    counters, same, tokens = [], [], 0
    for theirs, own in zip(answered, ours, strict=True):
        counters.append(theirs.counters)
        tokens += sum(len(reply) - 1 for reply in theirs.replies)  # the prefill gives one
        same += [reply == one.reply for reply, one in zip(theirs.replies, own, strict=True)]
    total = Counters.total(counters)
    counted = total.acceptance_length
    # vLLM counts all that its last step accepts, and llama.cpp has steps that it does not count.
    delivered = counted and min(counted, tokens / total.verify_steps)
    return ServedAcceptance(
        acceptance_length=counted,
        delivered_length=delivered,
        prompts=len(same),
        identical=sum(same),
    )


def _run(concurrency: int, draft_length: int, timing: Timing, plain: Timing | None) -> ServedRun:
    own = _samples(timing)
    rate, bounds = float(np.divide(*own.sum(0))), interval(own, np.divide)  # of one request
    run = ServedRun(
        concurrency=concurrency,
        draft_length=draft_length,
        requests=len(own),
        tokens_per_s=concurrency * rate,
        tokens_per_s_interval=bounds and [concurrency * bound for bound in bounds],
        ms_per_token=1000 / rate,
        acceptance_length=timing.counters.acceptance_length,
        plain_tokens_per_s=None,
        plain_ms_per_token=None,
        speedup=None,
        speedup_interval=None,
        dataset_speedups={},
    )
    if plain:
        paired = np.hstack([_samples(plain), own])  # both had the same prompts, in the same order
        names = np.array([request.dataset for request in timing.requests])
        plain_rate = float(np.divide(*paired.sum(0)[:2]))
        run.plain_tokens_per_s, run.plain_ms_per_token = concurrency * plain_rate, 1000 / plain_rate
        run.speedup, run.speedup_interval = rate / plain_rate, interval(paired, speedup)
        run.dataset_speedups = {
            name: float(speedup(*paired[names == name].sum(0)))
            for name in dict.fromkeys(names.tolist())
        }
    return run


def _samples(timing: Timing) -> np.ndarray:
    return np.array([(request.tokens, request.seconds) for request in timing.requests])
