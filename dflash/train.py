"""Stage train: start the ranks, and start them again from a checkpoint if one fails.

The loop itself is in training/loop.py, and a step in training/step.py.
"""

import logging
import shutil
from dataclasses import asdict
from typing import Any

from dflash.engines import store
from dflash.errors import Damaged, UserError
from dflash.planning.experiment import Experiment
from dflash.planning.keys import TRAINING_CODE, code_hash
from dflash.planning.topology import Layout, Rates, training_layout
from dflash.runtime.job import Status
from dflash.runtime.spool import spool_problem, spool_slots
from dflash.runtime.supervisor import (
    RankFailure,
    Stopped,
    clear_spools,
    compiled_after_warmup,
    launch,
    sides,
)
from dflash.stage import run_stage
from dflash.system.files import remove_partials
from dflash.training.metrics import read_metrics

log = logging.getLogger("dflash")

MODULES = {"target": "dflash.training.streaming:work", "drafter": "dflash.training.loop:work"}


def train(experiment: Experiment) -> dict[str, Any]:
    """Train the drafter, going on from the last checkpoint if there is one."""
    config, folder = experiment.config, experiment.folder("train")
    (folder / "metrics.jsonl").touch()
    experiment.link_metrics()
    experiment.clear_stamps("export")  # so that going back to another config links its own again
    # Kept with the result, so that the report and evaluate outlive deleted caches.
    upstream = {stage: experiment.record(stage) for stage in experiment.before_training}
    if not config.train.steps:
        return _keep_the_start(experiment) | {"upstream": upstream}
    shutil.copy(experiment.folder("generate") / "prompts.u64", folder)
    earlier = read_metrics(folder / "metrics.jsonl")

    streaming = upstream["capture"]["mode"] == "streaming" and config.topology.mode != "cached"
    clear_spools(experiment)
    if streaming and (problem := spool_problem(config, experiment.token_bytes)):
        raise UserError(problem)
    rates = Rates(**upstream["warmup"]["rates"])
    layout = training_layout(experiment, streaming, rates)
    spec = experiment.drafter_spec(experiment.target_shape, upstream["generate"]["spare_token"])
    details = {
        "spec": asdict(spec),
        "spool_slots": spool_slots(config, experiment.token_bytes) if streaming else None,
        "step_seconds": rates.step_seconds(layout, config.train.rows_per_step),
    }
    ranks, restarts = _train_through_failures(experiment, layout, details)

    progress = next(rank.result for rank in ranks if rank.role == "drafter")
    if progress["step"] < config.train.steps:
        raise Stopped(f"Saved step {progress['step']} and stopped. Run the same command to go on.")
    peak_flops = upstream["warmup"]["peak_flops"]["rate"]
    return {
        "mode": "streaming" if streaming else "cached",
        "topology": str(layout),
        "steps": progress["step"],
        "seconds": earlier[-1]["seconds"] if earlier else 0.0,  # this run's are added
        "tokens_per_s": progress["tokens"] / progress["seconds"],
        "flop_utilisation": progress["flops"] / (progress["device_seconds"] * peak_flops),
        **{key: progress[key] for key in ("skipped_steps", "slow", "val_acceptance_length")},
        "restarts": restarts,
        "sides": sides(ranks),
        "compile": compiled_after_warmup(ranks, upstream["warmup"]["graphs"]),
        "code": code_hash(*TRAINING_CODE),
        "upstream": upstream,
    }


def _keep_the_start(experiment: Experiment) -> dict[str, Any]:
    """With no steps to take, the drafter of drafter.init is the final checkpoint."""
    import torch

    from dflash.formats.weights import load_drafter
    from dflash.training import checkpoints

    assert experiment.start
    folder = experiment.folder("train")
    drafter = load_drafter(experiment.start.folder, torch.device("cpu"), torch.float32)
    progress = {"spec": asdict(drafter.spec), "step": 0}
    checkpoints.save(folder, checkpoints.Checkpoint(progress, drafter.state_dict(), {}), keep=1)
    (folder / "prompts.u64").touch()
    return {"steps": 0}


def _train_through_failures(
    experiment: Experiment, layout: Layout, details: dict[str, Any]
) -> tuple[list[Status], int]:
    allowed, restarts = experiment.config.topology.restarts, 0
    bar = "train", experiment.config.train.steps, "step"
    if not layout.targets:
        store.write_plan(experiment)
        store.capture_shards(experiment, store.missing_shards(experiment))
    while True:
        remove_partials(experiment.folder("train"))
        try:
            return launch(experiment, layout, MODULES, details, bar), restarts
        except Damaged as damage:
            if damage.path.parent == experiment.folder("generate"):
                raise
            missing = {} if layout.targets else store.missing_shards(experiment, thorough=True)
            if missing:
                store.capture_shards(experiment, missing)
                continue
            failure: UserError = damage  # in the spool, which a restart fills anew
        except RankFailure as error:
            failure = error
        if restarts == allowed:
            raise UserError(
                f"{failure} Run the same command to go on from the last checkpoint; "
                f"topology.restarts ({allowed}) is how often that happens by itself."
            )
        restarts += 1
        log.warning("%s Restart %d of %d, from the last checkpoint.", failure, restarts, allowed)


if __name__ == "__main__":
    run_stage("train", train)
