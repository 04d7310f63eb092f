"""Room for the hidden states: on the disk, or in the spool."""

from dflash.planning.estimate import bytes_per_token, foreseen_lack_of_space
from dflash.planning.experiment import Experiment
from dflash.runtime.spool import spool_problem
from dflash.target.spec import TargetShape


def space_problems(experiment: Experiment, shape: TargetShape) -> list[str]:
    config, token_bytes = (
        experiment.config,
        bytes_per_token(experiment.config, experiment.dtype, shape),
    )
    if experiment.streams:
        problem = spool_problem(config, token_bytes)
    else:
        problem = foreseen_lack_of_space(config, experiment.paths, token_bytes)
    return [problem] if problem else []
