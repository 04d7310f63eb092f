"""Evaluation in the built-in engine: by decoding, or by teacher forcing on logged replies."""

import logging
from dataclasses import replace
from typing import Any

import torch

from dflash.drafter.model import Drafter
from dflash.engines.builtin import load_target
from dflash.engines.decoder import Proposer, SpeculativeDecoder
from dflash.engines.interface import Reply, Request
from dflash.formats.weights import load_drafter
from dflash.measure import scoring, timing
from dflash.measure.breakdown import break_down
from dflash.measure.forcing import teacher_forced
from dflash.measure.probes import ProbeSet
from dflash.measure.results import Groups, PromptResult, requests_of
from dflash.measure.samples import choose_samples
from dflash.planning.experiment import Experiment
from dflash.planning.records import (
    DatasetScores,
    DraftLength,
    EvaluateRecord,
    Probe,
    Scores,
    Speed,
)
from dflash.system import machine
from dflash.system.device import open_device
from dflash.system.progress import Bar
from dflash.target.model import Target
from dflash.tokens.sampling import Sampling
from dflash.tokens.template import Template

log = logging.getLogger("dflash")

ASKED_AGAIN = 16  # sampled prompts of each data set, greedily


def score_by_decoding(
    experiment: Experiment, template: Template, groups: Groups, probes: dict[str, ProbeSet]
) -> EvaluateRecord:
    """Decode all prompts with the drafter, compare with plain decoding, and time a few."""
    results, count = groups.all, experiment.config.evaluate.timed_prompts
    timed = [result for group in groups.values() for result in group[:count]]
    target, proposer = _load(experiment)
    log.info("Decoding %d prompts, and timing %d of them.", len(results), len(timed))
    with Bar("evaluate", None, "step") as bar:
        speculative = SpeculativeDecoder(target, proposer, bar.advance)
        plain = replace(speculative, proposer=None)
        _decode(groups, plain, speculative)
        slots = scoring.acceptance([t.reply for t in results], speculative.block).slot_acceptance
        lengths = timing.estimate_lengths(speculative, timed[0].request, slots) if timed else []
        best_length, best = _time(timed, plain, speculative, lengths)
        probed = {kind: _probe(probe, groups, speculative) for kind, probe in probes.items()}
        answered = {n: [(one.prompt, one.reply) for one in own] for n, own in groups.items()}
        samples = choose_samples(experiment, template, answered, speculative)
    texts = [(result.request.prompt, result.reply.tokens) for result in results]
    before = [teacher_forced(target, [one], texts)[0] for one in _warm_start(experiment, target)]
    return EvaluateRecord(
        **_of_replies(experiment, template, groups, speculative, before),
        probes=probed,
        unenforced_schemas=_with_schemas(results),
        draft_lengths=lengths,
        best_draft_length=best_length if best.speedup else None,
        best_speedup=best.speedup,
        best_speedup_interval=best.speedup_interval,
        samples=samples,
    )


def score_by_forcing(experiment: Experiment, template: Template, groups: Groups) -> EvaluateRecord:
    """Score the drafter on the logged replies. Only the prompts that have none are decoded."""
    results = groups.all
    others = [result for result in results if not result.prompt.logged]
    (target, proposer), logged = _load(experiment), len(results) - len(others)
    log.info("Reading %d logged replies, and decoding %d prompts.", logged, len(others))
    with Bar("evaluate", None, "step") as bar:
        decoder = SpeculativeDecoder(target, proposer, bar.advance)
        written = (reply.tokens for reply in decoder.decode(requests_of(others)))
        texts = [(one.request.prompt, one.prompt.logged or next(written)) for one in results]
        drafters = [proposer.drafter, *_warm_start(experiment, target)]
        forced, *before = teacher_forced(target, drafters, texts)
    for result, reply in zip(results, forced, strict=True):
        result.reply = reply
    return EvaluateRecord(
        **_of_replies(experiment, template, groups, decoder, before),
        logged=logged,
        unenforced_schemas=_with_schemas(others),
    )


def _load(experiment: Experiment) -> tuple[Target, Proposer]:
    device = open_device(experiment.gpus > 0, machine.cores())
    drafter = load_drafter(experiment.paths.drafter, device, getattr(torch, experiment.dtype))
    needs_check = not experiment.config.train.steps  # otherwise warmup has checked it
    target = load_target(experiment, device, drafter.spec.target_layer_ids, check=needs_check)
    return target, Proposer(drafter, target)


def _of_replies(
    experiment: Experiment,
    template: Template,
    groups: Groups,
    decoder: SpeculativeDecoder,
    before: list[list[Reply]],  # the same replies with a warm start's commits, if there is one
) -> dict[str, Any]:
    """The fields of the record that follow from the prompts' replies."""
    replies = [result.reply for result in groups.all]
    return dict(_score(groups.all, decoder)) | {
        "datasets": {n: DatasetScores(**dict(_score(own, decoder))) for n, own in groups.items()},
        "breakdown": break_down(template, [(one.request, one.reply) for one in groups.lead]),
        "gain": scoring.difference(replies, *before) if before else None,
        "device": machine.device_name(experiment.gpus),
    }


def _with_schemas(results: list[PromptResult]) -> int:
    return sum(bool(result.request.sampling.schema) for result in results)


def _probe(probe: ProbeSet, groups: Groups, decoder: SpeculativeDecoder) -> Probe:
    replies = decoder.decode([Request.of(one, index) for index, one in probe.prompts.items()])
    before = [groups.lead[index].reply for index in probe.prompts]
    now, then = (scoring.acceptance(own, decoder.block) for own in (replies, before))
    return Probe(
        setting=probe.setting,
        prompts=len(replies),
        acceptance_length=now.acceptance_length,
        without=then.acceptance_length,
    )


def _decode(groups: Groups, plain: SpeculativeDecoder, speculative: SpeculativeDecoder) -> None:
    """Decode every prompt with the drafter, and compare its text with plain decoding's.

    Only greedy replies can be compared token by token, so a few sampled prompts are asked again.
    """
    results = groups.all
    for result, reply in zip(results, speculative.decode(requests_of(results)), strict=True):
        result.reply = reply
    greedy = [one for one in results if not one.request.sampling.temperature]
    sampled = ([one for one in own if one.request.sampling.temperature] for own in groups.values())
    again = [one for own in sampled for one in own[:ASKED_AGAIN]]
    asked = [replace(r, sampling=Sampling.of(r.sampling.stop_tokens)) for r in requests_of(again)]
    drafted = [one.reply for one in greedy] + speculative.decode(asked)
    alone = plain.decode(requests_of(greedy) + asked)
    for result, ours, theirs in zip(greedy + again, drafted, alone, strict=True):
        result.is_compared = True
        result.margin = scoring.divergence_margin(
            plain.target, result.request.prompt, ours.tokens, theirs.tokens
        )


def _warm_start(experiment: Experiment, target: Target) -> list[Drafter]:
    """The drafter that training started from, if there is one."""
    folder = experiment.config.train.steps and experiment.init_folder
    return [load_drafter(folder, target.device, target.dtype)] if folder else []


def _time(
    results: list[PromptResult],
    plain: SpeculativeDecoder,
    speculative: SpeculativeDecoder,
    estimates: list[DraftLength],
) -> tuple[int, Speed]:
    """Time whole blocks, and the draft length that promises most. Gives the faster of the two."""
    assert speculative.proposer
    whole = speculative.block - 1
    promising = max(estimates, key=lambda length: length.speedup).drafts if estimates else whole
    decoders = {whole: speculative}
    if promising != whole:
        decoders[promising] = replace(
            speculative, proposer=replace(speculative.proposer, drafts=promising)
        )
    timings = timing.time_requests(
        plain, [*decoders.values()], requests_of(results), [t.reply for t in results]
    )
    for result, own in zip(results, timings, strict=True):
        result.timing = *own[0], *own[1]
    speeds = {
        length: timing.speed([(*own[0], *own[index]) for own in timings])
        for index, length in enumerate(decoders, 1)
    }
    return max(speeds.items(), key=lambda pair: pair[1].speedup or 0)


def _score(results: list[PromptResult], decoder: SpeculativeDecoder) -> Scores:
    margins = [result.margin for result in results if result.margin is not None]
    timings = [result.timing for result in results if result.timing]
    compared = sum(result.is_compared for result in results)
    tie = scoring.TIE[decoder.target.dtype]
    return Scores(
        prompts=len(results),
        timed_prompts=len(timings),
        **dict(scoring.acceptance([result.reply for result in results], decoder.block)),
        **dict(timing.speed(timings)),
        lossless=max(margins, default=0.0) <= tie if compared else None,
        compared=compared,
        identical=compared - len(margins),
        widest_parting=max(margins, default=None),
    )
