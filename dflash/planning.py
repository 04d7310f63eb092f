"""From a config to an experiment: what `auto` means on this machine, and each stage's cache key.

A key hashes the settings that change a stage's result, the content of its inputs, and the key of
the stage before. Device counts, host names and logging intervals are in none that guards real work.
"""

import hashlib
import json
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import xxhash
from pydantic import BaseModel

from dflash.config import Config, DrafterConfig, HubData
from dflash.errors import HubFailure, UserError
from dflash.experiment import Experiment, Start
from dflash.reading import hub
from dflash.reading.sources import Source, check_names, find_sources
from dflash.specs import models
from dflash.specs.drafter import usual_taps
from dflash.specs.export import read_spec
from dflash.system import machine
from dflash.system.files import read_json, user_path, write_json

PACKAGE = Path(__file__).parent
TRAINING_CODE = ("drafter/[!s]*.py", "kernels/*.py", "training/step.py", "training/plan.py")
SHARD_FORMAT = 1  # raised only if shards that exist can no longer serve

PREPARE_SETTINGS = {"columns", "roles", "replies", "max_length", "validation_fraction", "seed"}
ROW_SETTINGS = {"recipe", "row_tokens", "row_slots", "fp8"}


def plan_experiment(config: Config) -> Experiment:
    gpus = len(machine.cards()) if config.topology.gpus == "auto" else config.topology.gpus
    fastest = machine.fastest_dtype(gpus > 0)
    experiment = Experiment.model_validate(
        {
            "config": config,
            "gpus": gpus,
            "dtype": fastest if config.dtype == "auto" else config.dtype,
            "revision": config.target.revision,
        }
    )
    memory = Memory(experiment.results / "cache" / "memory.json")
    finders = {
        "target": _find_target,
        "drafter": _find_start,
        "data": _find_sources,
        "evaluate": _find_evaluation_sources,
    }
    for section, find in finders.items():
        try:
            find(experiment, memory)
        except HubFailure as error:  # a dry run needs no network
            experiment.unresolved[section] = str(error)
    experiment.keys = _keys(experiment, memory)
    memory.save()
    return experiment


def _find_target(experiment: Experiment, memory: "Memory") -> None:
    target = experiment.config.target
    experiment.revision = memory.revision(target.model, target.revision)


def _find_sources(experiment: Experiment, memory: "Memory") -> None:
    experiment.sources = find_sources(
        "data.sources", experiment.config.data.sources, memory.listing
    )


def _find_evaluation_sources(experiment: Experiment, memory: "Memory") -> None:
    listed = experiment.config.evaluate.sources
    experiment.evaluation_sources = find_sources("evaluate.sources", listed, memory.listing)
    check_names(experiment.evaluation_sources)


def _find_start(experiment: Experiment, memory: "Memory") -> None:
    """Find the drafter of drafter.init, whose shape then replaces the config's."""
    if not (init := experiment.config.drafter.init):
        return
    if user_path(init).resolve() == experiment.drafter.resolve():
        raise UserError(f"This run would overwrite {init}, its drafter.init. Give it another name.")
    model, _, revision = (init, "", "") if models.is_local(init) else init.partition("@")
    revision = memory.revision(model, revision or "main", "drafter.init")
    spec, _ = read_spec(models.config_file(model, revision, "drafter.init").parent)
    experiment.start = Start(model=model, revision=revision, spec=spec)
    usual = spec.target_layer_ids == usual_taps(spec.num_target_layers)  # so that shards are shared
    drafter = DrafterConfig().model_copy(
        update={
            "init": init,
            "architecture": "dflash2" if spec.dflash2 else "dflash",
            "layers": spec.layers,
            "block_size": spec.block_size,
            "target_layers": "auto" if usual else spec.target_layer_ids,
        }
    )
    experiment.config = experiment.config.model_copy(update={"drafter": drafter})


def code_hash(*patterns: str) -> str:
    paths = sorted(path for pattern in patterns for path in PACKAGE.glob(pattern))
    return _hash(*(path.read_text(encoding="utf-8") for path in paths))


def _versions(*names: str) -> dict[str, str]:
    versions = {}
    for name in names:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _installed() -> list[str]:
    """Every package and its version, so that validate runs again when one changes."""
    return sorted(path.name for folder in sys.path for path in Path(folder).glob("*.dist-info"))


def _keys(experiment: Experiment, memory: "Memory") -> dict[str, str]:
    config, dtype = experiment.config, experiment.dtype
    data, train, drafter = config.data, config.train, _set(config.drafter)
    # What the hub did not give stands in the keys by name, and only in those that it affects.
    missing = {part: _set(config, {part}) for part in experiment.unresolved}
    target = experiment.revision, missing.get("target", "")
    if experiment.start:
        drafter["init"] = experiment.start.revision
    sources = missing.get("data") or [memory.identity(source) for source in experiment.sources]
    prompts = missing.get("evaluate") or {
        s.name: memory.identity(s) for s in experiment.evaluation_sources
    }
    device = machine.device_name(experiment.gpus) if experiment.gpus else "CPU"
    tools = _versions("torch", "triton", "transformers"), device

    prepare = _hash(target, config.target.thinking, sources, _set(data, PREPARE_SETTINGS))
    writing = _set(data, exclude={"sources", "max_dropped_fraction"})
    generate = _hash(
        prepare, ["server", config.server.model] if config.server.url else dtype, writing
    )
    storing = _set(config.capture) | ({"dtype": dtype} if config.server.url else {})
    capture = _hash(generate, config.drafter.target_layers, storing, SHARD_FORMAT)
    schedule = _set(train, ROW_SETTINGS | {"steps", "rows_per_step"}), config.peak_lr
    trained = _hash(capture, config.seed, drafter, schedule)
    shapes = drafter, _set(train, ROW_SETTINGS | {"recompute"}), experiment.compiles
    warmup = _hash(
        tools, target, dtype, shapes, code_hash(*TRAINING_CODE, "warmup.py", "target/packing.py")
    )
    ranks = _set(config.topology), experiment.gpus
    decoding = code_hash("evaluate.py", "decoding/*.py", "target/*.py", "drafter/*.py")
    evaluate = _hash(trained, tools, prompts, _set(config.evaluate, exclude={"sources"}), decoding)
    checks = code_hash("validate.py", "checks/*.py"), _installed()
    card = (
        config.target.model,
        code_hash("export.py", "drafter/serving.py", "specs/export.py", "reporting/card*"),
    )
    return {
        "validate": _hash(warmup, capture, prompts, ranks, _set(config.target), checks),
        "warmup": warmup,
        "prepare": _hash(prepare, data.max_dropped_fraction),  # it can stop a run, not change it
        "generate": generate,
        "capture": capture,
        "train": trained,
        "export": _hash(trained, card),
        "evaluate": evaluate,
        "report": _hash(evaluate, card, code_hash("report.py", "reporting/*.*")),
    }


def _set(section: BaseModel, include: set[str] | None = None, **options: Any) -> dict[str, Any]:
    return section.model_dump(include=include, exclude_defaults=True, **options)


def _hash(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]


class Memory:
    """Remembers files' hashes by size and time, and hub revisions, so that planning is quick."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.known = read_json(path)
        except (OSError, ValueError):
            self.known = {}
        self.loaded = dict(self.known)

    def content(self, path: Path) -> str:
        name, status = str(path.resolve()), path.stat()
        stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        if self.known.get(name, [None])[:-1] != stamp:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, xxhash.xxh3_128)
            self.known[name] = [*stamp, digest.hexdigest()]
        return self.known[name][-1]

    def identity(self, source: Source) -> str:
        return _hash(source.commit, source.paths) if source.hub else self.content(*source.files())

    def listing(self, wanted: HubData) -> dict[str, Any]:
        if str(wanted) not in self.known:
            self.known[str(wanted)] = hub.listing(wanted)
        return self.known[str(wanted)]

    def revision(self, model: str, revision: str, key: str = "target.model") -> str:
        """A branch keeps the commit that it had at first, so an upload retrains nothing unasked."""
        if models.is_local(model):
            folder = models.config_file(model, revision, key).parent
            paths = sorted(path for pattern in models.PATTERNS for path in folder.glob(pattern))
            return _hash({path.name: self.content(path) for path in paths})
        name = f"{model}@{revision}"
        if name not in self.known:
            self.known[name] = models.config_file(model, revision, key).parent.name
        return self.known[name]

    def save(self) -> None:
        if self.known != self.loaded:
            with suppress(OSError):  # it only saves time
                write_json(self.path, self.known, durable=False)
