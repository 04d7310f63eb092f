"""dflash-workflow compare: any drafters on the same prompts, with no training and no config."""

import gc
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.utils import disable_progress_bars

from dflash.checks import target as checks
from dflash.commands.ranking import Candidate, lines, rank
from dflash.config import Config
from dflash.corpus.ledger import Trained, trained_by
from dflash.data.hub import list_split
from dflash.data.reader import Tally
from dflash.drafter.spec import DrafterSpec, mismatches
from dflash.engines.decoder import Proposer, SpeculativeDecoder
from dflash.engines.deployment import Deployment
from dflash.engines.interface import Request
from dflash.engines.lookup import find_bench_engine
from dflash.errors import UserError
from dflash.formats.config import read_spec
from dflash.formats.gguf import save_gguf
from dflash.formats.provenance import Provenance, fingerprint
from dflash.formats.weights import load_drafter, save_drafter
from dflash.measure.baselines import choose_baselines
from dflash.measure.contest import contest
from dflash.measure.servers import Servers
from dflash.measure.tuning import Search
from dflash.measure.workload import Workload, to_decoded
from dflash.planning.overlays import parse_config
from dflash.planning.paths import Paths
from dflash.planning.records import Replies
from dflash.planning.seals import as_they_are
from dflash.sources import find_sources, model_folder, split_revision
from dflash.system import machine
from dflash.system.device import open_device
from dflash.system.progress import Bar, start_log
from dflash.target.model import Target
from dflash.target.spec import TargetShape, read_config, shape_of
from dflash.tokens.prompts import PromptReader
from dflash.tokens.template import Template

AS_BASELINE = "Name the drafters in bench.baselines, and a run measures them on a server."


def compare(drafters: list[str], as_json: bool, **options: Any) -> None:
    disable_progress_bars()
    config = _as_config(**options)
    settings = config.target
    folder = model_folder(settings.model, settings.revision, "--target")
    model_config = read_config(folder, settings.trust_remote_code)
    shape = shape_of(model_config, settings.trust_remote_code)
    if shape.foreign:
        raise UserError(f"The target has {shape.foreign}, which compare cannot run. {AS_BASELINE}")
    _refuse(*checks.tapping_problems(settings, shape), *checks.weight_problems(folder))
    candidates = [_find(name, config, folder, shape) for name in drafters]
    template = Template.load(folder, settings)
    requests = _requests(config, template, shape, _trained(candidates))
    _name_those_of_other_weights(candidates, folder)

    gpus = machine.count_gpus()
    _decode(candidates, requests, config, folder, gpus)
    if config.bench.wanted:
        decoded = [to_decoded(request, []) for request in requests]
        replies = Replies(stop_tokens=sorted(template.stop_tokens), datasets={"all": decoded})
        with tempfile.TemporaryDirectory() as scratch:
            workload = Workload.of(config, replies, gpus)
            _serve(candidates, workload, config, folder, shape, Path(scratch))
    figures = rank(candidates)
    print(json.dumps(figures, indent=2) if as_json else "\n".join(lines(figures, candidates)))


def _as_config(target: str, prompts: list[str], engine: str | None, **options: Any) -> Config:
    """Turn compare's options into a config, which is checked as a run's is."""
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
            "bench": {"engine": engine or "none"}
            | section("concurrency", "draft_lengths", "baselines"),
            "engines": {engine: serving} if engine else {},
        }
        | section("dtype")
    )


def _find(name: str, config: Config, target: Path, shape: TargetShape) -> Candidate:
    exported = Paths(name, {}, False).drafter  # an experiment's name will do
    model, revision = split_revision(str(exported) if exported.is_dir() else name)
    folder = model_folder(model, revision, "A drafter")
    spec = read_spec(folder)[0].for_target(shape)
    if differences := mismatches(spec, shape):
        raise UserError(f"{name} is for another target: {'; '.join(differences)}. Check --target.")
    if spec.sample_from_anchor and config.bench.wanted:
        raise UserError(
            f"{name} drafts from its anchor's slot. For --engine, name it in --baselines."
        )
    named = config.changed(drafter={"init": name})
    _refuse(*checks.drafter_problems(named, spec, shape), *checks.weight_problems(folder))
    _refuse(*checks.own_head_problems(folder, target, shape))
    return Candidate(name, folder, spec)


def _name_those_of_other_weights(candidates: list[Candidate], target: Path) -> None:
    weights = fingerprint(target)
    for candidate in candidates:
        if Provenance.read(candidate.folder).target_fingerprint not in (None, weights):
            print(
                f"{candidate.name} was trained for other weights of this target.", file=sys.stderr
            )


def _refuse(*problems: str) -> None:
    if problems:
        raise UserError("\n".join(problems))


def _trained(candidates: list[Candidate]) -> Trained:
    """What any of the drafters was trained on, as far as that is known."""
    trained = Trained()
    for candidate in candidates:
        if not (own := trained_by(candidate.folder)).is_whole:
            print(f"{candidate.name} may have been trained on these prompts.", file=sys.stderr)
        trained |= own
    return trained


def _requests(
    config: Config, template: Template, shape: TargetShape, trained: Trained
) -> list[Request]:
    """The requests for the evaluation prompts, built as evaluate builds them."""
    known = trained.exchanges, trained.prompts, trained.openings
    reader, tally = PromptReader(config, template, shape.max_positions, *known), Tally(quiet=True)
    requests = [
        Request.of(prompt, index)
        for source in find_sources("evaluate.sources", config.evaluate.sources, list_split)
        for index, prompt in enumerate(reader.of_files(as_they_are([source]), tally))
    ]
    if not requests:
        raise UserError(f"No prompt is left:{tally.explain()}\nGive other --prompts.")
    if tally.dropped:
        print(f"Left out:{tally.explain()}", file=sys.stderr)
    return requests


def _dtype(config: Config, gpus: int) -> str:
    return machine.fastest_dtype(gpus > 0) if config.dtype == "auto" else config.dtype


def _decode(
    candidates: list[Candidate],
    requests: list[Request],
    config: Config,
    folder: Path,
    gpus: int,
) -> None:
    device, dtype = open_device(gpus > 0, machine.cores()), getattr(torch, _dtype(config, gpus))
    target = Target.load(folder, device, dtype, trusted=config.target.trust_remote_code)
    with Bar("compare", None, "step") as bar:
        for candidate in candidates:
            target.taps = candidate.spec.target_layer_ids
            proposer = Proposer(load_drafter(candidate.folder, device, dtype), target)
            decoder = SpeculativeDecoder(target, proposer, bar.advance)
            candidate.replies = decoder.decode(requests)


def _serve(
    candidates: list[Candidate],
    workload: Workload,
    config: Config,
    target: Path,
    shape: TargetShape,
    scratch: Path,
) -> None:
    """Measure each drafter on a server, as the workflow would export it and bench it."""
    start_log("compare")
    gc.collect()  # the server needs the memory that our own target had
    torch.cuda.empty_cache()
    gpus = len(machine.visible_gpus())
    longest = max((one.spec for one in candidates), key=lambda spec: spec.block_size)
    for candidate in candidates:  # so that none is refused after others have been measured
        engine, program = find_bench_engine(config, gpus, shape, candidate.spec, scratch)
    engine.prepare_target(target, _dtype(config, gpus), scratch / "target.gguf")

    def deployment(spec: DrafterSpec) -> Deployment:
        own = Deployment.of(config, config.target.revision, spec, Paths("", {}, False), shape)
        own = replace(own, home=scratch, target_gguf=scratch / "target.gguf", has_template=False)
        return workload.fit(own, spec, engine)

    for candidate in candidates:
        weights = load_drafter(candidate.folder, torch.device("cpu"), torch.float32).state_dict()
        save_drafter(scratch / "drafter", candidate.spec, weights, _dtype(config, gpus))
        if config.bench.reads_gguf:
            gguf = scratch / "drafter.gguf"
            if reason := save_gguf(gguf, scratch / "drafter", target, config.target):
                raise UserError(f"{candidate.name}: {reason}")
        # The baselines are measured for the first, and their figures are then found in the store.
        servers = Servers(engine, program, workload, scratch, candidate.name)
        search = Search(servers, candidate.spec, shape, config.bench)
        baselines = choose_baselines(config.bench, deployment(longest), servers.abilities, target)
        own = deployment(candidate.spec)
        candidate.served = contest(search, own, baselines, machine.device_name(gpus))
