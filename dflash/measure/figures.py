"""The report's serving figures, from measurements of servers with and without the drafter."""

import itertools
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from dflash.engines.interface import Counters, Request
from dflash.measure.breakdown import IMAGES, Slice
from dflash.measure.intervals import spanning, speedup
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
# Of the same settings. Figures are the last one's, and their intervals span those of all.
Starts = Sequence[Tried]


def summarise(
    about: dict[str, Any],
    workload: Workload,
    ours: Sequence[Tried],
    starts: Starts,
    baselines: Sequence[Tried],
) -> Served:
    """The figures of our servers, of which the first answered all, and of the chosen `starts`.

    `about` has the engine, its version and the device.
    """
    plain = next((one for one in baselines if one.deployment.name == PLAIN), None)
    timed, scored = workload.timed(CONFIRMING), ours[0].measured.datasets
    chosen = starts[-1]
    trials = (starts if one is starts[0] else [one] for one in ours if one.measured.timings)
    runs = [run for own in trials for run in _trial(own, plain, timed).runs]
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
        chosen=_trial(starts, plain, timed),
        drift=max(_drift(starts, load) for load in timed) if len(starts) > 1 else None,
        baselines=[_trial([one], plain, timed) for one in ranked],
        comparisons=[*_with_rivals(starts, ranked, workload)],
        reply_tokens=statistics.fmean(call.tokens for call in calls),
        commands={
            one.deployment.draft_length: one.measured.command
            for one in [*measured[::-1], chosen]
            if one.measured.command
        },
        kv_cache_tokens=chosen.measured.kv_cache_tokens,
        plain_kv_cache_tokens=plain.measured.kv_cache_tokens if plain else None,
    )


def _timing(tried: Tried, load: int) -> Timing:
    return tried.measured.timings[CONFIRMING][load]


def _drift(starts: Starts, load: int) -> float:
    """By the time of a verify step, since sampled replies differ in what is accepted of them."""
    steps = [_timing(one, load).seconds_per_step for one in starts]
    return max(steps) / min(steps) - 1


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


def _trial(starts: Starts, plain: Tried | None, timed: dict[int, list[Session]]) -> Trial:
    deployment, measured = starts[-1]
    return Trial(
        name=deployment.name,
        method=deployment.method or deployment.name,
        draft_length=deployment.draft_length,
        tuning=deployment.tuning,
        command=measured.command,
        runs=[_run(load, starts, plain, sessions) for load, sessions in timed.items()],
        kv_cache_tokens=measured.kv_cache_tokens,
    )


def _run(load: int, starts: Starts, plain: Tried | None, sessions: list[Session]) -> ServedRun:
    deployment, timing = starts[-1].deployment, _timing(starts[-1], load)
    samples = [_samples(_timing(one, load), sessions) for one in starts]
    rate, bounds = 1 / timing.seconds_per_token, spanning(samples, np.divide)  # of one request
    firsts = [(call, call.first_seconds) for call in timing.calls if call.first_seconds]
    run = ServedRun(
        concurrency=load,
        draft_length=deployment.draft_length,
        settings=deployment.name,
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
        theirs = _timing(plain, load)
        pairs = [np.hstack([_samples(theirs, sessions), own]) for own in samples]
        names = np.array([session.dataset for session in sessions])
        run.plain_ms_per_token = 1000 * theirs.seconds_per_token
        run.plain_tokens_per_s = load / theirs.seconds_per_token
        run.speedup = float(speedup(*pairs[-1].sum(0)))
        run.speedup_interval = spanning(pairs, speedup)
        run.dataset_speedups = {
            name: float(speedup(*pairs[-1][names == name].sum(0)))
            for name in sorted({*names.tolist()})
        }
    return run


def _with_rivals(ours: Starts, ranked: Sequence[Tried], workload: Workload) -> Iterator[Comparison]:
    """Our speed over the best baseline's and plain decoding's, and over any that leads a load."""

    def leader(load: int) -> Tried:
        return min(ranked, key=lambda one: _timing(one, load).seconds_per_token)

    for rival in ranked:
        if rival is ranked[0] or rival.deployment.name == PLAIN:
            yield from _compared(ours, rival, workload)
        elif leads := {load for load in workload.concurrency if leader(load) is rival}:
            compared = _compared(ours, rival, workload)
            yield from (one for one in compared if one.concurrency in leads and not one.kind)


def _compared(ours: Starts, rival: Tried, workload: Workload) -> Iterator[Comparison]:
    """Our speed over a baseline's at each load: on all calls, and on each slice of them."""
    everything = itertools.chain(*workload.sessions.values())
    calls = [(session.dataset, call) for session in everything for call in session.calls]
    counts = Counter(own for name, call in calls for own in _slices(name, call))
    slices = [own for own, count in counts.items() if count < len(calls) or own == ALL]
    for load, sessions in workload.timed(CONFIRMING).items():
        for own in slices:
            theirs, *starts = (_samples(_timing(t, load), sessions, own) for t in (rival, *ours))
            pairs = [np.hstack([theirs, one])[theirs[:, 1] > 0] for one in starts]
            if len(pairs[-1]):
                yield Comparison(
                    baseline=rival.deployment.name,
                    concurrency=load,
                    kind=own[0],
                    value=own[1],
                    share=counts[own] / len(calls),
                    speedup=float(speedup(*pairs[-1].sum(0))),
                    interval=spanning(pairs, speedup),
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
