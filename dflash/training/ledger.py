"""What a drafter rank keeps count of, and what the first one writes down."""

import logging
from dataclasses import dataclass
from typing import Any

from dflash.errors import UserError
from dflash.runtime.rank import Rank
from dflash.training import board
from dflash.training.metrics import Pace, append_metrics, cut_metrics
from dflash.training.plan import Plan
from dflash.training.step import Outcome

log = logging.getLogger(__name__)

MOST_SKIPPED_IN_A_ROW = 10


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
            board.restart(self.board, cut_metrics(self.metrics, progress.step))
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
        board.append(self.board, line)
        if line["slow"] and not progress.slow:
            progress.slow = True
            log.warning(
                "For a minute, steps have taken over %g times the %.3g s that warmup predicts. "
                "Look for other programs on the devices, and for a slow disk or network.",
                Pace.SLOWER,
                self.pace.expected_seconds,
            )
