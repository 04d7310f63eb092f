"""Stage train: start the ranks, and start them again from a checkpoint if one fails.

The loop itself is in training/loop.py, a step in training/step.py, and the resume in
training/checkpoints.py.
"""

import logging
import math
import shutil
from dataclasses import asdict, replace

from dflash.corpus import on_ranks
from dflash.corpus.ledger import note_training
from dflash.corpus.states import plan_states
from dflash.corpus.store import open_corpus
from dflash.errors import STOPPED, Damaged, UserError
from dflash.formats.provenance import Provenance, trained_context
from dflash.planning.experiment import Experiment
from dflash.planning.hashes import training_code
from dflash.planning.records import (
    CaptureRecord,
    GenerateRecord,
    PrepareRecord,
    Start,
    TrainRecord,
    Upstream,
    ValidateRecord,
    WarmupRecord,
)
from dflash.planning.topology import Layout, training_layout
from dflash.planning.train_state import newest_state, spec_to_train
from dflash.runtime.job import Status, TrainTask, compiled_after_warmup, sides
from dflash.runtime.spool import spool_capacity, spool_problem
from dflash.runtime.supervisor import RankFailure, Stopped, clear_spools, launch
from dflash.sources import public_name
from dflash.stage import run_stage
from dflash.system.files import remove_partials
from dflash.training import lineage
from dflash.training.metrics import read_metrics
from dflash.training.sampler import RowSampler
from dflash.training.trackers import tracking

log = logging.getLogger("dflash")

ENTRY_POINTS = {
    "target": "dflash.training.streaming:capture",
    "drafter": "dflash.training.loop:train",
}


def train(experiment: Experiment) -> TrainRecord:
    """Train the drafter, going on from the last checkpoint if there is one."""
    config, paths = experiment.config, experiment.paths
    paths.metrics.touch()
    paths.link_metrics()
    paths.clear_home_markers("export")  # so that going back to another config links its own again
    upstream = Upstream(validate=ValidateRecord.read(paths), prepare=PrepareRecord.read(paths))
    if not config.train.steps:
        _save_init_as_checkpoint(experiment)
        note_training(experiment)
        return TrainRecord(steps=0, start=_start(experiment), upstream=upstream)
    upstream.warmup = warmup = WarmupRecord.read(paths)
    upstream.generate, upstream.capture = GenerateRecord.read(paths), CaptureRecord.read(paths)
    _check_corpus(experiment, upstream.generate.digest)
    shutil.copy(paths.folder("generate") / "prompts.u64", paths.folder("train"))
    note_training(experiment)
    corpus = open_corpus(paths)
    spec = spec_to_train(experiment, upstream.generate.spare_token, corpus)
    sampler = RowSampler.of(config, spec, corpus)
    experiment = _with_its_steps(experiment, sampler.rows_in_an_epoch())
    log.info("The drafter's window is %s.", spec.sliding_window or "unlimited")
    if not newest_state(paths):
        lineage.go_on_from_a_shorter_run(experiment, upstream.generate.digest, spec)
    config, earlier = experiment.config, read_metrics(paths.metrics)

    streaming = upstream.capture.mode == "streaming" and config.topology.mode != "cached"
    clear_spools(config)
    if streaming and (problem := spool_problem(config, experiment.token_bytes)):
        raise UserError(problem)
    rows, engine = config.train.rows_per_step, experiment.engines.capture
    each = experiment.engines.gpus_each(engine)
    rates = replace(warmup.rates, capture_row=warmup.rates.capture_row * sampler.read_per_token)
    layout = training_layout(config.topology, experiment.gpus, streaming, rows, rates, each)
    task = TrainTask(
        spec=spec,
        corpus=upstream.generate.digest,
        spool_capacity=spool_capacity(config, experiment.token_bytes) if streaming else None,
        step_seconds=rates.step_seconds(layout, rows),
    )
    with tracking(experiment):
        ranks, restarts = _train_through_failures(experiment, layout, task)

    progress = next(rank.result.progress for rank in ranks if rank.result.progress)
    if progress.step < config.train.steps:
        raise Stopped(f"{STOPPED} Saved step {progress.step}.")
    lineage.keep_best_if_clearly_better(paths.folder("train"), progress)
    return TrainRecord(
        start=_start(experiment),
        mode="streaming" if streaming else "cached",
        topology=str(layout),
        engine=engine if streaming else None,
        steps=progress.step,
        seconds=earlier[-1]["seconds"] if earlier else 0.0,  # this run's are added
        tokens_per_s=progress.tokens / progress.seconds,
        flop_utilisation=progress.flops / (progress.device_seconds * warmup.peak_flops.rate),
        peak_gib=max(filter(None, (rank.result.peak_gib for rank in ranks)), default=None),
        fp8=any(rank.result.fp8 for rank in ranks),
        skipped_steps=progress.skipped_steps,
        slow=progress.slow,
        val_acceptance_length=progress.val_acceptance_length,
        restarts=restarts,
        sides=sides(ranks),
        compile=compiled_after_warmup(ranks, warmup.graphs),
        code=training_code(),
        upstream=upstream,
    )


def _with_its_steps(experiment: Experiment, rows: int) -> Experiment:
    """The experiment with its number of steps, given the rows of a pass over the data."""
    train = experiment.config.train
    steps = math.ceil(train.epochs * rows / train.rows_per_step) if train.epochs else train.steps
    log.info("%d steps make %.3g passes over the data.", steps, steps * train.rows_per_step / rows)
    return experiment.changed(train={"steps": steps})


def _check_corpus(experiment: Experiment, digest: str) -> None:
    """Refuse to resume on a corpus that has changed, or start afresh under `-R train`.

    Text that was written again may differ by rounding, and steps would then take other rows.
    """
    state = newest_state(experiment.paths)
    if not state or state.corpus in (None, digest) or experiment.config.train.resume_on_other_text:
        return
    saved = sorted(experiment.paths.folder("train").glob("step-*.safetensors"))
    if "train" not in experiment.forced:
        raise UserError(
            f"{saved[-1]} was trained on other text: the corpus has been written again since. To "
            "start afresh, add `-R train`. To go on from it with the new text, set "
            "`train: {resume_on_other_text: true}`."
        )
    log.info("The corpus has changed, so training starts afresh.")
    for path in saved:
        path.unlink()
    experiment.paths.metrics.write_bytes(b"")


def _start(experiment: Experiment) -> Start | None:
    if not (experiment.start and (folder := experiment.init_folder)):
        return None
    name, revision = public_name(experiment.start.model), experiment.start.revision
    provenance = Provenance.read(folder)
    provenance.trained_context = trained_context(folder)
    return Start(name=name, revision=revision, provenance=provenance)


def _save_init_as_checkpoint(experiment: Experiment) -> None:
    """Save the drafter of drafter.init as the final checkpoint, for a run with no steps."""
    import torch

    from dflash.formats.weights import load_drafter
    from dflash.training import checkpoints

    assert experiment.init_folder
    drafter = load_drafter(experiment.init_folder, torch.device("cpu"), torch.float32)
    progress = {"spec": asdict(experiment.drafter_spec(experiment.target_shape)), "step": 0}
    folder = experiment.paths.folder("train")
    checkpoints.save(folder, checkpoints.Checkpoint(progress, drafter.state_dict(), {}), keep=1)
    (folder / "prompts.u64").touch()


def _train_through_failures(
    experiment: Experiment, layout: Layout, task: TrainTask
) -> tuple[list[Status], int]:
    paths, allowed, restarts = experiment.paths, experiment.config.topology.restarts, 0
    bar = "train", experiment.config.train.steps, "step"
    if not layout.targets:
        on_ranks.capture(experiment, plan_states(experiment))
    while True:
        remove_partials(paths.folder("train"))
        try:
            return launch(experiment, layout, ENTRY_POINTS, task, bar), restarts
        except Damaged as damage:
            if damage.path.parent == paths.folder("generate"):
                raise
            if not layout.targets and (missing := plan_states(experiment, thorough=True)):
                on_ranks.capture(experiment, missing)
                continue
            failure: UserError = damage  # in the spool, which a restart fills anew
        except RankFailure as error:
            failure = error
        if restarts == allowed:
            raise UserError(
                f"{failure} Run the same command to go on from the last checkpoint; "
                f"topology.restarts ({allowed}) is how often that happens by itself."
            )
        restarts += 1
        log.warning("%s Restart %d of %d, from the last checkpoint.", failure, restarts, allowed)


if __name__ == "__main__":
    run_stage(TrainRecord, train)
