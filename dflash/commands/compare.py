"""dflash-workflow compare: any drafters on the same prompts, with no training and no config."""

import gc
import itertools
import json
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.utils import disable_progress_bars
from tabulate import tabulate

from dflash.checks import target as checks
from dflash.config import Config
from dflash.data.prompts import PromptReader
from dflash.data.reader import Tally
from dflash.data.template import Template
from dflash.drafter.spec import DrafterSpec, mismatches
from dflash.engines import scoring
from dflash.engines.decoder import Proposer, SpeculativeDecoder
from dflash.engines.interface import Reply, Request
from dflash.errors import UserError
from dflash.formats.config import read_spec
from dflash.formats.gguf import save_gguf
from dflash.formats.provenance import Provenance, fingerprint
from dflash.formats.weights import load_drafter, save_drafter
from dflash.planning.overlays import parse_config
from dflash.planning.paths import Paths
from dflash.planning.records import Decoded, Replies, Served
from dflash.reporting.templates import number, span
from dflash.serving.engines import find_engine, measure_server
from dflash.serving.figures import summarise
from dflash.serving.interface import Deployment
from dflash.serving.load import Workload, draft_lengths
from dflash.sources import find_sources, list_split, model_folder, split_revision
from dflash.system import machine
from dflash.system.device import open_device
from dflash.system.progress import Bar
from dflash.target.model import Target
from dflash.target.spec import TargetShape, read_config, shape_of

NO_WINNER = "no clear difference"


@dataclass
class Entrant:
    name: str
    folder: Path
    spec: DrafterSpec
    replies: list[Reply] = field(default_factory=list)
    served: Served | None = None


def compare(drafters: list[str], as_json: bool, **options: Any) -> None:
    disable_progress_bars()
    config = _as_config(**options)
    settings = config.target
    folder = model_folder(settings.model, settings.revision, "--target")
    model_config = read_config(folder, settings.trust_remote_code)
    shape = shape_of(model_config)
    _refuse(*checks.family_problems(settings, model_config, shape), *checks.weight_problems(folder))
    entrants = [_find(name, config, folder, shape) for name in drafters]
    template = Template.load(folder, settings)
    requests = _requests(config, template, shape)
    _name_those_of_other_weights(entrants, folder)

    gpus = len(machine.visible_gpus())
    _decode(entrants, requests, config, folder, template, gpus)
    ngram = None
    if config.bench.wanted:
        decoded = [Decoded(list(r.prompt), []) for r in requests]
        replies = Replies(stop_tokens=sorted(template.stop_tokens), datasets={"all": decoded})
        with tempfile.TemporaryDirectory() as scratch:
            workload = Workload.of(config, replies, gpus)
            ngram = _serve(entrants, workload, config, folder, shape, Path(scratch))
    figures = _figures(entrants, ngram)
    print(json.dumps(figures, indent=2) if as_json else "\n".join(_lines(figures, entrants, ngram)))


def _as_config(target: str, prompts: list[str], engine: str | None, **options: Any) -> Config:
    """The same settings as a run has, checked in the same way."""
    given = {key: value for key, value in options.items() if value is not None}

    def section(*keys: str) -> dict[str, Any]:
        return {key: given[key] for key in keys if key in given}

    model, revision = split_revision(target)
    serving = {"command": given["engine_command"]} if "engine_command" in given else {}
    return parse_config(
        {
            "name": "compare",
            "data": {"self_prompts": 1},
            "target": {"model": model, "revision": revision, "allow_unserved": not engine}
            | section("thinking", "chat_template", "trust_remote_code"),
            "evaluate": {"sources": prompts}
            | section("max_prompts", "max_new_tokens", "temperature"),
            "bench": {"engine": engine or "none"} | section("concurrency", "draft_lengths"),
            "engines": {engine: serving} if engine else {},
        }
        | section("dtype")
    )


def _find(name: str, config: Config, target: Path, shape: TargetShape) -> Entrant:
    exported = Paths(name, {}, False).drafter  # an experiment's name will do
    model, revision = split_revision(str(exported) if exported.is_dir() else name)
    folder = model_folder(model, revision, "A drafter")
    spec = read_spec(folder)[0].for_target(shape)
    if differences := mismatches(spec, shape):
        raise UserError(f"{name} is for another target: {'; '.join(differences)}. Check --target.")
    named = config.changed(drafter={"init": name})
    _refuse(*checks.drafter_problems(named, spec, shape), *checks.weight_problems(folder))
    _refuse(*checks.own_head_problems(folder, target, shape))
    return Entrant(name, folder, spec)


def _name_those_of_other_weights(entrants: list[Entrant], target: Path) -> None:
    weights = fingerprint(target)
    for entrant in entrants:
        if Provenance.read(entrant.folder).target_fingerprint not in (None, weights):
            print(f"{entrant.name} was trained for other weights of this target.", file=sys.stderr)


def _refuse(*problems: str) -> None:
    if problems:
        raise UserError("\n".join(problems))


def _requests(config: Config, template: Template, shape: TargetShape) -> list[Request]:
    """As evaluate asks them."""
    reader, tally = PromptReader(config, template, shape.max_positions), Tally(quiet=True)
    requests = [
        Request(prompt.tokens, config.evaluate.max_new_tokens, (index,))
        for source in find_sources("evaluate.sources", config.evaluate.sources, list_split)
        for index, prompt in enumerate(reader.of_source(source, tally))
    ]
    if not requests:
        raise UserError(f"No prompt is left:{tally.explain()}\nGive other --prompts.")
    if tally.dropped:
        print(f"Left out:{tally.explain()}", file=sys.stderr)
    return requests


def _dtype(config: Config, gpus: int) -> str:
    return machine.fastest_dtype(gpus > 0) if config.dtype == "auto" else config.dtype


def _decode(
    entrants: list[Entrant],
    requests: list[Request],
    config: Config,
    folder: Path,
    template: Template,
    gpus: int,
) -> None:
    device, dtype = open_device(gpus > 0, machine.cores()), getattr(torch, _dtype(config, gpus))
    target = Target.load(folder, device, dtype, trusted=config.target.trust_remote_code)
    with Bar("compare", None, "step") as bar:
        for entrant in entrants:
            target.taps = entrant.spec.target_layer_ids
            proposer = Proposer(load_drafter(entrant.folder, device, dtype), target)
            stops, temperature = template.stop_tokens, config.evaluate.temperature
            decoder = SpeculativeDecoder(target, stops, temperature, proposer, bar.advance)
            entrant.replies = decoder.decode(requests)


def _serve(
    entrants: list[Entrant],
    workload: Workload,
    config: Config,
    target: Path,
    shape: TargetShape,
    scratch: Path,
) -> Served:
    """Each drafter as the workflow would export it. Gives the figures of n-gram drafting."""
    gc.collect()  # the server needs the memory that our own target had
    torch.cuda.empty_cache()
    gpus, first = len(machine.visible_gpus()), entrants[0].spec
    for entrant in entrants:  # so that none is refused after others have been measured
        launcher, program = find_engine(config, gpus, shape, entrant.spec, scratch)
    launcher.prepare_target(target, _dtype(config, gpus), scratch / "target.gguf")

    def deployment(spec: DrafterSpec) -> Deployment:
        own = Deployment.of(config, config.target.revision, spec, Paths("", {}, False))
        return workload.fit(
            replace(own, home=scratch, target_gguf=scratch / "target.gguf"), spec, launcher.name
        )

    def measure(deployed: Deployment, length: int) -> Any:
        print(f"Serving with {length or 'no'} drafts, by {deployed.method}.", file=sys.stderr)
        own = replace(deployed, draft_length=length)
        return measure_server(launcher, program, own, workload, scratch / "server.log")

    def summary(deployed: Deployment, spec: DrafterSpec) -> Served:
        drafted = {n: measure(deployed, n) for n in draft_lengths(config.bench, spec)}
        device = machine.device_name(gpus)
        return summarise(launcher.name, program.version, device, workload, plain, drafted)

    plain = measure(deployment(first), 0)
    for entrant in entrants:
        weights = load_drafter(entrant.folder, torch.device("cpu"), torch.float32).state_dict()
        save_drafter(scratch / "drafter", entrant.spec, weights, _dtype(config, gpus))
        if launcher.name == "llama.cpp":
            _refuse(
                *filter(
                    None,
                    [
                        save_gguf(
                            scratch / "drafter.gguf", scratch / "drafter", target, config.target
                        )
                    ],
                )
            )
        entrant.served = summary(deployment(entrant.spec), entrant.spec)
    return summary(replace(deployment(first), method="ngram"), first)


def _figures(entrants: list[Entrant], ngram: Served | None) -> dict[str, Any]:
    scores = [scoring.acceptance(one.replies, one.spec.block_size) for one in entrants]
    ranked = sorted(range(len(entrants)), key=lambda i: -(scores[i].acceptance_length or 0))
    differences = {
        (a, b): scoring.difference(entrants[a].replies, entrants[b].replies)
        for a, b in itertools.combinations(ranked, 2)
    }
    leads = [d and d.sign > 0 for (a, _), d in differences.items() if a == ranked[0]]
    winner = entrants[ranked[0]].name if leads and all(leads) else None
    return {
        "version": 1,
        "prompts": len(entrants[0].replies),
        "drafters": [
            {"name": one.name, "block_size": one.spec.block_size}
            | score.model_dump(include={"acceptance_length", "acceptance_interval"})
            | {"served": _best(one.served)}
            for one, score in zip(entrants, scores, strict=True)
        ],
        "differences": [
            {"first": entrants[a].name, "second": entrants[b].name} | found.model_dump()
            for (a, b), found in differences.items()
            if found
        ],
        "winner": winner,
        "verdict": f"{winner} wins" if winner else NO_WINNER,
        "ngram": _best(ngram),
    }


def _best(served: Served | None) -> dict[str, Any] | None:
    return served.model_dump(include={"engine", "version", "best"}) if served else None


def _lines(figures: dict[str, Any], entrants: list[Entrant], ngram: Served | None) -> Iterator[str]:
    def speeds(served: Served | None) -> list[str]:
        runs = served.best if served else []
        return [
            f"{number(run.speedup)} ({span(run.speedup_interval)}), {run.draft_length} drafts"
            for run in runs
        ]

    rows = [
        [
            one["name"],
            one["block_size"],
            number(one["acceptance_length"]),
            span(one["acceptance_interval"]),
            *speeds(entrant.served),
        ]
        for one, entrant in zip(figures["drafters"], entrants, strict=True)
    ]
    headers = ["drafter", "block", "acceptance length", "95% interval"]
    if ngram:
        rows.append(["n-gram, with no drafter", "", "", "", *speeds(ngram)])
        headers += [f"{ngram.engine}'s speed-up at {run.concurrency}" for run in ngram.best]
    yield tabulate(rows, headers, disable_numparse=True) + "\n"
    for one in figures["differences"]:
        bounds = span(one["interval"]) or "too few prompts for an interval"
        yield f"{one['first']} less {one['second']}: {one['difference']:+.2f} ({bounds})"
    if len(entrants) > 1:
        yield f"By acceptance length on {figures['prompts']} prompts: {figures['verdict']}."
    if len({one.spec.block_size for one in entrants}) > 1 and not ngram:
        yield "A longer block also costs more to verify. --engine measures what is left."
