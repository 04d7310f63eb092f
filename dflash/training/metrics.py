"""metrics.jsonl, and the watch on training's pace."""

import json
import math
import statistics
from collections import deque
from pathlib import Path
from typing import Any

from dflash.system.files import write_text


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The whole lines: the last may be cut short by a kill, or still be on its way."""
    lines = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            lines.append(json.loads(line))
        except ValueError:
            continue
    return lines


def cut_metrics(path: Path, step: int) -> list[dict[str, Any]]:
    """Forget the steps after a checkpoint, which are about to be taken again. Gives the rest."""
    kept = [line for line in read_metrics(path) if line["step"] <= step]
    write_text(path, "".join(json.dumps(line) + "\n" for line in kept))
    return kept


def append_metrics(path: Path, line: dict[str, Any]) -> None:
    finite = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()
    }
    with path.open("a") as file:
        file.write(json.dumps(finite) + "\n")


class Pace:
    """Tells a lasting slowdown from a hiccup, by the median step of the last minute."""

    SLOWER, SECONDS, STEPS = 1.5, 60.0, 10

    def __init__(self, expected_seconds: float) -> None:
        self.expected_seconds = expected_seconds
        self.recent: deque[float] = deque()
        self.total = 0.0

    def add(self, seconds: float) -> None:
        self.recent.append(seconds)
        self.total += seconds
        while len(self.recent) > self.STEPS and self.total - self.recent[0] >= self.SECONDS:
            self.total -= self.recent.popleft()

    def is_slow(self) -> bool:
        enough = self.total >= self.SECONDS and len(self.recent) >= self.STEPS
        return enough and statistics.median(self.recent) > self.SLOWER * self.expected_seconds
