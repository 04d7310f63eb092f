"""A drafter rank: the training loop, the same for cached and streamed states."""

import logging
import time
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from dflash.data.batches import Batch
from dflash.data.plan import Plan
from dflash.data.spool import Spool
from dflash.drafter.spec import DrafterSpec
from dflash.errors import UserError
from dflash.runtime import compiling
from dflash.runtime.device import open_device
from dflash.runtime.rank import Rank
from dflash.runtime.watch import START_UP_SECONDS
from dflash.target import store
from dflash.training import checkpoints, measure
from dflash.training.feed import Feed
from dflash.training.metrics import Pace, append_metrics, cut_metrics
from dflash.training.setup import build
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


def work(rank: Rank) -> dict[str, Any]:
    run = Run(rank)
    run.train()
    return asdict(run.progress) | {"compile": compiling.counts()}


class Run:
    def __init__(self, rank: Rank) -> None:
        self.rank, self.leads = rank, rank.index == 0
        experiment, details = rank.job.experiment, rank.job.details
        self.settings, self.folder = experiment.config.train, experiment.folder("train")
        device = open_device(rank.job.layout.gpus > 0, rank.threads)
        if rank.peers > 1:
            # Longer than the supervisor's patience: it can name the rank that is at fault.
            patience = timedelta(
                seconds=2 * max(START_UP_SECONDS, experiment.config.topology.stall_seconds)
            )
            backend = rank.job.layout.backend
            dist.init_process_group(backend, rank.meeting, patience, rank.peers, rank.index)
        if experiment.compiles:
            compiling.use_copy(experiment.folder("warmup"), rank.private_folder)
        self.trainer, self.batcher = build(experiment, DrafterSpec(**details["spec"]), device)
        self.progress = self._resume(Progress(details["spec"]))
        corpus = store.open_corpus(experiment)
        self.plan = Plan(experiment.config, corpus.lengths, corpus.validation)
        slots = details["spool_slots"]
        source = Spool(rank.spool, slots) if slots else store.open_states(experiment)
        if isinstance(source, Spool) and rank.local_index == 0:
            source.start(self.progress.step)
        self.feed = Feed(rank, self.plan.groups(self.progress.step), source, self.batcher)
        self.pace = Pace(details["step_seconds"])
        self.logged = self.progress.tokens, self.progress.seconds

    def train(self) -> None:
        settings, plan, progress = self.settings, self.plan, self.progress
        if progress.step == 0 and plan.recipe.scales_context:
            scale = measure.context_scale(self.feed.take(len(plan.calibration)), self.batcher)
            self.trainer.drafter.context_scale.copy_(scale)
            if plan.recipe.warm:  # so that it computes what it did
                self.trainer.drafter.fc.weight.data /= scale
        for step in range(progress.step + 1, settings.steps + 1):
            outcome = self._step(step)
            last = outcome.stop or step == settings.steps
            if plan.validates(step):
                rows = self.feed.take(len(plan.validation))
                score = measure.acceptance_length(self.trainer, rows, self.batcher)
                progress.val_acceptance_length = score
            if self.leads and (step % settings.log_every == 0 or plan.validates(step) or last):
                self._log(outcome)
            if self.leads and (step % settings.checkpoint_every == 0 or last):
                self._save()
            if last:
                break

    def _step(self, step: int) -> Outcome:
        start, rows = time.perf_counter(), self.settings.rows_per_step
        share = self.feed.share(rows)
        # A rank without a row of its own brings an empty one, since all must take every step.
        batches = self.feed.take(rows) if share else [self._empty_row(step)]
        for count, batch in enumerate(batches, 1):
            with self.rank.with_peers(count >= share):
                self.trainer.accumulate(batch, last=count >= share)
        with self.rank.with_peers():
            outcome = self.trainer.update(self.plan.recipe.lr_at(step), self.rank.asked_to_stop)
        self._count(outcome, time.perf_counter() - start)
        return outcome

    def _empty_row(self, step: int) -> Batch:
        return self.batcher.batch([], self.plan.recipe.block_size_at(step), (0,))

    def _count(self, outcome: Outcome, seconds: float) -> None:
        progress = self.progress
        progress.step += 1
        progress.tokens += outcome.tokens
        progress.seconds += seconds
        progress.flops += outcome.flops
        progress.device_seconds += seconds * self.rank.job.layout.drafter_devices
        progress.skipped_steps += not outcome.applied
        progress.skipped_in_a_row = 0 if outcome.applied else progress.skipped_in_a_row + 1
        self.pace.add(seconds)
        if self.leads:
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

    def _log(self, outcome: Outcome) -> None:
        progress, recipe = self.progress, self.plan.recipe
        tokens, seconds = progress.tokens - self.logged[0], progress.seconds - self.logged[1]
        self.logged = progress.tokens, progress.seconds
        line: dict[str, Any] = {
            "step": progress.step,
            "loss": outcome.loss,
            "gradient_norm": outcome.gradient_norm,
            "lr": recipe.lr_at(progress.step),
            "block_size": recipe.block_size_at(progress.step),
            "seconds": progress.seconds,
            "tokens_per_s": tokens / seconds,
            "slow": self.pace.is_slow(),
        }
        if self.plan.validates(progress.step):
            line["val_acceptance_length"] = progress.val_acceptance_length
        append_metrics(self.folder / "metrics.jsonl", line)
        if line["slow"] and not progress.slow:
            progress.slow = True
            log.warning(
                "For a minute, steps have taken over %g times the %.3g s that warmup predicts. "
                "Look for other programs on the devices, and for a slow disk or network.",
                Pace.SLOWER,
                self.pace.expected_seconds,
            )

    def _save(self) -> None:
        weights, moments = self.trainer.drafter.state_dict(), self.trainer.optimizer.state()
        checkpoint = checkpoints.Checkpoint(asdict(self.progress), weights, moments)
        checkpoints.save(self.folder, checkpoint, self.settings.keep_checkpoints)

    def _resume(self, progress: Progress) -> Progress:
        if checkpoint := checkpoints.latest(self.folder):
            self.trainer.drafter.load_state_dict(checkpoint.weights)
            self.trainer.optimizer.load(checkpoint.moments)
            progress = Progress(**checkpoint.progress)
        if self.leads:
            cut_metrics(self.folder / "metrics.jsonl", progress.step)
            if progress.step:
                log.info("Resuming after step %d.", progress.step)
        return progress
