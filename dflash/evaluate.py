"""Stage evaluate: acceptance, speed-up and losslessness, from the exported files.

All prompts are decoded in batches, with and without the drafter. A few are then timed one at a
time, which is where speculative decoding pays: with whole blocks, and at the best draft length.
For a target that our engine cannot hold, vLLM gives the acceptance alone.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

import numpy as np
import torch

from dflash.catalog.engines import BUILTIN
from dflash.corpus.held_out import read_held_out
from dflash.data.hub import list_split
from dflash.data.reader import Tally
from dflash.engines.builtin import load_target
from dflash.engines.decoder import Proposer, SpeculativeDecoder
from dflash.engines.interface import Reply, Request, Sampling
from dflash.errors import UserError
from dflash.formats.weights import load_drafter
from dflash.measure import scoring, timing
from dflash.measure.breakdown import break_down
from dflash.measure.counters import score_on_vllm, scores_of
from dflash.planning.experiment import Experiment
from dflash.planning.hashes import short_hash
from dflash.planning.paths import Paths
from dflash.planning.records import (
    Commit,
    DatasetScores,
    Decoded,
    Difference,
    DraftLength,
    EvaluateRecord,
    Replies,
    Sample,
    Scores,
    Speed,
)
from dflash.sources import HELD_OUT, find_sources
from dflash.stage import run_stage
from dflash.system import machine
from dflash.system.device import open_device
from dflash.system.files import write_text
from dflash.system.progress import Bar
from dflash.tokens.prompts import PromptReader
from dflash.tokens.template import Template

log = logging.getLogger("dflash")

SAMPLES = 2  # of each data set, for the report
SHOWN_CHARACTERS = 600  # of a sample's prompt


@dataclass
class PromptResult:
    """One evaluation prompt, with its reply, divergence margin and timing."""

    dataset: str
    text: str
    request: Request
    reply: Reply = field(default=Reply([], []), init=False)
    margin: float | None = None  # see scoring.divergence_margin
    timing: Sequence[float] = ()  # tokens and seconds: plain, and then with the drafter


def evaluate(experiment: Experiment) -> EvaluateRecord:
    """Decode the prompts of evaluate.sources with the exported drafter, and without it."""
    config, paths, settings = experiment.config, experiment.paths, experiment.config.evaluate
    _check_export(paths)
    template = Template.load(experiment.target_folder, config.target)
    trained = set(np.fromfile(paths.folder("train") / "prompts.u64", "<u8").tolist())
    if config.train.steps and not trained:
        raise UserError(
            "The list of trained prompts is lost, so they could not be left out. Run `snakemake "
            "generate` with the same config, and then this command again."
        )
    reader = PromptReader(config, template, experiment.target_shape.max_positions, trained)
    prompts, tallies = {}, defaultdict[str, Tally](Tally)
    if settings.held_out:
        held_out = read_held_out(experiment, template)
        prompts[HELD_OUT] = reader.of_conversations(held_out, tallies[HELD_OUT])
    for source in experiment.evaluation_sources:
        prompts[source.name] = reader.of_source(source, tallies[source.name])
    limit, sampling = (
        settings.max_new_tokens,
        Sampling.of(template.stop_tokens, settings.temperature),
    )
    groups = {
        name: [
            PromptResult(name, prompt.text, Request(prompt.tokens, limit, sampling, (index,)))
            for index, prompt in enumerate(own)
        ]
        for name, own in prompts.items()
    }
    if not (results := _all(groups)):
        reasons = "".join(tally.explain() for tally in tallies.values())
        raise UserError(f"No prompt is left to evaluate:{reasons}\nSet other evaluate.sources.")
    asked = sorted([*result.request.prompt] for result in results)
    decode = _in_our_engine if experiment.engines.evaluate == BUILTIN else _on_vllm
    record, replies = decode(experiment, template, groups)
    record.prompts_digest = short_hash(asked, settings.max_new_tokens, settings.temperature)
    for name, scores in record.datasets.items():
        scores.dropped = dict(tallies[name].dropped)
    write_text(paths.replies, replies.model_dump_json())
    return record


def _on_vllm(
    experiment: Experiment, template: Template, groups: dict[str, list[PromptResult]]
) -> tuple[EvaluateRecord, Replies]:
    overall, each, replies = score_on_vllm(experiment, _replies(template, groups))
    record = EvaluateRecord(
        **dict(overall),
        datasets={name: DatasetScores(**dict(each.get(name) or scores_of([]))) for name in groups},
        device=machine.device_name(experiment.gpus),
        engine=experiment.engines.evaluate,
    )
    return record, replies


def _in_our_engine(
    experiment: Experiment, template: Template, groups: dict[str, list[PromptResult]]
) -> tuple[EvaluateRecord, Replies]:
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
        _decode(results, plain, speculative)
        slots = scoring.acceptance([t.reply for t in results], speculative.block).slot_acceptance
        lengths = timing.estimate_lengths(speculative, timed[0].request, slots) if timed else []
        best_length, best = _time(timed, plain, speculative, lengths)
        gain = _gain(experiment, results, plain)
        shown = _to_show(experiment, template, groups, speculative)

    lead = groups.get(HELD_OUT) or results
    record = EvaluateRecord(
        **dict(_score(results, speculative)),
        datasets={
            name: DatasetScores(**dict(_score(group, speculative)))
            for name, group in groups.items()
        },
        breakdown=break_down(template, [(result.request.prompt, result.reply) for result in lead]),
        gain=gain,
        draft_lengths=lengths,
        best_draft_length=best_length if best.speedup else None,
        best_speedup=best.speedup,
        best_speedup_interval=best.speedup_interval,
        samples=[_sample(result, template) for result in shown],
        device=machine.device_name(experiment.gpus),
    )
    return record, _replies(template, groups)


def _replies(template: Template, groups: dict[str, list[PromptResult]]) -> Replies:
    decoded = {
        name: [Decoded(list(result.request.prompt), result.reply.tokens) for result in group]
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


def _all(groups: dict[str, list[PromptResult]]) -> list[PromptResult]:
    return [result for group in groups.values() for result in group]


def _first(groups: dict[str, list[PromptResult]], count: int) -> list[PromptResult]:
    return [result for group in groups.values() for result in group[:count]]


def _decode(
    results: list[PromptResult], plain: SpeculativeDecoder, speculative: SpeculativeDecoder
) -> None:
    requests = [result.request for result in results]
    replies = greedy = speculative.decode(requests)
    if requests[0].sampling.temperature:  # only greedy replies can be compared token by token
        requests = [replace(r, sampling=Sampling.of(r.sampling.stop_tokens)) for r in requests]
        greedy = speculative.decode(requests)
    for result, reply, ours, theirs in zip(
        results, replies, greedy, plain.decode(requests), strict=True
    ):
        result.reply = reply
        result.margin = scoring.divergence_margin(
            plain.target, result.request.prompt, ours.tokens, theirs.tokens
        )


def _gain(
    experiment: Experiment, results: list[PromptResult], plain: SpeculativeDecoder
) -> Difference | None:
    """The gain in acceptance length over a warm start at step 0, on this target and prompts."""
    if not (experiment.config.train.steps and (folder := experiment.init_folder)):
        return None
    start = load_drafter(folder, plain.device, plain.target.dtype)
    decoder = replace(plain, proposer=Proposer(start, plain.target))
    before = decoder.decode([result.request for result in results])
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
        plain, [*decoders.values()], [t.request for t in results], [t.reply for t in results]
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
    return Scores(
        prompts=len(results),
        timed_prompts=len(timings),
        **dict(scoring.acceptance([result.reply for result in results], decoder.block)),
        **dict(timing.speed(timings)),
        lossless=max(margins, default=0.0) <= scoring.TIE[decoder.target.dtype],
        identical=len(results) - len(margins),
        widest_parting=max(margins, default=None),
    )


def _to_show(
    experiment: Experiment,
    template: Template,
    groups: dict[str, list[PromptResult]],
    decoder: SpeculativeDecoder,
) -> list[PromptResult]:
    """The prompts and replies that the report shows as samples.

    A report gets forwarded, so they are the bundled ones, unless evaluate.show_own_prompts is set.
    """
    config = experiment.config
    if config.evaluate.show_own_prompts:
        return _first(groups, SAMPLES)
    reader, shown = PromptReader(config, template, experiment.target_shape.max_positions), []
    reader = replace(reader, config=config.changed(data={"columns": {}, "roles": {}}))
    for source in find_sources("evaluate.sources", ["bundled"], list_split):
        if source in experiment.evaluation_sources:
            shown += groups[source.name][:SAMPLES]
            continue
        for prompt in reader.of_source(source, Tally(quiet=True))[:1]:
            sampling = Sampling.of(template.stop_tokens, config.evaluate.temperature)
            request = Request(prompt.tokens, config.evaluate.max_new_tokens, sampling)
            shown.append(PromptResult(source.name, prompt.text, request))
    undecoded = [result for result in shown if not result.reply.tokens]
    for result, reply in zip(
        undecoded, decoder.decode([t.request for t in undecoded]), strict=True
    ):
        result.reply = reply
    return shown


def _sample(result: PromptResult, template: Template) -> Sample:
    """The reply's text, cut where each verify step began."""
    counts = [1, *result.reply.commits]
    text = template.decode(result.reply.tokens)
    ends = [len(template.settled(result.reply.tokens[:end])) for end in accumulate(counts[:-1])]
    spans = pairwise([0, *accumulate(ends, max), len(text)])
    return Sample(
        dataset=result.dataset,
        prompt=result.text[:SHOWN_CHARACTERS] + "…" * (len(result.text) > SHOWN_CHARACTERS),
        blocks=[Commit(text=text[a:b], tokens=n) for (a, b), n in zip(spans, counts, strict=True)],
    )


if __name__ == "__main__":
    run_stage(EvaluateRecord, evaluate)
