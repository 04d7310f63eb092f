"""What compare prints: each drafter's figures, the paired differences, and the winner."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tabulate import tabulate

from dflash.drafter.spec import DrafterSpec
from dflash.engines.interface import Reply
from dflash.measure import scoring
from dflash.planning.served import NGRAM, PLAIN, Served, Trial
from dflash.reporting.templates import number, span
from dflash.reporting.verdict import title

NO_WINNER = "no clear difference"


@dataclass
class Candidate:
    name: str
    folder: Path
    spec: DrafterSpec
    replies: list[Reply] = field(default_factory=list)
    served: Served | None = None


def rank(candidates: list[Candidate]) -> dict[str, Any]:
    scores = [scoring.acceptance(one.replies, one.spec.block_size) for one in candidates]
    ranked = sorted(range(len(candidates)), key=lambda i: -(scores[i].acceptance_length or 0))
    differences = {
        (a, b): scoring.difference(candidates[a].replies, candidates[b].replies)
        for a, b in itertools.combinations(ranked, 2)
    }
    leads = [d and d.sign > 0 for (a, _), d in differences.items() if a == ranked[0]]
    winner = candidates[ranked[0]].name if leads and all(leads) else None
    served = candidates[0].served
    baselines = served.baselines if served else []
    about = served.model_dump(include={"engine", "version"}) if served else {}
    return {
        "version": 1,
        "prompts": len(candidates[0].replies),
        "drafters": [
            {"name": one.name, "block_size": one.spec.block_size}
            | score.model_dump(include={"acceptance_length", "acceptance_interval"})
            | {"served": _best(one.served)}
            for one, score in zip(candidates, scores, strict=True)
        ],
        "differences": [
            {"first": candidates[a].name, "second": candidates[b].name} | found.model_dump()
            for (a, b), found in differences.items()
            if found
        ],
        "winner": winner,
        "verdict": f"{winner} wins" if winner else NO_WINNER,
        "baselines": [one.model_dump(include={"name", "method", "runs"}) for one in baselines],
        "ngram": next(
            (about | {"best": _dumped(one)} for one in baselines if one.name == NGRAM), None
        ),
    }


def _dumped(trial: Trial) -> list[dict[str, Any]]:
    return [run.model_dump() for run in trial.runs]


def _best(served: Served | None) -> dict[str, Any] | None:
    return served.model_dump(include={"engine", "version", "best", "chosen"}) if served else None


def lines(figures: dict[str, Any], candidates: list[Candidate]) -> Iterator[str]:
    def speeds(trial: Trial) -> list[str]:
        return [f"{number(run.speedup)} ({span(run.speedup_interval)})" for run in trial.runs]

    served = candidates[0].served
    rows = [
        [
            one["name"],
            one["block_size"],
            number(one["acceptance_length"]),
            span(one["acceptance_interval"]),
            *([*speeds(own.chosen), own.chosen.name] if (own := candidate.served) else []),
        ]
        for one, candidate in zip(figures["drafters"], candidates, strict=True)
    ]
    headers = ["drafter", "block", "acceptance length", "95% interval"]
    if served:
        others = (one for one in served.baselines if one.name != PLAIN)
        rows += [[title(one.name), "", "", "", *speeds(one)] for one in others]
        headers += [f"{served.engine}'s speed-up at {run.concurrency}" for run in served.best]
        headers.append("with")
    yield tabulate(rows, headers, disable_numparse=True) + "\n"
    for one in figures["differences"]:
        bounds = span(one["interval"]) or "too few prompts for an interval"
        yield f"{one['first']} less {one['second']}: {one['difference']:+.2f} ({bounds})"
    if len(candidates) > 1:
        yield f"By acceptance length on {figures['prompts']} prompts: {figures['verdict']}."
    if len({one.spec.block_size for one in candidates}) > 1 and not served:
        yield "A longer block also costs more to verify. --engine measures what is left."
