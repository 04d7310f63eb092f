"""Evaluation by vLLM's own counters, for a target that our engine cannot hold."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from dflash.catalog.engines import VLLM
from dflash.engines.deployment import Deployment
from dflash.engines.interface import Counters, Reply, Request
from dflash.engines.vllm import Vllm
from dflash.formats.config import read_spec
from dflash.measure.breakdown import Slice, by_slice
from dflash.measure.load import Answered, measure_server
from dflash.measure.probes import ProbeSet
from dflash.measure.results import Groups, PromptResult, requests_of
from dflash.measure.scoring import is_looping
from dflash.measure.timing import speed
from dflash.measure.workload import Workload, to_decoded
from dflash.planning.experiment import Experiment
from dflash.planning.records import DatasetScores, EvaluateRecord, Probe, Replies, Scores
from dflash.system import machine
from dflash.tokens.template import Template


def score_on_vllm(
    experiment: Experiment, template: Template, groups: Groups, probes: dict[str, ProbeSet]
) -> EvaluateRecord:
    """Score by vLLM's counters, which are sums: so each slice of a data set is asked on its own."""
    slices, lead = defaultdict[tuple[str, Slice], list[PromptResult]](list), groups.lead
    for result in groups.all:
        slices[result.dataset, Slice.of(result.request)].append(result)
    asked = [requests_of(own) for own in slices.values()]
    for probe in probes.values():
        asked.append([Request.of(prompt) for prompt in probe.prompts.values()])
        asked.append([lead[index].request for index in probe.prompts])
    answers = iter(answer_on_vllm(experiment, template.stop_tokens, asked))
    answered = dict(zip(slices, answers, strict=False))
    for key, own in slices.items():
        for result, tokens in zip(own, answered[key].replies, strict=True):
            result.reply = Reply(tokens)

    def of_dataset(name: str) -> list[Answered]:
        return [one for (dataset, _), one in answered.items() if dataset == name]

    leading = {result.dataset for result in lead}
    return EvaluateRecord(
        **dict(_scores_of([*answered.values()])),
        datasets={name: DatasetScores(**dict(_scores_of(of_dataset(name)))) for name in groups},
        breakdown=by_slice(
            (place, one.counters.verify_steps + one.counters.accepted, one.counters.verify_steps)
            for (dataset, place), one in answered.items()
            if dataset in leading
        ),
        probes={
            kind: Probe(
                setting=probe.setting,
                prompts=len(probe.prompts),
                acceptance_length=next(answers).counters.acceptance_length,
                without=next(answers).counters.acceptance_length,
            )
            for kind, probe in probes.items()
        },
        device=machine.device_name(experiment.gpus),
        engine=experiment.engines.evaluate,
    )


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


def _scores_of(answered: list[Answered]) -> Scores:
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
