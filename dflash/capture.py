"""Stage capture: store the target's hidden states, or leave them to train's target ranks."""

import logging

from dflash.catalog.engines import BUILTIN
from dflash.corpus import on_ranks
from dflash.corpus.states import plan_states
from dflash.planning.estimate import lack_of_space
from dflash.planning.experiment import Experiment
from dflash.planning.records import CaptureRecord
from dflash.reporting.data import agreement_warnings, check_agreement
from dflash.stage import run_stage

log = logging.getLogger("dflash")


def capture(experiment: Experiment) -> CaptureRecord:
    """Write the shards of hidden states that are missing. In streaming mode, none."""
    config = experiment.config
    written_elsewhere = config.server.url or (config.data.replies == "keep" and experiment.sources)
    fits_builtin = experiment.engines.evaluate == BUILTIN
    agreement = on_ranks.agreement(experiment) if written_elsewhere and fits_builtin else None
    if agreement is not None:
        log.info(
            "The target would have chosen %.0f%% of a sample of reply tokens.", 100 * agreement
        )
        check_agreement(agreement, config)
    for heading, text in agreement_warnings(agreement):
        log.warning("%s: %s", heading, text)
    if experiment.streams:
        return CaptureRecord(mode="streaming", agreement=agreement)
    missing = plan_states(experiment)
    needed = sum(missing.values()) * experiment.token_bytes
    if config.topology.mode == "auto" and lack_of_space(needed, experiment.checkpoint_bytes):
        log.info("The hidden states would not fit the disk, so they will be streamed.")
        return CaptureRecord(mode="streaming", agreement=agreement)
    speed = on_ranks.capture(experiment, missing)
    return CaptureRecord(mode="cached", agreement=agreement, **speed.model_dump(exclude_unset=True))


if __name__ == "__main__":
    run_stage(CaptureRecord, capture)
