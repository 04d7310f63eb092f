"""Evaluation by vLLM's own counters, for a target that our engine cannot hold."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from dflash.catalog.engines import VLLM
from dflash.engines.deployment import Deployment
from dflash.engines.interface import Counters, Request
from dflash.engines.vllm import Vllm
from dflash.formats.config import read_spec
from dflash.measure.load import Answered, measure_server
from dflash.measure.scoring import is_looping
from dflash.measure.timing import speed
from dflash.measure.workload import Workload, to_decoded
from dflash.planning.experiment import Experiment
from dflash.planning.records import Replies, Scores


def answer_on_vllm(
    experiment: Experiment,
    stop_tokens: Iterable[int],
    groups: Sequence[Sequence[Request]],
    drafter: Path | None = None,  # another than the experiment's
) -> list[Answered]:
    """Serve the drafter on vLLM, and give its replies and its counters for each group."""
    decoded = {str(n): [to_decoded(one, []) for one in own] for n, own in enumerate(groups)}
    asked = Replies(stop_tokens=sorted(stop_tokens), datasets=decoded)
    config, paths, engines = experiment.config, experiment.paths, experiment.engines
    spec, _ = read_spec(drafter := drafter or paths.drafter)
    engine = Vllm(VLLM, config.engines.named(VLLM), experiment.gpus, paths.home / "logs")
    engine.settings = engine.settings.model_copy(update={"model": ""})  # that build is for bench
    workload = Workload.of(config, asked, experiment.gpus, paths.image_folders)
    deployment = Deployment.of(
        config, experiment.revision, spec, paths, experiment.target_shape, engines.tensor_parallel
    )
    answered = measure_server(
        engine,
        engine.program(engines.vllm_version),
        workload.fit(replace(deployment, drafter=drafter), spec, engine),
        workload,
        paths.log("vllm-evaluate"),
        halves=(),
        scored=True,
    ).datasets
    return list(answered.values())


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
