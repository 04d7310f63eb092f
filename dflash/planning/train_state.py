"""How far training has come, as its checkpoints' headers tell without torch."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dflash.config import AUTO_WINDOW
from dflash.drafter.spec import DrafterSpec
from dflash.planning import migrate
from dflash.planning.experiment import Experiment
from dflash.planning.paths import Paths
from dflash.planning.records import stored_progress
from dflash.tokens.excerpts import trained_window
from dflash.tokens.shards import Corpus


@dataclass
class TrainState:
    """How far training has come: what a checkpoint holds beside tensors."""

    spec: dict[str, Any]  # the fields of DrafterSpec
    step: int = 0
    tokens: int = 0
    seconds: float = 0.0  # in steps alone
    flops: float = 0.0
    device_seconds: float = 0.0  # `seconds` times the drafters' devices
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    slow: bool = False
    val_acceptance_length: float | None = None
    corpus: str | None = None  # its digest
    first_loss: float | None = None
    high_in_a_row: int = 0  # steps whose loss was far above that and above chance


def read_state(checkpoint: Path) -> TrainState | None:
    with suppress(LookupError, TypeError):  # it is damaged
        return TrainState(**migrate.progress(stored_progress(checkpoint) or {}))
    return None


def newest_state(paths: Paths) -> TrainState | None:
    newest_first = sorted(paths.folder("train").glob("step-*.safetensors"), reverse=True)
    return next(filter(None, map(read_state, newest_first)), None)


def spec_to_train(
    experiment: Experiment, spare_token: int | None = 0, corpus: Corpus | None = None
) -> DrafterSpec:
    """The drafter's shape. A run that has begun keeps its own, whatever `auto` now means."""
    if begun := newest_state(experiment.paths):
        return DrafterSpec(**begun.spec)
    config, spec = experiment.config, experiment.drafter_spec(experiment.target_shape, spare_token)
    if corpus is None or config.drafter.sliding_window != "auto":
        return spec
    most = min(AUTO_WINDOW, config.train.row_tokens // 2)
    return replace(spec, sliding_window=trained_window(corpus, most))
