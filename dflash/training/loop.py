"""A drafter rank: the training loop, the same for cached and streamed states."""

import logging
import time
from dataclasses import asdict
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from dflash.drafter.spec import DrafterSpec
from dflash.engines import store
from dflash.runtime.rank import Rank
from dflash.runtime.spool import Spool
from dflash.runtime.supervisor import START_UP_SECONDS
from dflash.system.device import compile_counts, open_device, use_compile_cache_copy
from dflash.training import checkpoints
from dflash.training.loader import Feed
from dflash.training.metrics import Ledger, Outcome, Progress
from dflash.training.sampler import Plan
from dflash.training.step import build
from dflash.training.validation import acceptance_length, context_scale

log = logging.getLogger(__name__)


def work(rank: Rank) -> dict[str, Any]:
    run = Run(rank)
    run.train()
    return asdict(run.progress) | {"compile": compile_counts()}


class Run:
    def __init__(self, rank: Rank) -> None:
        experiment, details = rank.job.experiment, rank.job.details
        self.rank, self.settings = rank, experiment.config.train
        self.folder = experiment.folder("train")
        device = open_device(rank.job.layout.gpus > 0, rank.threads)
        _join_peers(rank)
        if experiment.compiles:
            use_compile_cache_copy(experiment.folder("warmup"), rank.private_folder)
        spec = DrafterSpec(**details["spec"])
        self.trainer, self.batcher = build(experiment, spec, device, replay=rank.peers == 1)
        self.progress = self._resume() or Progress(details["spec"])
        corpus = store.open_corpus(experiment)
        self.plan = Plan(experiment.config, corpus.lengths, corpus.validation)
        self.ledger = Ledger(rank, self.plan, self.progress)
        slots = details["spool_slots"]
        source = Spool(rank.spool, slots) if slots else store.open_states(experiment)
        if isinstance(source, Spool) and rank.local_index == 0:
            source.start(self.progress.step)
        self.feed = Feed(rank, self.plan.groups(self.progress.step), source, self.batcher)

    def train(self) -> None:
        settings, plan, progress = self.settings, self.plan, self.progress
        if progress.step == 0 and plan.recipe.scales_context:
            self._scale_context()
        for step in range(progress.step + 1, settings.steps + 1):
            outcome = self._step(step)
            last = outcome.stop or step == settings.steps
            if plan.validates(step):
                rows = self.feed.take(len(plan.validation))
                score = acceptance_length(self.trainer, rows, self.batcher)
                progress.val_acceptance_length = score
            if self.rank.leads and (step % settings.log_every == 0 or plan.validates(step) or last):
                self.ledger.write(outcome)
            if self.rank.leads and (step % settings.checkpoint_every == 0 or last):
                self._save()
            if last:
                break

    def _step(self, step: int) -> Outcome:
        start, rows, recipe = time.perf_counter(), self.settings.rows_per_step, self.plan.recipe
        share = self.feed.share(rows)
        # A rank without a row of its own brings an empty one, since all must take every step.
        empty = [] if share else [self.batcher.batch([], recipe.shape_at(step), (0,))]
        for count, batch in enumerate(empty or self.feed.take(rows), 1):
            with self.rank.with_peers(count >= share):
                self.trainer.accumulate(batch, last=count >= share)
        with self.rank.with_peers():
            outcome = self.trainer.update(recipe.lr_at(step), self.rank.asked_to_stop)
        self.ledger.count(outcome, time.perf_counter() - start)
        return outcome

    def _scale_context(self) -> None:
        scale = context_scale(self.feed.take(len(self.plan.calibration)), self.batcher)
        self.trainer.drafter.context_scale.copy_(scale)
        if self.plan.recipe.warm:  # so that it computes what it did
            self.trainer.drafter.fc.weight.data /= scale

    def _save(self) -> None:
        weights, moments = self.trainer.drafter.state_dict(), self.trainer.optimizer.state()
        checkpoint = checkpoints.Checkpoint(asdict(self.progress), weights, moments)
        checkpoints.save(self.folder, checkpoint, self.settings.keep_checkpoints)

    def _resume(self) -> Progress | None:
        if not (checkpoint := checkpoints.latest(self.folder)):
            return None
        drafter, weights = self.trainer.drafter, checkpoint.weights
        if drafter.probe and "probe.weight" not in weights:
            weights = weights | {"probe.weight": drafter.probe.weight}
            if self.rank.leads:
                log.warning(
                    "This run began under another version of its recipe, and goes on under this "
                    "one. To start it afresh, add `-R train`."
                )
        drafter.load_state_dict(weights)
        self.trainer.optimizer.load(checkpoint.moments)
        return Progress(**checkpoint.progress)


def _join_peers(rank: Rank) -> None:
    if rank.peers > 1:
        # Longer than the supervisor's patience: it can name the rank that is at fault.
        seconds = 2 * max(START_UP_SECONDS, rank.job.experiment.config.topology.stall_seconds)
        backend, patience = rank.job.layout.backend, timedelta(seconds=seconds)
        dist.init_process_group(backend, rank.meeting, patience, rank.peers, rank.index)
