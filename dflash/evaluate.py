"""Stage evaluate: acceptance, speed-up and losslessness, from the exported files.

All prompts are decoded in batches, with and without the drafter. A few are then timed one at a
time, which is where speculative decoding pays.
"""

import logging
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any

import torch

from dflash.data.prompts import read_prompts
from dflash.data.reader import Tally
from dflash.data.template import Template
from dflash.engines import scoring
from dflash.engines.decoder import Engine, Proposer
from dflash.engines.interface import Reply, Request
from dflash.errors import UserError
from dflash.formats.weights import load_drafter
from dflash.planning.experiment import Experiment
from dflash.stage import run_stage
from dflash.system import machine
from dflash.system.device import open_device
from dflash.system.progress import Bar
from dflash.target.model import Target

log = logging.getLogger("dflash")

SAMPLES = 2  # of each data set, for the report
SHOWN_CHARACTERS = 600  # of a sample's prompt


@dataclass
class Trial:
    """One prompt, and what became of it."""

    dataset: str
    text: str
    request: Request
    reply: Reply = field(init=False)
    gap: float | None = None  # see scoring.parting_gap
    timing: list[float] | None = None  # see scoring.compare


def evaluate(experiment: Experiment) -> dict[str, Any]:
    """Decode the prompts of evaluate.sources with the exported drafter, and without it."""
    _check_export(experiment)
    settings, template = experiment.config.evaluate, Template.of(experiment)
    tallies = {source.name: Tally() for source in experiment.evaluation_sources}
    groups = {
        source.name: [
            Trial(source.name, prompt.text, Request(prompt.tokens, settings.max_new_tokens, (i,)))
            for i, prompt in enumerate(read_prompts(experiment, template, source, tally))
        ]
        for source, tally in zip(experiment.evaluation_sources, tallies.values(), strict=True)
    }
    if not (trials := _first(groups, None)):
        reasons = "".join(tally.explain() for tally in tallies.values())
        raise UserError(f"No prompt is left to evaluate:{reasons}\nSet other evaluate.sources.")
    device = open_device(experiment.gpus > 0, machine.cores())
    drafter = load_drafter(experiment.drafter, device, getattr(torch, experiment.dtype))
    target = Target.of(experiment, device, drafter.spec.target_layer_ids)

    timed = _first(groups, settings.timed_prompts)
    log.info("Decoding %d prompts, and timing %d of them.", len(trials), len(timed))
    with Bar("evaluate", None, "step") as bar:
        plain = Engine(target, template.stop_tokens, settings.temperature, on_step=bar.advance)
        speculative = replace(plain, proposer=Proposer(drafter, target))
        _decode(trials, plain, speculative)
        _time(timed, plain, speculative)
        overall = _score(trials, speculative)
        slots = overall["slot_acceptance"]
        lengths = scoring.draft_lengths(speculative, timed[0].request, slots) if timed else []

    return overall | {
        "datasets": {
            name: _score(group, speculative) | {"dropped": dict(tallies[name].dropped)}
            for name, group in groups.items()
        },
        "draft_lengths": lengths,
        "samples": [_sample(trial, template) for trial in _first(groups, SAMPLES)],
        "device": machine.device_name(experiment.gpus),
    }


def _check_export(experiment: Experiment) -> None:
    exported, trained = experiment.stamp("export"), experiment.output("train")
    both = exported.exists() and trained.exists()
    if not both or exported.stat().st_mtime < trained.stat().st_mtime:
        raise UserError(
            f"{experiment.drafter} is not this config's drafter. Run the stage export first."
        )


def _first(groups: dict[str, list[Trial]], count: int | None) -> list[Trial]:
    return [trial for group in groups.values() for trial in group[:count]]


def _decode(trials: list[Trial], plain: Engine, speculative: Engine) -> None:
    requests = [trial.request for trial in trials]
    replies = greedy = speculative.decode(requests)
    if speculative.temperature:  # only greedy replies can be compared token by token
        plain = replace(plain, temperature=0.0)
        greedy = replace(speculative, temperature=0.0).decode(requests)
    for trial, reply, ours, theirs in zip(
        trials, replies, greedy, plain.decode(requests), strict=True
    ):
        trial.reply = reply
        trial.gap = scoring.parting_gap(
            plain.target, trial.request.prompt, ours.tokens, theirs.tokens
        )


def _time(trials: list[Trial], plain: Engine, speculative: Engine) -> None:
    timings = scoring.compare(plain, speculative, [trial.request for trial in trials])
    for trial, measured in zip(trials, timings, strict=True):
        trial.timing = measured


def _score(trials: list[Trial], engine: Engine) -> dict[str, Any]:
    gaps = [trial.gap for trial in trials if trial.gap is not None]
    timings = [trial.timing for trial in trials if trial.timing]
    return {
        "prompts": len(trials),
        "timed_prompts": len(timings),
        **scoring.acceptance([trial.reply for trial in trials], engine.block),
        **scoring.speed(timings),
        "lossless": max(gaps, default=0.0) <= scoring.TIE[engine.target.dtype],
        "identical": len(trials) - len(gaps),
        "widest_parting": max(gaps, default=None),
    }


def _sample(trial: Trial, template: Template) -> dict[str, Any]:
    """The reply's text, cut where each check began."""
    counts = [1, *trial.reply.commits]
    text = template.decode(trial.reply.tokens)
    ends = [len(template.settled(trial.reply.tokens[:end])) for end in accumulate(counts[:-1])]
    spans = pairwise([0, *accumulate(ends, max), len(text)])
    return {
        "dataset": trial.dataset,
        "prompt": trial.text[:SHOWN_CHARACTERS] + "…" * (len(trial.text) > SHOWN_CHARACTERS),
        "blocks": [
            {"text": text[a:b], "tokens": n} for (a, b), n in zip(spans, counts, strict=True)
        ],
    }


if __name__ == "__main__":
    run_stage("evaluate", evaluate)
