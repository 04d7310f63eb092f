"""Stage evaluate: acceptance, speed-up and losslessness, from the exported files.

All prompts are decoded in batches, and greedy ones also without the drafter. A few are timed one at
a time, which is where speculative decoding pays: with whole blocks, and at the best draft length.
Probes ask some again, after a long text and sampled.
For a target that our engine cannot hold, and for images, vLLM gives the acceptance alone.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from dflash.catalog.engines import BUILTIN
from dflash.corpus.held_out import read_held_out
from dflash.corpus.ledger import trained_in
from dflash.data.reader import Tally
from dflash.engines.builtin import load_target
from dflash.engines.decoder import Proposer, SpeculativeDecoder
from dflash.engines.interface import Reply, Request
from dflash.errors import UserError
from dflash.formats.config import read_spec
from dflash.formats.provenance import Provenance
from dflash.formats.weights import load_drafter
from dflash.measure import scoring, timing
from dflash.measure.breakdown import Slice, break_down, by_slice
from dflash.measure.counters import answer_on_vllm, scores_of
from dflash.measure.forcing import teacher_forced
from dflash.measure.load import Answered
from dflash.measure.ngram import ngram_acceptance
from dflash.measure.probes import LONG, ProbeSet, choose_probes
from dflash.measure.samples import choose_samples
from dflash.measure.workload import to_decoded
from dflash.planning.experiment import Experiment
from dflash.planning.hashes import short_hash
from dflash.planning.paths import Paths
from dflash.planning.records import (
    DatasetScores,
    Difference,
    DraftLength,
    EvaluateRecord,
    Probe,
    Replies,
    Scores,
    Speed,
)
from dflash.planning.seals import sealed_files
from dflash.sources import HELD_OUT
from dflash.stage import run_stage
from dflash.system import machine
from dflash.system.device import open_device
from dflash.system.files import write_text
from dflash.system.progress import Bar
from dflash.target.model import Target
from dflash.tokens.images import store_images
from dflash.tokens.prompts import Prompt, PromptReader
from dflash.tokens.sampling import Sampling
from dflash.tokens.template import Template

log = logging.getLogger("dflash")

ASKED_AGAIN = 16  # sampled prompts of each data set, greedily


@dataclass
class PromptResult:
    """One evaluation prompt, with its reply, divergence margin and timing."""

    dataset: str
    prompt: Prompt
    request: Request
    reply: Reply = field(default=Reply([], []), init=False)
    is_compared: bool = False  # with plain decoding
    margin: float | None = None  # see scoring.divergence_margin
    timing: Sequence[float] = ()  # tokens and seconds: plain, and then with the drafter


Groups = dict[str, list[PromptResult]]  # by data set


def evaluate(experiment: Experiment) -> EvaluateRecord:
    """Decode the prompts of evaluate.sources with the exported drafter, and without it."""
    config, paths, settings = experiment.config, experiment.paths, experiment.config.evaluate
    _check_export(paths)
    template = Template.load(experiment.target_folder, config.target)
    trained = trained_in(experiment)
    if config.train.steps and not (paths.folder("train") / "prompts.u64").stat().st_size:
        raise UserError(
            "The list of trained prompts is lost, so they could not be left out. Run `snakemake "
            "generate` with the same config, and then this command again."
        )
    known = trained.exchanges, trained.prompts, trained.openings
    context, images = experiment.target_shape.max_positions, experiment.image_reader
    reader = PromptReader(config, template, context, *known, images)
    prompts, tallies, sessions = {}, defaultdict[str, Tally](Tally), []
    if settings.held_out:
        held_out = read_held_out(experiment, template)
        sessions = [reader.of_session(session, tallies[HELD_OUT]) for session in held_out]
        prompts[HELD_OUT] = [prompt for own in sessions for prompt in own]
    with sealed_files(experiment.evaluation_sources, paths.folder("evaluate")) as found:
        for source, files in zip(experiment.evaluation_sources, found, strict=True):
            prompts[source.name] = reader.of_files(files, tallies[source.name])

    groups = {
        name: [PromptResult(name, one, Request.of(one, index)) for index, one in enumerate(own)]
        for name, own in prompts.items()
    }
    if not (results := _all(groups)):
        reasons = "".join(tally.explain() for tally in tallies.values())
        raise UserError(f"No prompt is left to evaluate:{reasons}\nSet other evaluate.sources.")
    for result in results:
        store_images(paths.images("evaluate"), result.prompt.asked.images)
    probes = choose_probes(reader, [one.prompt for one in _lead(groups)], _long_context(paths))

    decode = _in_our_engine if experiment.engines.evaluate == BUILTIN else _on_vllm
    record = decode(experiment, template, groups, probes)
    record.prompts_digest = _digest(_requests(results))
    record.held_out_sessions = sum(map(bool, sessions))
    record.unknown_training = not trained.is_whole
    record.sampled = sum(result.request.sampling.temperature > 0 for result in results)
    drafts = read_spec(paths.drafter)[0].block_size - 1
    record.ngram_acceptance_length = _by_ngrams(results, drafts)
    for name, scores in record.datasets.items():
        scores.dropped = dict(tallies[name].dropped)
        scores.ngram_acceptance_length = _by_ngrams(groups[name], drafts)
    write_text(paths.replies, _replies(template, groups).model_dump_json())
    return record


def _by_ngrams(results: list[PromptResult], drafts: int) -> float | None:
    return ngram_acceptance(((one.request.prompt, one.reply.tokens) for one in results), drafts)


def _long_context(paths: Paths) -> int:
    """The length of a probe: for a drafter with a full layer, well past its training."""
    spec, trained = read_spec(paths.drafter)[0], Provenance.read(paths.drafter).trained_context
    return max(LONG, 2 * trained) if trained and spec.reach > trained else LONG


def _digest(requests: list[Request]) -> str:
    """A hash of all that is asked. Requests that differ only in their prompts state that once."""
    asked = sorted(requests, key=lambda request: [*request.prompt])
    ways = [(one.max_new_tokens, *one.sampling.stated.values()) for one in asked]
    is_alike = len(set(ways)) == 1 and ways[0][2:] == (1, 0)
    return short_hash([one.prompt for one in asked], *(ways[0][:2] if is_alike else ways))


def _on_vllm(
    experiment: Experiment, template: Template, groups: Groups, probes: dict[str, ProbeSet]
) -> EvaluateRecord:
    """Score by vLLM's counters, which are sums: so each slice of a data set is asked on its own."""
    slices, lead = defaultdict[tuple[str, Slice], list[PromptResult]](list), _lead(groups)
    for result in _all(groups):
        slices[result.dataset, Slice.of(result.request)].append(result)
    asked = [_requests(own) for own in slices.values()]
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
        **dict(scores_of([*answered.values()])),
        datasets={name: DatasetScores(**dict(scores_of(of_dataset(name)))) for name in groups},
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


def _in_our_engine(
    experiment: Experiment, template: Template, groups: Groups, probes: dict[str, ProbeSet]
) -> EvaluateRecord:
    config, paths, settings = experiment.config, experiment.paths, experiment.config.evaluate
    results, device = _all(groups), open_device(experiment.gpus > 0, machine.cores())
    drafter = load_drafter(paths.drafter, device, getattr(torch, experiment.dtype))
    needs_check = not config.train.steps  # otherwise warmup has checked it
    target = load_target(experiment, device, drafter.spec.target_layer_ids, check=needs_check)

    timed = _first(groups, settings.timed_prompts)
    log.info("Decoding %d prompts, and timing %d of them.", len(results), len(timed))
    with Bar("evaluate", None, "step") as bar:
        speculative = SpeculativeDecoder(target, Proposer(drafter, target), bar.advance)
        plain = replace(speculative, proposer=None)
        _decode(groups, plain, speculative)
        slots = scoring.acceptance([t.reply for t in results], speculative.block).slot_acceptance
        lengths = timing.estimate_lengths(speculative, timed[0].request, slots) if timed else []
        best_length, best = _time(timed, plain, speculative, lengths)
        probed = {kind: _probe(probe, groups, speculative) for kind, probe in probes.items()}
        gain = _gain(experiment, results, target)
        answered = {n: [(one.prompt, one.reply) for one in own] for n, own in groups.items()}
        samples = choose_samples(experiment, template, answered, speculative)

    return EvaluateRecord(
        **dict(_score(results, speculative)),
        datasets={
            name: DatasetScores(**dict(_score(group, speculative)))
            for name, group in groups.items()
        },
        breakdown=break_down(template, [(one.request, one.reply) for one in _lead(groups)]),
        probes=probed,
        unenforced_schemas=sum(bool(result.request.sampling.schema) for result in results),
        gain=gain,
        draft_lengths=lengths,
        best_draft_length=best_length if best.speedup else None,
        best_speedup=best.speedup,
        best_speedup_interval=best.speedup_interval,
        samples=samples,
        device=machine.device_name(experiment.gpus),
    )


def _probe(probe: ProbeSet, groups: Groups, decoder: SpeculativeDecoder) -> Probe:
    replies = decoder.decode([Request.of(one, index) for index, one in probe.prompts.items()])
    before = [_lead(groups)[index].reply for index in probe.prompts]
    now, then = (scoring.acceptance(own, decoder.block) for own in (replies, before))
    return Probe(
        setting=probe.setting,
        prompts=len(replies),
        acceptance_length=now.acceptance_length,
        without=then.acceptance_length,
    )


def _replies(template: Template, groups: Groups) -> Replies:
    decoded = {
        name: [to_decoded(one.request, one.reply.tokens, one.prompt.follows) for one in group]
        for name, group in groups.items()
        if group
    }
    return Replies(stop_tokens=sorted(template.stop_tokens), datasets=decoded)


def _check_export(paths: Paths) -> None:
    exported, trained = paths.marker("export"), paths.marker("train")
    both = exported.exists() and trained.exists()
    if not both or exported.stat().st_mtime < trained.stat().st_mtime:
        raise UserError(
            f"{paths.drafter} is not this config's drafter. Run the stage export first."
        )


def _all(groups: Groups) -> list[PromptResult]:
    return [result for group in groups.values() for result in group]


def _lead(groups: Groups) -> list[PromptResult]:
    """The prompts that stand for the user's traffic: those held out, if any are."""
    return groups.get(HELD_OUT) or _all(groups)


def _first(groups: Groups, count: int) -> list[PromptResult]:
    return [result for group in groups.values() for result in group[:count]]


def _decode(groups: Groups, plain: SpeculativeDecoder, speculative: SpeculativeDecoder) -> None:
    """Decode every prompt with the drafter, and compare its text with plain decoding's.

    Only greedy replies can be compared token by token, so a few sampled prompts are asked again.
    """
    results = _all(groups)
    for result, reply in zip(results, speculative.decode(_requests(results)), strict=True):
        result.reply = reply
    greedy = [one for one in results if not one.request.sampling.temperature]
    sampled = ([one for one in own if one.request.sampling.temperature] for own in groups.values())
    again = [one for own in sampled for one in own[:ASKED_AGAIN]]
    asked = [replace(r, sampling=Sampling.of(r.sampling.stop_tokens)) for r in _requests(again)]
    drafted = [one.reply for one in greedy] + speculative.decode(asked)
    alone = plain.decode(_requests(greedy) + asked)
    for result, ours, theirs in zip(greedy + again, drafted, alone, strict=True):
        result.is_compared = True
        result.margin = scoring.divergence_margin(
            plain.target, result.request.prompt, ours.tokens, theirs.tokens
        )


def _requests(results: list[PromptResult]) -> list[Request]:
    return [result.request for result in results]


def _gain(experiment: Experiment, results: list[PromptResult], target: Target) -> Difference | None:
    """The gain in acceptance length over a warm start at step 0, on the same replies."""
    if not (experiment.config.train.steps and (folder := experiment.init_folder)):
        return None
    start = load_drafter(folder, target.device, target.dtype)
    texts = [(result.request.prompt, result.reply.tokens) for result in results]
    (before,) = teacher_forced(target, [start], texts)
    return scoring.difference([result.reply for result in results], before)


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
        plain, [*decoders.values()], _requests(results), [t.reply for t in results]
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
    return Scores(
        prompts=len(results),
        timed_prompts=len(timings),
        **dict(scoring.acceptance([result.reply for result in results], decoder.block)),
        **dict(timing.speed(timings)),
        lossless=max(margins, default=0.0) <= scoring.TIE[decoder.target.dtype],
        compared=compared,
        identical=compared - len(margins),
        widest_parting=max(margins, default=None),
    )


if __name__ == "__main__":
    run_stage(EvaluateRecord, evaluate)
