"""Each sweep's results, from the summaries of its experiments."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, JsonValue

from dflash.planning.paths import SAVED
from dflash.sources import HELD_OUT
from dflash.system.files import read_json


class Scored(BaseModel):
    name: str
    values: dict[str, JsonValue]  # with what `auto` came to
    automatic: list[str]  # the keys that were `auto`
    score: float
    interval: list[float] | None


class SweepResult(BaseModel):
    version: int = 1
    measure: str
    points: list[Scored]
    winner: str | None  # None if they do not compare
    verdict: str


def read_sweeps(results: Path) -> dict[str, SweepResult]:
    """Each sweep's results, by name: the finished points of its latest run."""
    sweeps = {}
    for path in sorted(results.glob(f"*/{SAVED}")):
        with suppress(OSError, ValueError, LookupError, TypeError):
            if summaries := list(_finished(results, read_json(path).get("points", []))):
                sweeps[path.parents[1].name] = _rank(summaries)
    return sweeps


def _finished(results: Path, names: list[str]) -> Iterator[dict[str, Any]]:
    for home in (results / name for name in names):
        with suppress(OSError, ValueError):
            key = read_json(home / SAVED)["keys"]["report"]
            if (home / f"stages/report-{key}.json").exists():
                yield read_json(home / "summary.json")


def _rank(summaries: list[dict[str, Any]]) -> SweepResult:
    """Rank a sweep's points by acceptance length or by speed-up, and name the winner.

    A drafter's shape changes what drafting costs, so then speed decides, if it was timed.
    """
    measure, leading = "acceptance length", summaries
    own = [summary["datasets"].get(HELD_OUT) for summary in summaries]
    if all(one and one["acceptance_length"] for one in own):
        measure, leading = "held-out acceptance length", own
    scores = [(one["acceptance_length"], one["acceptance_interval"]) for one in leading]
    if any(key.startswith("drafter.") for key in summaries[0]["sweep"]["values"]):
        speeds = [_speed(summary) for summary in summaries]
        measure, scores = ("speed-up", speeds) if all(s for s, _ in speeds) else (measure, scores)
    points = [
        Scored(name=summary["name"], **summary["sweep"], score=score or 0, interval=interval)
        for summary, (score, interval) in zip(summaries, scores, strict=True)
    ]
    best, *others = sorted(points, key=lambda point: -point.score)
    if len({summary["evaluation"] for summary in summaries}) > 1:
        verdict = "There is no winner: they differ in the target, or in what was asked of it."
        return SweepResult(measure=measure, points=points, winner=None, verdict=verdict)
    values = ", ".join(f"{key}: {shown(best, key)}" for key in best.values)
    verdict = f"The winner is {best.name} ({values}), whose {measure} is {best.score:.2f}."
    if others and best.interval and others[0].score >= best.interval[0]:
        verdict += f" {others[0].name} lies within its interval."
    return SweepResult(measure=measure, points=points, winner=best.name, verdict=verdict)


def _speed(summary: dict[str, Any]) -> tuple[Any, Any]:
    if served := summary["served"]:
        return served["best"][0]["speedup"], served["best"][0]["speedup_interval"]
    return summary["best_speedup"], summary["best_speedup_interval"]


def shown(point: Scored, key: str) -> str:
    return f"{point.values[key]}{' (auto)' * (key in point.automatic)}"
