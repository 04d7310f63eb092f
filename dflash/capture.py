"""Stage capture: store the target's hidden states, or leave them to train's target ranks."""

import logging
from typing import Any

from dflash.engines import store
from dflash.planning.experiment import Experiment
from dflash.stage import run_stage

log = logging.getLogger("dflash")


def capture(experiment: Experiment) -> dict[str, Any]:
    """Write the shards of hidden states that are missing. In streaming mode, only their plan."""
    store.write_plan(experiment)
    if experiment.streams:
        return {"mode": "streaming"}
    missing = store.missing_shards(experiment)
    needed = sum(missing.values()) * experiment.token_bytes
    if experiment.config.topology.mode == "auto" and store.lack_of_space(experiment, needed):
        log.info("The hidden states would not fit the disk, so they will be streamed.")
        return {"mode": "streaming"}
    return {"mode": "cached", **store.capture_shards(experiment, missing)}


if __name__ == "__main__":
    run_stage("capture", capture)
