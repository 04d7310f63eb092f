"""Planning a command, so that an unfinished run goes on with the data that it began with.

Otherwise a log that grows all day would have new keys at every start, and no run would finish.
"""

import sys
from contextlib import suppress
from typing import Any

from dflash.config import Config, HubData
from dflash.errors import UserError
from dflash.planning.experiment import Experiment
from dflash.planning.hashes import HashCache
from dflash.planning.paths import HASHES, RESULTS, SAVED
from dflash.planning.resolve import plan_experiment
from dflash.planning.seals import sealed, was_edited
from dflash.sources import find_sources


def plan_run(config: Config, goal: str = "report", alone: bool = False) -> Experiment:
    """Plan an experiment up to the stage `goal`, which runs `alone` or after those before it.

    A run that is unfinished goes on with the data that it began with.
    """
    if (begun := _unfinished(config, goal, alone)) is None:
        return plan_experiment(config).model_copy(update={"goal": goal})
    with suppress(UserError, OSError):  # in the middle of a rotation, there may be no file
        now = sealed(find_sources("data.sources", config.data.sources, _no_hub), HashCache(HASHES))
        known = [one.seal for one in begun.sources]
        if any(one.seal and one.seal.size and one.seal not in known for one in now):
            print(
                f"{config.name} goes on with the data that it began with. There is more by now, "
                f"which the next run takes. To take it at once, delete {begun.paths.home / SAVED}.",
                file=sys.stderr,
            )
    return begun.model_copy(update={"goal": goal})


def _no_hub(_: HubData) -> dict[str, Any]:
    return {"commit": "", "paths": []}


def _unfinished(config: Config, goal: str, alone: bool) -> Experiment | None:
    """The plan on the data of this name's last run, if that run is to be finished first."""
    try:
        saved = Experiment.model_validate_json((RESULTS / config.name / SAVED).read_bytes())
    except (OSError, ValueError):
        return None

    def has_reached(experiment: Experiment, stage: str) -> bool:
        stage = "sweep" if saved.points and stage == "report" else stage
        return stage in experiment.keys and experiment.paths.record(stage).exists()

    data, paths = saved.config.data, saved.paths
    is_alike = (data.sources, data.since) == (config.data.sources, config.data.since)
    has_work = has_reached(saved, "prepare") and (alone or paths.folder("generate").exists())
    # A run is split on purpose to go stage by stage, or to stop a server that holds the GPUs.
    is_open = alone or config.server.url or not has_reached(saved, saved.goal)
    if not (is_alike and (has_work or saved.points) and is_open):
        return None
    if any(not (one.hub or one.seal) or (one.seal and was_edited(one)) for one in saved.sources):
        return None
    begun = plan_experiment(config, like=saved)
    is_same = begun.keys["train"] == saved.keys["train"]
    return begun if is_same and not has_reached(begun, goal) else None
