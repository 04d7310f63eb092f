"""Building the trainer, alike in warmup and in every drafter rank, so that their graphs match."""

import torch

from dflash.drafter.model import Drafter
from dflash.drafter.recipe import Recipe
from dflash.drafter.serving import load_drafter
from dflash.experiment import Experiment
from dflash.specs.drafter import DrafterSpec
from dflash.target.tables import load_tables
from dflash.training.batches import Batcher
from dflash.training.step import Trainer


def build(
    experiment: Experiment, spec: DrafterSpec, device: torch.device
) -> tuple[Trainer, Batcher]:
    config, dtype = experiment.config, getattr(torch, experiment.dtype)
    tables = load_tables(experiment.target_folder, experiment.target_shape.tied_head, device, dtype)
    torch.manual_seed(config.seed)
    with device:
        drafter = Drafter(spec)
    if experiment.start:
        drafter.load_state_dict(
            load_drafter(experiment.start.folder, device, torch.float32).state_dict()
        )
    train = config.train
    for layer in drafter.layers:
        layer.recomputes = train.recompute
    trainer = Trainer(drafter, tables, Recipe.of(config).muon, experiment.compiles, train.fp8)
    return trainer, Batcher(
        spec, train.row_tokens, train.row_slots, device, dtype, config.capture.fp8
    )
