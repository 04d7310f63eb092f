"""Evaluation by vLLM's own counters, for a target that our engine cannot hold."""

import numpy as np

from dflash.catalog.engines import VLLM
from dflash.engines.deployment import Deployment
from dflash.engines.interface import Counters
from dflash.engines.vllm import Vllm
from dflash.formats.config import read_spec
from dflash.measure.load import Answered, Workload, measure_server
from dflash.measure.scoring import is_looping
from dflash.measure.timing import speed
from dflash.planning.experiment import Experiment
from dflash.planning.records import Decoded, Replies, Scores


def score_on_vllm(
    experiment: Experiment, asked: Replies
) -> tuple[Scores, dict[str, Scores], Replies]:
    """Score the drafter on vLLM, over all prompts and for each data set.

    Also returns `asked` with the server's replies.
    """
    config, paths, engines = experiment.config, experiment.paths, experiment.engines
    spec, _ = read_spec(paths.drafter)
    engine = Vllm(VLLM, config.engines.named(VLLM), experiment.gpus, paths.home / "logs")
    engine.settings = engine.settings.model_copy(update={"model": ""})  # that build is for bench
    workload = Workload.of(config, asked, experiment.gpus)
    deployment = Deployment.of(
        config, experiment.revision, spec, paths, experiment.target_shape, engines.tensor_parallel
    )
    answered = measure_server(
        engine,
        engine.program(engines.vllm_version),
        workload.fit(deployment, spec, engine),
        workload,
        paths.log("vllm-evaluate"),
        timed=False,
        scored=True,
    ).datasets
    decoded = {
        name: [
            Decoded(one.prompt, reply)
            for one, reply in zip(own, answered[name].replies, strict=True)
        ]
        for name, own in asked.datasets.items()
    }
    each = {name: scores_of([one]) for name, one in answered.items()}
    return scores_of([*answered.values()]), each, asked.model_copy(update={"datasets": decoded})


def scores_of(answered: list[Answered]) -> Scores:
    """The scores from a server's counters, which are sums over prompts and so give no interval."""
    replies = [reply for one in answered for reply in one.replies]
    total = Counters.total(one.counters for one in answered)
    steps = total.verify_steps
    by_slot = np.sum([one.accepted_by_slot for one in answered], 0)
    return Scores(
        acceptance_length=total.acceptance_length,
        acceptance_interval=None,
        slot_acceptance=(by_slot / steps).tolist() if steps else [],
        checks=int(steps),
        looping=sum(map(is_looping, replies)),
        acceptance_without_loops=None,
        **dict(speed([])),
        prompts=len(replies),
        timed_prompts=0,
        lossless=None,
        identical=0,
        widest_parting=None,
    )
