"""The verdict on a server's figures: against the best baseline, at each load and on each slice."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from dflash.planning.served import MTP, NGRAM, PLAIN, SUFFIX, Comparison, Served
from dflash.system.progress import duration

WORTHWHILE = 1.05  # a smaller speed-up does not repay a second model
SLOWER = 0.97  # a smaller loss does not count
UNSTEADY = 0.1  # a smaller difference between two starts is usual
SIZEABLE = 0.1  # of the calls, for a slice that is no file
TITLES = {
    PLAIN: "plain decoding",
    NGRAM: "n-gram drafting",
    SUFFIX: "suffix drafting",
    MTP: "the target's MTP head",
}
SLICES = {
    "context": "prompts of {value} tokens",
    "temperature": "temperature {value}",
    "images": "prompts {value}",
    "file": "the file {value}",
    "": "{load}",
}


@dataclass(frozen=True)
class Cost:
    """What a drafter cost to make, and what a server of it holds."""

    gpu_hours: float
    gpus: int  # of one server


@dataclass(frozen=True)
class Payback:
    gpu_hours: float
    requests: int  # after which those are won back
    concurrency: int  # at which they are served


@dataclass(frozen=True)
class Decision:
    deploy: bool | None  # None if nothing was timed
    headline: str
    reasons: list[str]
    draft_length: int  # to serve with
    command: str = ""  # that serves what was measured
    baseline: str | None = None  # the best way to serve without this drafter
    slower_on: list[str] = field(default_factory=list)
    payback: Payback | None = None


def on_the_server(served: Served, cost: Cost | None, files: Mapping[str, str]) -> Decision:
    """Decide by a server's figures. `files` has other names under which to show data sets."""
    rival, chosen = served.baselines[0].name, served.chosen
    loads, slower = served.against(rival), _slower(served, files)
    gaining = [one for one in loads if gains(one)]
    device = "" if "://" in served.device else f" ({served.device})"  # the card may be published
    speeds = ", ".join(f"{one.speedup:.2f} at {one.concurrency}" for one in loads)
    reasons = [
        f"Its speed over {title(rival)}{', the best baseline' * (len(served.baselines) > 1)}, by "
        f"requests in flight: {speeds}. That is with {chosen.name}, on {served.engine} "
        f"{served.version}{device}."
    ]
    reasons += _at_others_loads(served)
    if served.drift and served.drift > UNSTEADY:
        reasons.append(
            f"Two starts of those settings differed by {served.drift:.0%}, and only what both show "
            "counts. For closer figures, add `-R bench` when the machine is quiet."
        )
    if slower:
        worst = (
            f"{name} ({own[0].speedup:.2f} of {title(own[0].baseline)})"
            for name, own in slower.items()
        )
        reasons.append(f"It is clearly slower for: {'; '.join(worst)}.")
    good, bad = _faster(served, slower, files)
    if gaining and not slower:
        headline = f"Deploy it: it beats {title(rival)}"
        if (most := gaining[-1].concurrency) < loads[-1].concurrency:
            headline += f" at {'up to ' * (most > 1)}{_in_flight(most)}, and slows no other load"
    elif good:
        headline = f"Use it only for {' or '.join(good)}, and not for {' or '.join(bad)}"
    elif gaining:
        headline = f"Do not deploy it: it is slower on {' and '.join(bad)}"
    else:
        headline = f"Do not deploy it: it does not beat {title(rival)}"
    payback = _payback(served, gaining[-1], cost) if cost and gaining else None
    if payback:
        reasons.append(
            f"It cost {duration(3600 * payback.gpu_hours)} of one GPU, which {payback.requests:,} "
            f"requests like these win back, at {_in_flight(payback.concurrency)}."
        )
    if served.failures:
        reasons.append(f"Not measured, since their servers failed: {'; '.join(served.failures)}.")
    deploy = bool(gaining and not slower)
    return Decision(
        deploy, headline, reasons, chosen.draft_length, chosen.command, rival, [*slower], payback
    )


def title(baseline: str) -> str:
    return TITLES.get(baseline, baseline)


def gains(one: Comparison) -> bool:
    return one.speedup >= WORTHWHILE and (one.interval or [WORTHWHILE])[0] > 1


def is_slower(one: Comparison) -> bool:
    return one.speedup < SLOWER and bool(one.interval and one.interval[1] < 1)


def name_of(one: Comparison, files: Mapping[str, str]) -> str:
    value = files.get(one.value, one.value) if one.kind == "file" else one.value
    return SLICES[one.kind].format(load=_in_flight(one.concurrency), value=value)


def comparison_table(served: Served) -> dict[str, dict[int, tuple[Comparison, str]]]:
    """By slice and by load, the comparison with the best baseline and what it shows."""
    table = defaultdict[str, dict[int, tuple[Comparison, str]]](dict)
    for one in sorted(_sizeable(served), key=lambda one: (one.kind, len(one.value), one.value)):
        if one.baseline == served.baselines[0].name:
            shows = "slower" if is_slower(one) else "gains" if gains(one) else ""
            table[name_of(one, {}) if one.kind else "all calls"][one.concurrency] = one, shows
    return table


def _at_others_loads(served: Served) -> Iterator[str]:
    """What it gains at the loads at which another baseline is faster than the best."""
    for best in served.against(served.baselines[0].name):
        own = (one for one in served.comparisons if one.concurrency == best.concurrency)
        least = min((one for one in own if not one.kind), key=lambda one: one.speedup)
        if least.speedup < best.speedup:
            yield (
                f"At {_in_flight(least.concurrency)}, the fastest baseline is "
                f"{title(least.baseline)}, and its speed over that is {least.speedup:.2f}."
            )


def _sizeable(served: Served) -> list[Comparison]:
    return [one for one in served.comparisons if one.kind == "file" or one.share >= SIZEABLE]


def _slower(served: Served, files: Mapping[str, str]) -> dict[str, list[Comparison]]:
    """The loads and slices on which a baseline is clearly faster, each with its worst first.

    Where every slice loses at a load, the load alone is to blame.
    """
    sizeable, found = _sizeable(served), defaultdict[str, list[Comparison]](list)
    spared = {one.concurrency for one in sizeable if one.kind and one.speedup > 1}
    lost = {one.concurrency for one in sizeable if not one.kind and is_slower(one)}
    elsewhere = any(not one.kind and one.concurrency not in lost for one in sizeable)
    for one in sorted(filter(is_slower, sizeable), key=lambda one: one.speedup):
        if not (one.kind and elsewhere and one.concurrency in lost - spared):
            found[name_of(one, files)].append(one)
    return found


def _faster(
    served: Served, slower: Mapping[str, list[Comparison]], files: Mapping[str, str]
) -> tuple[list[str], list[str]]:
    """Where the drafter gains and where it loses, by the first kind of slice that has both."""
    rival = served.baselines[0].name
    gaining = [one for one in _sizeable(served) if one.baseline == rival and gains(one)]
    for kind in SLICES:
        names = dict.fromkeys(name_of(one, files) for one in gaining if one.kind == kind)
        good = [name for name in names if name not in slower]
        if good and (bad := [name for name, own in slower.items() if own[0].kind == kind]):
            return good, bad
    return [], [*slower]


def _payback(served: Served, at: Comparison, cost: Cost) -> Payback:
    run = next(run for run in served.chosen.runs if run.concurrency == at.concurrency)
    saved = cost.gpus * served.reply_tokens * (at.speedup - 1) / run.tokens_per_s  # GPU seconds
    return Payback(
        cost.gpu_hours, int(float(f"{3600 * cost.gpu_hours / saved:.2g}")), at.concurrency
    )


def _in_flight(load: int) -> str:
    return f"{load} request{'s' * (load > 1)} in flight"
