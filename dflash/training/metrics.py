"""A step's result, metrics.jsonl, and the watch on training's pace."""

import json
import logging
import math
import statistics
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dflash.drafter.recipe import Schedule
from dflash.planning.train_state import TrainState
from dflash.system.files import write_text
from dflash.training import tensorboard

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StepResult:
    loss: float
    gradient_norm: float
    tokens: int
    flops: float
    stop: bool  # some rank was asked to stop

    @property
    def applied(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.gradient_norm)


class MetricsLogger:
    """The writer of metrics.jsonl and TensorBoard's events. Only the first drafter rank writes."""

    def __init__(
        self, progress: TrainState, path: Path, events: Path, expected_seconds: float
    ) -> None:
        self.progress, self.path, self.events = progress, path, events
        self.pace = Pace(expected_seconds)
        self.logged = progress.tokens, progress.seconds

    def rewind(self) -> None:
        """Drop the logged metrics after the checkpoint that training goes on from."""
        tensorboard.restart(self.events, cut_metrics(self.path, self.progress.step))

    def write(self, result: StepResult, schedule: Schedule, validated: bool) -> None:
        progress = self.progress
        tokens, seconds = progress.tokens - self.logged[0], progress.seconds - self.logged[1]
        self.logged = progress.tokens, progress.seconds
        line: dict[str, Any] = {
            "step": progress.step,
            "loss": result.loss,
            "gradient_norm": result.gradient_norm,
            "lr": schedule.lr_at(progress.step),
            "block_size": schedule.phase_at(progress.step).block_size,
            "seconds": progress.seconds,
            "tokens_per_s": tokens / seconds,
            "slow": self.pace.is_slow(),
        }
        if validated:
            line["val_acceptance_length"] = progress.val_acceptance_length
        append_metrics(self.path, line)
        tensorboard.append(self.events, line)
        if line["slow"] and not progress.slow:
            progress.slow = True
            log.warning(
                "For a minute, steps have taken over %g times the %.3g s that warmup predicts. "
                "Look for other programs on the devices, and for a slow disk or network.",
                Pace.SLOWER,
                self.pace.expected_seconds,
            )


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The complete lines of metrics.jsonl. The last may be cut by a kill, or still on its way."""
    lines = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            lines.append(json.loads(line))
        except ValueError:
            continue
    return lines


def cut_metrics(path: Path, step: int) -> list[dict[str, Any]]:
    """Drop the metrics after `step`, whose steps are about to be taken again. Gives the rest."""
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
    """A monitor of step time, which tells a lasting slowdown by the last minute's median step."""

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
