"""The report's serving figures, from measurements of servers with and without the drafter."""

import itertools
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from dflash.engines.interface import Counters, Request
from dflash.measure.breakdown import IMAGES, Slice
from dflash.measure.intervals import interval, speedup
from dflash.measure.load import Answered, Timing
from dflash.measure.servers import Tried
from dflash.measure.workload import CONFIRMING, Session, Workload
from dflash.planning.records import Decoded
from dflash.planning.served import (
    PLAIN,
    Comparison,
    Percentiles,
    Served,
    ServedAcceptance,
    ServedRun,
    Trial,
)

ALL = "", ""  # the kind and the value of the slice that has every call


def summarise(
    about: dict[str, Any],
    workload: Workload,
    ours: Sequence[Tried],
    chosen: Tried,
    baselines: Sequence[Tried],
) -> Served:
    """`about` has the engine, its version and the device. The first of `ours` answered all."""
    plain = next((one for one in baselines if one.deployment.name == PLAIN), None)
    timed, scored = workload.timed(CONFIRMING), ours[0].measured.datasets
    runs = [run for one in ours if one.measured.timings for run in _trial(one, plain, timed).runs]
    runs.sort(key=lambda run: (run.concurrency, run.draft_length))
    by_concurrency = itertools.groupby(runs, lambda run: run.concurrency)
    ranked = sorted(baselines, key=_slowness)
    calls = [call for one in chosen.measured.timings[CONFIRMING].values() for call in one.calls]
    measured = [*filter(None, [plain]), *ours]
    return Served(
        **about,
        draft_length=ours[0].deployment.draft_length,
        **dict(_acceptance(scored.values(), map(workload.datasets.__getitem__, scored))),
        datasets={
            name: _acceptance([own], [workload.datasets[name]]) for name, own in scored.items()
        },
        runs=runs,
        best=[max(group, key=lambda run: run.tokens_per_s) for _, group in by_concurrency],
        chosen=_trial(chosen, plain, timed),
        baselines=[_trial(one, plain, timed) for one in ranked],
        comparisons=[*_with_rivals(chosen, ranked, workload)],
        reply_tokens=statistics.fmean(call.tokens for call in calls),
        commands={
            one.deployment.draft_length: one.measured.command
            for one in [*measured[::-1], chosen]
            if one.measured.command
        },
        kv_cache_tokens=chosen.measured.kv_cache_tokens,
        plain_kv_cache_tokens=plain.measured.kv_cache_tokens if plain else None,
    )


def _slowness(tried: Tried) -> float:
    timings = tried.measured.timings[CONFIRMING].values()
    return statistics.geometric_mean(timing.seconds_per_token for timing in timings)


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


def _trial(tried: Tried, plain: Tried | None, timed: dict[int, list[Session]]) -> Trial:
    deployment, measured = tried
    return Trial(
        name=deployment.name,
        method=deployment.method or deployment.name,
        draft_length=deployment.draft_length,
        tuning=deployment.tuning,
        command=measured.command,
        runs=[_run(load, tried, plain, sessions) for load, sessions in timed.items()],
        kv_cache_tokens=measured.kv_cache_tokens,
    )


def _run(load: int, tried: Tried, plain: Tried | None, sessions: list[Session]) -> ServedRun:
    timing = tried.measured.timings[CONFIRMING][load]
    own, rate = _samples(timing, sessions), 1 / timing.seconds_per_token  # of one request
    bounds = interval(own, np.divide)
    firsts = [(call, call.first_seconds) for call in timing.calls if call.first_seconds]
    run = ServedRun(
        concurrency=load,
        draft_length=tried.deployment.draft_length,
        settings=tried.deployment.name,
        requests=len(timing.calls),
        tokens_per_s=load * rate,
        tokens_per_s_interval=bounds and [load * bound for bound in bounds],
        ms_per_token=1000 / rate,
        first_token_ms=_in_ms([first for _, first in firsts]),
        later_token_ms=_in_ms(
            [(one.seconds - first) / (one.tokens - 1) for one, first in firsts if one.tokens > 1]
        ),
        acceptance_length=timing.counters.acceptance_length,
    )
    if plain:
        theirs = plain.measured.timings[CONFIRMING][load]
        paired = np.hstack([_samples(theirs, sessions), own])
        names = np.array([session.dataset for session in sessions])
        run.plain_ms_per_token = 1000 * theirs.seconds_per_token
        run.plain_tokens_per_s = load / theirs.seconds_per_token
        run.speedup, run.speedup_interval = (
            float(speedup(*paired.sum(0))),
            interval(paired, speedup),
        )
        run.dataset_speedups = {
            name: float(speedup(*paired[names == name].sum(0)))
            for name in sorted({*names.tolist()})
        }
    return run


def _with_rivals(ours: Tried, ranked: Sequence[Tried], workload: Workload) -> Iterator[Comparison]:
    """Our speed over the best baseline's and plain decoding's, and over any that leads a load."""

    def leader(load: int) -> Tried:
        return min(ranked, key=lambda one: one.measured.timings[CONFIRMING][load].seconds_per_token)

    for rival in ranked:
        if rival is ranked[0] or rival.deployment.name == PLAIN:
            yield from _compared(ours, rival, workload)
        elif leads := {load for load in workload.concurrency if leader(load) is rival}:
            compared = _compared(ours, rival, workload)
            yield from (one for one in compared if one.concurrency in leads and not one.kind)


def _compared(ours: Tried, rival: Tried, workload: Workload) -> Iterator[Comparison]:
    """Our speed over a baseline's at each load: on all calls, and on each slice of them."""
    everything = itertools.chain(*workload.sessions.values())
    calls = [(session.dataset, call) for session in everything for call in session.calls]
    counts = Counter(own for name, call in calls for own in _slices(name, call))
    slices = [own for own, count in counts.items() if count < len(calls) or own == ALL]
    for load, sessions in workload.timed(CONFIRMING).items():
        timings = [one.measured.timings[CONFIRMING][load] for one in (rival, ours)]
        for own in slices:
            paired = np.hstack([_samples(timing, sessions, own) for timing in timings])
            if len(paired := paired[paired[:, 1] > 0]):
                yield Comparison(
                    baseline=rival.deployment.name,
                    concurrency=load,
                    kind=own[0],
                    value=own[1],
                    share=counts[own] / len(calls),
                    speedup=float(speedup(*paired.sum(0))),
                    interval=interval(paired, speedup),
                )


def _slices(dataset: str, call: Request) -> list[tuple[str, str]]:
    own = Slice.of(call)
    return [
        ALL,
        ("file", dataset),
        ("context", own.lengths),
        ("temperature", f"{own.temperature:g}"),
        ("images", IMAGES[own.has_images]),
    ]


def _samples(timing: Timing, sessions: list[Session], within: tuple[str, str] = ALL) -> np.ndarray:
    """The weighted tokens and seconds of each session's calls in a slice."""
    sums = np.zeros((len(sessions), 2))
    for row, session, answers in zip(sums, sessions, timing.sessions, strict=True):
        for call, answer in zip(session.calls, answers, strict=True):
            row += (
                np.array(answer[:2]) * session.weight * (within in _slices(session.dataset, call))
            )
    return sums


def _in_ms(seconds: list[float]) -> Percentiles | None:
    if not seconds:
        return None
    median, p95 = 1000 * np.percentile(seconds, [50, 95])
    return Percentiles(median=median, p95=p95)
