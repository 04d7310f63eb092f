"""What a target's config alone shows to be wrong with a run. Validate and estimate both ask."""

from collections.abc import Iterator
from typing import Any

from dflash.checks import target
from dflash.checks.engines import engine_problems, untapped_problems
from dflash.planning.engines import MemoryFit, choose_engines
from dflash.planning.experiment import Experiment


def fit_problems(experiment: Experiment, model_config: Any, fit: MemoryFit) -> Iterator[str]:
    config, shape = experiment.config, fit.shape
    yield from target.table_problems(model_config)
    yield from target.length_problems(config, shape)
    yield from target.drafter_problems(config, experiment.drafter_spec(shape), shape)
    if experiment.start and experiment.start.spec.sample_from_anchor:
        yield (
            f"The drafter {config.drafter.init} drafts from its anchor's slot too, and cannot be "
            "trained or exported here. `dflash-workflow compare` and bench.baselines measure it."
        )
    yield from engine_problems(experiment, choose_engines(config, fit), fit)


def serving_problems(experiment: Experiment, fit: MemoryFit) -> Iterator[str]:
    """Those that vLLM's own word on the target may lift."""
    config = experiment.config
    yield from target.tapping_problems(config.target, fit.shape)
    yield from untapped_problems(config, choose_engines(config, fit), fit.shape)
