"""A drafter rank: the training loop, the same for cached and streamed states."""

import logging
import math
import time
from dataclasses import asdict, replace

import torch

from dflash.corpus.states import States
from dflash.corpus.store import open_corpus
from dflash.drafter.recipe import choose_schedule
from dflash.errors import UserError
from dflash.planning.paths import BEFORE_DECAY, BEST
from dflash.planning.train_state import TrainState, newest_state
from dflash.runtime.job import RankResult, TrainTask
from dflash.runtime.rank import Rank
from dflash.runtime.spool import Spool
from dflash.runtime.supervisor import START_UP_SECONDS
from dflash.system.device import compile_counts, open_device, peak_gib, use_compile_cache_copy
from dflash.target.head import load_embedding_and_head
from dflash.training import checkpoints
from dflash.training.lineage import best_score
from dflash.training.loader import Loader
from dflash.training.metrics import MetricsLogger, StepResult
from dflash.training.sampler import RowSampler, node_rows
from dflash.training.step import build_trainer
from dflash.training.validation import acceptance_length, context_scale

log = logging.getLogger(__name__)

MOST_BAD_IN_A_ROW = 10  # steps that are not finite, or whose loss is high
HIGH = 2.0  # times the loss of guessing, or that of the first step if it was more


def train(rank: Rank) -> RankResult:
    loop = Loop(rank)
    loop.run()
    peak, fp8 = peak_gib(loop.collator.device), loop.trainer.fp8
    return RankResult(progress=loop.progress, compile=compile_counts(), peak_gib=peak, fp8=fp8)


class Loop:
    def __init__(self, rank: Rank) -> None:
        experiment, task, layout = rank.job.experiment, rank.job.task, rank.job.layout
        assert isinstance(task, TrainTask)
        config, paths = experiment.config, experiment.paths
        self.rank, self.config, self.folder = rank, config, paths.folder("train")

        device = open_device(layout.gpus > 0, rank.threads)
        # Longer than the supervisor waits: it can name the rank that is at fault.
        rank.join_peers(2 * max(START_UP_SECONDS, config.topology.stall_seconds))
        if experiment.compiles:
            use_compile_cache_copy(paths.folder("warmup"), rank.private_folder)
        shared = load_embedding_and_head(
            experiment.target_folder,
            experiment.target_shape.tied_head,
            device,
            getattr(torch, experiment.dtype),
        )
        self.trainer, self.collator = build_trainer(
            config,
            task.spec,
            shared,
            experiment.init_folder,
            experiment.compiles,
            rank.peers == 1,
            rank.node_peers(),
        )

        if newest_state(paths):
            phase = choose_schedule(config).phases[-1]
            self.trainer.bind_gradients(self.collator.batch([], phase, (0,)))

        # A resumed run differs from a new one only in this: all that follows starts from its step.
        resumed = checkpoints.resume(self.folder, self.trainer.drafter, self.trainer.optimizer)
        self.progress = resumed or TrainState(asdict(task.spec))
        self.progress.corpus, done = task.corpus, self.progress.step
        self.best = best_score(self.folder, task.corpus)

        self.sampler = RowSampler.of(config, task.spec, open_corpus(paths))
        source = Spool(rank.spool, task.spool_capacity) if task.spool_capacity else States(paths)
        if isinstance(source, Spool) and rank.role_index == 0:
            source.start(done)
        rows = node_rows(self.sampler.groups(done), rank.node, layout)
        own_rows = ((number, row) for number, owner, row in rows if owner == rank.index)
        self.loader = Loader(own_rows, source, self.collator, rank.waiting)

        self.metrics = MetricsLogger(
            self.progress,
            paths.metrics,
            paths.tensorboard,
            task.step_seconds,
        )
        if rank.leads:
            self.metrics.rewind()
            if resumed:
                log.info("Resuming after step %d.", done)

    def run(self) -> None:
        settings, sampler, progress = self.config.train, self.sampler, self.progress
        if progress.step == 0 and sampler.schedule.recipe.scale_context:
            self._scale_context()
        for step in range(progress.step + 1, settings.steps + 1):
            result = self._step(step)
            last, validates = result.stop or step == settings.steps, sampler.validates(step)
            self._check_divergence(result, last)
            if validates:
                rows = self.loader.take(self._share(len(sampler.validation)))
                progress.val_acceptance_length = acceptance_length(
                    self.trainer, rows, self.collator
                )
            if self.rank.leads:
                self._show(result)
                if step % settings.log_every == 0 or validates or last:
                    self.metrics.write(result, sampler.schedule, validates)
                if not progress.high_in_a_row:
                    self._save(validates, last)
            if last:
                break

    def _step(self, step: int) -> StepResult:
        start, schedule = time.perf_counter(), self.sampler.schedule
        share = self._share(self.config.train.rows_per_step)
        # A rank without a row of its own brings an empty one, since all must take every step.
        empty = [] if share else [self.collator.batch([], schedule.phase_at(step), (0,))]
        for count, batch in enumerate(empty or self.loader.take(share), 1):
            with self.rank.with_peers(count >= share):
                self.trainer.accumulate(batch, last=count >= share)
        with self.rank.with_peers():
            result = self.trainer.update(schedule.lr_at(step), self.rank.asked_to_stop)
        self._advance(result, time.perf_counter() - start)
        return result

    def _advance(self, result: StepResult, seconds: float) -> None:
        progress = self.progress
        progress.step += 1
        progress.tokens += result.tokens
        progress.seconds += seconds
        progress.flops += result.flops
        progress.device_seconds += seconds * self.rank.job.layout.drafter_devices
        progress.skipped_steps += not result.applied
        progress.skipped_in_a_row = 0 if result.applied else progress.skipped_in_a_row + 1
        self.metrics.pace.add(seconds)

    def _check_divergence(self, result: StepResult, last: bool) -> None:
        """Raise if training has diverged: its steps are not finite, or its loss stays high.

        No checkpoint is saved while the loss is high, so the last one is from before it rose.
        """
        progress = self.progress
        if result.applied:
            first = progress.first_loss = progress.first_loss or result.loss
            limit = HIGH * max(first, math.log(self.trainer.drafter.spec.vocab_size))
            progress.high_in_a_row = progress.high_in_a_row + 1 if result.loss > limit else 0
        if progress.skipped_in_a_row >= MOST_BAD_IN_A_ROW:
            cause = f"{progress.skipped_in_a_row} steps in a row were not finite"
        elif progress.high_in_a_row >= (1 if last else MOST_BAD_IN_A_ROW):
            cause = f"the loss went from {progress.first_loss:.3g} to {result.loss:.3g}"
        else:
            return
        raise UserError(
            f"Training diverged: {cause}, by step {progress.step}. Lower train.lr, which is "
            f"{self.sampler.schedule.recipe.lr:g}, to a third or less. Any checkpoint from before "
            f"that is kept in {self.folder}."
        )

    def _share(self, rows: int) -> int:
        """How many of a group's rows are this rank's."""
        return len(range(self.rank.index, rows, self.rank.peers))

    def _scale_context(self) -> None:
        rows = self.loader.take(self._share(len(self.sampler.calibration)))
        scale = context_scale(rows, self.collator)
        self.trainer.drafter.context_scale.copy_(scale)
        if self.config.drafter.init:  # so that it computes what it did
            self.trainer.drafter.fc.weight.data /= scale

    def _show(self, result: StepResult) -> None:
        step, score = self.progress.step, self.progress.val_acceptance_length
        note = f"loss {result.loss:.3f}" + (f", acceptance {score:.2f}" if score else "")
        self.rank.report(step, note)
        if not result.applied:
            log.warning("Step %d was not finite, and is left out.", step)

    def _save(self, validated: bool, last: bool) -> None:
        """Write whichever checkpoints are due. The one that a resume takes is written last."""
        settings, step = self.config.train, self.progress.step
        score = self.progress.val_acceptance_length or 0.0
        if validated and score > self.best and step < settings.steps:
            self.best = score
            checkpoints.write(self.folder / BEST, replace(self._checkpoint(), moments={}))
        if step == self.sampler.schedule.last_flat_step:
            checkpoints.write(self.folder / BEFORE_DECAY, self._checkpoint())
        if step % settings.checkpoint_every == 0 or last:
            checkpoints.save(self.folder, self._checkpoint(), settings.keep_checkpoints)

    def _checkpoint(self) -> checkpoints.Checkpoint:
        weights, moments = self.trainer.drafter.state_dict(), self.trainer.optimizer.state()
        return checkpoints.Checkpoint(asdict(self.progress), weights, moments)
