"""Building the trainer, alike in warmup and in every drafter rank, so that their graphs match."""

import numpy as np
import torch
import torch.distributed as dist

from dflash.drafter.cost import row_flops
from dflash.drafter.model import Drafter
from dflash.drafter.recipe import Recipe
from dflash.drafter.serving import load_drafter
from dflash.experiment import Experiment
from dflash.specs.drafter import DrafterSpec
from dflash.target.tables import load_tables
from dflash.training.batches import Batcher
from dflash.training.replay import MOST_FLOPS, ReplayingTrainer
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
    batcher = Batcher(spec, train.row_tokens, train.row_slots, device, dtype, config.capture.fp8)
    recipe = Recipe.of(config)
    parts = drafter, tables, recipe.muon, experiment.compiles, train.fp8
    contexts = np.zeros(train.row_slots // spec.block_size)
    small = row_flops(spec, train.row_tokens, contexts, spec.block_size) < MOST_FLOPS
    # Neither the exchange between ranks nor recomputing can be recorded.
    if device.type != "cuda" or not small or dist.is_initialized() or train.recompute:
        return Trainer(*parts), batcher
    trainer = ReplayingTrainer(*parts)
    trainer.record(batcher.batch([], size, (0,)) for size in recipe.block_sizes)
    return trainer, batcher
