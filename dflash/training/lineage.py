"""Two checkpoints beside the latest: one for a longer run to go on from, and the best validated."""

import logging
import shutil
from dataclasses import asdict
from pathlib import Path

from dflash.drafter.recipe import choose_schedule
from dflash.drafter.spec import DrafterSpec
from dflash.planning.experiment import Experiment
from dflash.planning.origins import reusable_caches
from dflash.planning.paths import BEFORE_DECAY, BEST
from dflash.planning.train_state import TrainState, read_state
from dflash.system.files import atomic
from dflash.training.metrics import cut_metrics

log = logging.getLogger(__name__)

FALL = 0.97  # of the best validation's acceptance length; above this, a difference is noise


def go_on_from_a_shorter_run(experiment: Experiment, corpus: str, spec: DrafterSpec) -> None:
    """Start this run from a matching shorter run's checkpoint from before its decay, if any.

    Up to its decay, that run took the same rows at the same rate, but for a shorter warm-up.
    """
    paths, flat = experiment.paths, choose_schedule(experiment.config).last_flat_step
    steps = {
        folder: state.step
        for folder in reusable_caches(experiment, "train")
        if (state := read_state(folder / BEFORE_DECAY)) and state.step <= flat
        if (state.corpus, state.spec) == (corpus, asdict(spec))
    }
    if not steps:
        return
    folder = max(steps, key=steps.__getitem__)
    log.info("Going on from step %d of %s, a shorter run.", steps[folder], folder)
    if (folder / paths.metrics.name).exists():
        shutil.copy(folder / paths.metrics.name, paths.metrics)
    cut_metrics(paths.metrics, steps[folder])
    own = [paths.folder("train") / BEFORE_DECAY] * (steps[folder] == flat)
    for path in [*own, paths.checkpoint(steps[folder])]:
        with atomic(path) as partial:
            shutil.copy(folder / BEFORE_DECAY, partial)


def best_score(folder: Path, corpus: str | None) -> float:
    """The validation acceptance length of the best checkpoint so far on this corpus, or 0."""
    state = read_state(folder / BEST)
    return (state.val_acceptance_length or 0.0) if state and state.corpus == corpus else 0.0


def keep_best_if_clearly_better(folder: Path, last: TrainState) -> None:
    """Delete the best checkpoint unless it clearly beats the last.

    Export takes it if it is there.
    """
    if (last.val_acceptance_length or 0) >= FALL * best_score(folder, last.corpus):
        (folder / BEST).unlink(missing_ok=True)
