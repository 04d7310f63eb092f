"""Each stage's cache key.

A key hashes the settings that change a stage's result, the content of its inputs, and the key of
the stage before. Device counts, hosts and logging intervals never rerun a costly stage: prepare,
generate, capture or train.
"""

import shutil
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from dflash.config import Config, EngineConfig
from dflash.drafter.recipe import choose_schedule
from dflash.drafter.spec import DESIGN
from dflash.planning import migrate as upgrade
from dflash.planning.experiment import Experiment
from dflash.planning.hashes import HashCache, code_hash, short_hash
from dflash.planning.paths import Paths
from dflash.planning.records import TOKENIZATION_VERSION, newest_state
from dflash.sources import adapter_problem, is_local, template_text
from dflash.system import machine
from dflash.system.files import user_path

SHARD_FORMAT = 1  # raised only if shards that exist can no longer serve

PREPARE_SETTINGS = {"columns", "roles", "replies", "max_length", "validation_fraction", "seed"}
PREPARE_SETTINGS |= {"max_copies", "max_rows", "share"}
ROW_SETTINGS = {"recipe", "row_tokens", "row_slots", "fp8"}
ENGINE_SETTINGS = {"engine", "tensor_parallel"}


def cache_keys(experiment: Experiment, hashes: HashCache) -> dict[str, str]:
    config = experiment.config
    # What the hub did not give stands in the keys by name, and only in those that it affects.
    missing = {section: _non_defaults(config, {section}) for section in experiment.unresolved}
    target = experiment.weights, missing.get("target", "")
    sources = missing.get("data") or [hashes.identity(one) for one in experiment.sources]
    prompts = {one.name: hashes.identity(one) for one in experiment.evaluation_sources}
    keys = _keys_of_this_reading(experiment, hashes, target, sources)

    # The other stages are cheap, so a change to their code or their tools also runs them again.
    def cheap(stage: str, *parts: Any) -> str:
        return short_hash(code_hash(f"dflash.{stage}"), *parts)

    device = machine.device_name(experiment.gpus) if experiment.gpus else "CPU"
    tools = _versions("torch", "triton", "transformers"), device
    begun = newest_state(Paths("", keys, False))
    shapes = (
        begun.design if begun else DESIGN,
        _drafter(experiment),
        _non_defaults(config.train, ROW_SETTINGS | {"recompute"}),
    )
    warmup = cheap(
        "warmup",
        tools,
        target,
        experiment.dtype,
        shapes,
        experiment.compiles,
        config.data.max_length,
        _engines(config, hashes),
    )
    adapter = is_local(config.target.model) and adapter_problem(user_path(config.target.model))
    checked = (
        _non_defaults(config, {"target", "server", "topology"}),
        experiment.gpus,
        missing,
        adapter,
        config.train.tracker,
    )
    overrides = experiment.start.overrides if experiment.start else []
    exported = _non_defaults(config.target, exclude=ENGINE_SETTINGS), _non_defaults(config.export)
    export = cheap("export", keys["train"], exported)
    scored = missing.get("evaluate", prompts), _non_defaults(config.evaluate, exclude={"sources"})
    evaluate = cheap("evaluate", keys["train"], tools, scored)
    serving = _serving(config, hashes) if config.bench.wanted else None
    if config.bench.launcher == "llama.cpp":
        keys["gguf"] = short_hash(target, experiment.dtype)
    if config.target.adapter:
        keys["merged"] = short_hash(target, experiment.dtype)
    bench = cheap("bench", evaluate, export, serving, experiment.gpus > 0)
    asked = prompts, config.evaluate.max_new_tokens
    validate = cheap(
        "validate", warmup, keys["capture"], checked, asked, overrides, serving, _installed()
    )
    return {
        "validate": validate,
        "warmup": warmup,
        **keys,
        "export": export,
        "evaluate": evaluate,
        "bench": bench,
        "report": cheap(
            "report", evaluate, export, serving and bench, _non_defaults(experiment, {"point"})
        ),
    }


def training_code() -> str:
    """A hash of the training code. It is in no key, so a change only gives a warning."""
    return code_hash("dflash.train")


def run_of_any_length(experiment: Experiment) -> str:
    """Train's key, without the number of steps."""
    config = experiment.config
    schedule = _non_defaults(config.train, ROW_SETTINGS | {"rows_per_step"})
    lr = choose_schedule(config).recipe.lr
    return short_hash(experiment.keys["capture"], config.seed, _drafter(experiment), schedule, lr)


def _keys_of_this_reading(
    experiment: Experiment, hashes: HashCache, target: Any, sources: Any
) -> dict[str, str]:
    """The first release's keys, unless what it stored under them was read wrongly.

    They also lack a local target's named templates, which is why those need the others too.
    """
    templates = hashes.named_templates(experiment.config.target.model)
    first, later = (
        Paths("", _costly_keys(experiment, target, sources, *more), False)
        for more in ([], [TOKENIZATION_VERSION, templates])
    )
    verdict = f"reading {later.keys['generate']}"
    if any(later.folder(stage).exists() for stage in ("generate", "capture", "train")):
        return dict(later.keys)
    if verdict not in hashes.pins and upgrade.is_of_earlier_reading(first):
        hashes.pins[verdict] = upgrade.was_read_rightly(experiment, first)
    usual = not (templates or later.folder("prepare").exists())
    return dict((first if hashes.pins.get(verdict, usual) else later).keys)


def _costly_keys(experiment: Experiment, target: Any, sources: Any, *more: Any) -> dict[str, str]:
    """These hold no code, and must be the same in every release."""
    config, data, served = experiment.config, experiment.config.data, experiment.config.server.url
    template = template_text(config.target.chat_template), config.target.template_variables
    settings = _non_defaults(data, PREPARE_SETTINGS) | (
        {"template": template} if any(template) else {}
    )
    if config.evaluate.held_out:
        settings["held_out"] = config.evaluate.held_out
    prepare = short_hash(target, config.target.thinking, sources, settings, *more)
    asked = _non_defaults(data, exclude={"sources", "max_dropped_fraction"})
    generate = short_hash(prepare, experiment.text_writer, asked)
    storing = _non_defaults(config.capture, exclude=ENGINE_SETTINGS)
    storing |= {"dtype": experiment.dtype} if served else {}
    capture = short_hash(generate, config.drafter.target_layers, storing, SHARD_FORMAT)
    lr, length = choose_schedule(config).recipe.lr, "epochs" if config.train.epochs else "steps"
    schedule = _non_defaults(config.train, ROW_SETTINGS | {length, "rows_per_step"}), lr
    return {
        "prepare": short_hash(prepare, data.max_dropped_fraction),  # it can only stop a run
        "generate": generate,
        "capture": capture,
        "train": short_hash(capture, config.seed, _drafter(experiment), schedule),
    }


def _serving(config: Config, hashes: HashCache) -> list[Any]:
    engine = (
        config.engines.named(config.bench.launcher) if config.bench.launcher else EngineConfig()
    )
    return [_non_defaults(config.bench), config.target.tensor_parallel, _program(engine, hashes)]


def _engines(config: Config, hashes: HashCache) -> list[Any]:
    chosen = [
        _non_defaults(section, ENGINE_SETTINGS) for section in (config.target, config.capture)
    ]
    return [chosen, _program(config.engines.vllm, hashes)]


def _program(engine: EngineConfig, hashes: HashCache) -> list[Any]:
    """Its settings, and the files that they name, so that an upgraded one is tried again."""
    named = [engine.model, *(shutil.which(user_path(word)) or "" for word in engine.command[:1])]
    files = [hashes.content(path) for path in map(user_path, named) if path.is_file()]
    return [_non_defaults(engine), files]


def _drafter(experiment: Experiment) -> dict[str, Any]:
    start = {"init": experiment.start.revision} if experiment.start else {}
    return _non_defaults(experiment.config.drafter) | start


def _versions(*names: str) -> dict[str, str]:
    versions = {}
    for name in names:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _installed() -> list[str]:
    """Every package and its version, so that validate runs again when one changes."""
    return sorted(path.name for folder in sys.path for path in Path(folder).glob("*.dist-info"))


def _non_defaults(
    section: BaseModel, include: set[str] | None = None, **options: Any
) -> dict[str, Any]:
    return section.model_dump(include=include, exclude_defaults=True, **options)
