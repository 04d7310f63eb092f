"""Checks of the room for the hidden states, on the disk or in the spool, and for checkpoints."""

import shutil

from dflash.catalog.engines import ENGINES
from dflash.planning.engines import EXTRACTED_TOKENS, Engines
from dflash.planning.estimate import bytes_per_token, checkpoint_bytes, foreseen_lack_of_space
from dflash.planning.experiment import Experiment
from dflash.planning.paths import RESULTS
from dflash.runtime.spool import room_problem, spool_problem
from dflash.system.files import size_text
from dflash.target.spec import TargetShape

EXTRACTED_DOCUMENTS = 32  # of the longest, whose states vLLM may hand over at one time


def space_problems(experiment: Experiment, shape: TargetShape, engines: Engines) -> list[str]:
    config, paths = experiment.config, experiment.paths
    token_bytes = bytes_per_token(config, experiment.dtype, shape)
    saved = checkpoint_bytes(config, experiment.drafter_spec(shape), paths)
    if experiment.streams:
        problems = [spool_problem(config, token_bytes)]
    else:
        problems = [foreseen_lack_of_space(config, paths, token_bytes, saved)]
    # A server's states pass through the spool's folder, in any mode.
    if ENGINES[engines.capture].is_program and not paths.record("train").exists():
        longest = config.data_for(shape.max_positions).longest
        passing = min(EXTRACTED_DOCUMENTS * longest, EXTRACTED_TOKENS) * token_bytes
        title = ENGINES[engines.capture].title
        problems.append(room_problem(config, passing, f"{title}'s hidden states"))
    if saved > (free := shutil.disk_usage(RESULTS).free):
        problems.append(
            f"Checkpoints and the export need {size_text(saved)}, and the disk has "
            f"{size_text(free)} free. Free some space, as with `dflash-workflow clean`."
        )
    return list(filter(None, problems))
