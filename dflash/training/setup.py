"""Building the trainer, alike in warmup and in every drafter rank, so that their graphs match."""

import torch

from dflash.drafter.initial import give_aids
from dflash.drafter.model import Drafter
from dflash.drafter.recipe import Recipe
from dflash.drafter.serving import load_drafter
from dflash.experiment import Experiment
from dflash.specs.drafter import DrafterSpec
from dflash.target.tables import load_tables
from dflash.training.batches import Batcher
from dflash.training.replay import ReplayingTrainer, gains_by_replay
from dflash.training.step import Trainer


def build(
    experiment: Experiment, spec: DrafterSpec, device: torch.device, replay: bool = False
) -> tuple[Trainer, Batcher]:
    """Only a lone rank may `replay`: the exchange of gradients cannot be recorded."""
    config, dtype = experiment.config, getattr(torch, experiment.dtype)
    tables = load_tables(experiment.target_folder, experiment.target_shape.tied_head, device, dtype)
    train, recipe = config.train, Recipe.of(config)
    torch.manual_seed(config.seed)
    with device:
        drafter = Drafter(spec)
    if experiment.start:
        drafter.load_state_dict(
            load_drafter(experiment.start.folder, device, torch.float32).state_dict()
        )
    elif recipe.aided:
        give_aids(drafter, tables.head)
    for layer in drafter.layers:
        layer.recomputes = train.recompute
    batcher = Batcher(spec, train.row_tokens, train.row_slots, device, dtype, config.capture.fp8)
    parts = drafter, tables, recipe.muon, experiment.compiles, train.fp8
    if not (replay and gains_by_replay(batcher)) or train.recompute:
        return Trainer(*parts), batcher
    trainer = ReplayingTrainer(*parts)
    trainer.record(batcher.batch([], shape, (0,)) for shape in recipe.shapes)
    return trainer, batcher
