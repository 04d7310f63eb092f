"""Stage evaluate: acceptance, speed-up and losslessness, from the exported files.

All prompts are decoded in batches, with and without the drafter. A few are then timed one at a
time, which is where speculative decoding pays.
"""

import logging
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from dflash.data.corpus import prompt_hash
from dflash.data.template import Template
from dflash.decoding import scoring
from dflash.decoding.engine import Engine
from dflash.decoding.proposer import Proposer
from dflash.decoding.requests import Reply, Request
from dflash.drafter.serving import load_drafter
from dflash.errors import UserError
from dflash.experiment import Experiment
from dflash.reading.conversations import Conversation, Shapes, says_something
from dflash.reading.reader import Tally, read_conversations
from dflash.reading.sources import Source
from dflash.reading.values import Unusable
from dflash.runtime import machine
from dflash.runtime.device import open_device
from dflash.runtime.progress import Bar
from dflash.runtime.stage import run_stage
from dflash.target.model import Target

log = logging.getLogger("dflash")


@dataclass
class Trial:
    """One prompt, and what became of it."""

    dataset: str
    request: Request
    reply: Reply = field(init=False)
    gap: float | None = None  # see scoring.parting_gap
    timings: dict[str, tuple[int, float]] = field(default_factory=dict)  # tokens, seconds


def evaluate(experiment: Experiment) -> dict[str, Any]:
    """Decode the prompts of evaluate.sources with the exported drafter, and without it."""
    settings, files = experiment.config.evaluate, {s.name: s for s in experiment.evaluation_sources}
    exported, trained = experiment.stamp("export"), experiment.output("train")
    if (
        not (exported.exists() and trained.exists())
        or exported.stat().st_mtime < trained.stat().st_mtime
    ):
        raise UserError(
            f"{experiment.drafter} is not this config's drafter. Run the stage export first."
        )
    template = Template.of(experiment)
    tallies = {name: Tally() for name in files}
    trials = [
        Trial(name, Request(prompt, settings.max_new_tokens, (index,)))
        for name, source in files.items()
        for index, prompt in enumerate(_prompts(experiment, template, source, tallies[name]))
    ]
    if not trials:
        reasons = "".join(tally.explain() for tally in tallies.values())
        raise UserError(f"No prompt is left to evaluate:{reasons}\nSet other evaluate.sources.")
    device, dtype = (
        open_device(experiment.gpus > 0, machine.cores()),
        getattr(torch, experiment.dtype),
    )
    drafter = load_drafter(experiment.drafter, device, dtype)
    target = Target.of(experiment, device, drafter.spec.target_layer_ids)
    plain = Engine(target, template.stop_tokens, settings.temperature)
    speculative = replace(plain, proposer=Proposer(drafter, target))

    by_name = {name: [trial for trial in trials if trial.dataset == name] for name in files}
    timed = [trial for group in by_name.values() for trial in group[: settings.timed_prompts]]
    log.info("Decoding %d prompts, and timing %d of them.", len(trials), len(timed))
    with Bar("evaluate", None, "check") as bar:
        plain.on_step = speculative.on_step = bar.advance
        _decode(trials, plain, speculative)
        _time(timed, plain, speculative)

    datasets = {
        name: _score(group, speculative) | {"dropped": dict(tallies[name].dropped)}
        for name, group in by_name.items()
    }
    overall = _score(trials, speculative)
    return {**overall, "datasets": datasets, "device": machine.device_name(experiment.gpus)}


def _prompts(
    experiment: Experiment, template: Template, source: Source, tally: Tally
) -> list[list[int]]:
    """A file's prompts that were not trained on. If there are too many, an even spread of them."""
    settings, data = experiment.config.evaluate, experiment.config.data
    trained = set(np.fromfile(experiment.folder("train") / "prompts.u64", "<u8").tolist())
    room = experiment.target_shape.max_positions - settings.max_new_tokens

    def convert(conversation: Conversation) -> list[int]:
        # The last turn whose history is given, and the first: training may have rewritten the rest.
        messages, places = conversation.messages, conversation.reply_places()
        given = (place for place in places[:-1] if not says_something(messages[place]))
        ends = [*places[:1], *places[-1:]] or [len(messages)]
        first, prompt = (
            template.prompt(replace(conversation, messages=messages[:end]))
            for end in (ends[0], next(given, ends[-1]))
        )
        if conversation.plain:  # its first half is the prompt
            first = first[: data.max_length // 2]
            prompt = prompt[: min(room, -(-len(prompt) // 2))]
        if not trained.isdisjoint(map(prompt_hash, (first, prompt))):
            raise Unusable("in the training data")
        if len(prompt) > room:
            raise Unusable("too long", "the target has no room for evaluate.max_new_tokens more")
        return prompt

    shapes = Shapes(data.columns, data.roles)
    prompts = [
        p for file in source.files() for p in read_conversations(file, convert, tally, shapes)
    ]
    count = min(len(prompts), settings.max_prompts)
    return [prompts[index * len(prompts) // count] for index in range(count)]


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
    """In turns, so that a busy machine slows both alike. The prefill is left out."""
    engines = {"plain": plain, "speculative": speculative}
    for engine in engines.values():
        engine.decode([replace(trials[0].request, max_new_tokens=4)])  # first calls are slow
    for trial in trials:
        for name, engine in engines.items():
            engine.step_seconds = 0.0
            (reply,) = engine.decode([trial.request])
            trial.timings[name] = sum(reply.commits), engine.step_seconds


def _score(trials: list[Trial], engine: Engine) -> dict[str, Any]:
    rates = {}
    for name in ("plain", "speculative"):
        timings = [trial.timings[name] for trial in trials if trial.timings]
        tokens, seconds = (sum(timing[i] for timing in timings) for i in (0, 1))
        rates[name] = tokens / seconds if tokens else None
    gaps = [trial.gap for trial in trials if trial.gap is not None]
    return {
        "prompts": len(trials),
        **scoring.acceptance([trial.reply for trial in trials], engine.block),
        "speedup": rates["speculative"] / rates["plain"]
        if rates["speculative"] and rates["plain"]
        else None,
        "plain_tokens_per_s": rates["plain"],
        "tokens_per_s": rates["speculative"],
        "lossless": max(gaps, default=0.0) <= scoring.TIE[engine.target.dtype],
        "identical": len(trials) - len(gaps),
        "widest_parting": max(gaps, default=None),
    }


if __name__ == "__main__":
    run_stage("evaluate", evaluate)
