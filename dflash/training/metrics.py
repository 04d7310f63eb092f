"""metrics.jsonl, and the watch on training's pace."""

import json
import logging
import math
import statistics
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dflash.errors import UserError
from dflash.runtime.rank import Rank
from dflash.system.files import write_text
from dflash.training import tensorboard
from dflash.training.sampler import Plan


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


log = logging.getLogger(__name__)

MOST_SKIPPED_IN_A_ROW = 10


@dataclass(frozen=True)
class Outcome:
    loss: float
    gradient_norm: float
    tokens: int
    flops: float
    stop: bool  # some rank was asked to stop

    @property
    def applied(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.gradient_norm)


@dataclass
class Progress:
    """What a checkpoint holds beside tensors. Rows and the schedule follow from `step`."""

    spec: dict[str, Any]
    step: int = 0
    tokens: int = 0
    seconds: float = 0.0  # in steps alone
    flops: float = 0.0
    device_seconds: float = 0.0  # the same, times the drafters' devices
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    slow: bool = False
    val_acceptance_length: float | None = None


class Ledger:
    def __init__(self, rank: Rank, plan: Plan, progress: Progress) -> None:
        experiment = rank.job.experiment
        self.rank, self.plan, self.progress = rank, plan, progress
        self.metrics, self.board = experiment.folder("train") / "metrics.jsonl", experiment.board
        self.pace = Pace(rank.job.details["step_seconds"])
        self.logged = progress.tokens, progress.seconds
        if rank.leads:
            tensorboard.restart(self.board, cut_metrics(self.metrics, progress.step))
            if progress.step:
                log.info("Resuming after step %d.", progress.step)

    def count(self, outcome: Outcome, seconds: float) -> None:
        progress = self.progress
        progress.step += 1
        progress.tokens += outcome.tokens
        progress.seconds += seconds
        progress.flops += outcome.flops
        progress.device_seconds += seconds * self.rank.job.layout.drafter_devices
        progress.skipped_steps += not outcome.applied
        progress.skipped_in_a_row = 0 if outcome.applied else progress.skipped_in_a_row + 1
        self.pace.add(seconds)
        if self.rank.leads:
            score = progress.val_acceptance_length
            note = f"loss {outcome.loss:.3f}" + (f", acceptance {score:.2f}" if score else "")
            self.rank.report(progress.step, note)
            if not outcome.applied:
                log.warning("Step %d was not finite, and is left out.", progress.step)
        if progress.skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW:
            raise UserError(
                f"Training diverged: {progress.skipped_in_a_row} steps in a row, up to step "
                f"{progress.step}, were not finite. Lower train.lr."
            )

    def write(self, outcome: Outcome) -> None:
        progress, recipe = self.progress, self.plan.recipe
        tokens, seconds = progress.tokens - self.logged[0], progress.seconds - self.logged[1]
        self.logged = progress.tokens, progress.seconds
        line: dict[str, Any] = {
            "step": progress.step,
            "loss": outcome.loss,
            "gradient_norm": outcome.gradient_norm,
            "lr": recipe.lr_at(progress.step),
            "block_size": recipe.shape_at(progress.step).block_size,
            "seconds": progress.seconds,
            "tokens_per_s": tokens / seconds,
            "slow": self.pace.is_slow(),
        }
        if self.plan.validates(progress.step):
            line["val_acceptance_length"] = progress.val_acceptance_length
        append_metrics(self.metrics, line)
        tensorboard.append(self.board, line)
        if line["slow"] and not progress.slow:
            progress.slow = True
            log.warning(
                "For a minute, steps have taken over %g times the %.3g s that warmup predicts. "
                "Look for other programs on the devices, and for a slow disk or network.",
                Pace.SLOWER,
                self.pace.expected_seconds,
            )
