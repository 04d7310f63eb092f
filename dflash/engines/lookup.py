"""Looking up an engine's code by its name in catalog/engines.py."""

from importlib import import_module
from pathlib import Path

from dflash.catalog.engines import ENGINES, engines_with
from dflash.catalog.families import FAMILIES
from dflash.config import Config
from dflash.drafter.spec import DrafterSpec
from dflash.engines.engine import Engine, Program
from dflash.engines.http import Connection, Server, api_key
from dflash.errors import UserError
from dflash.planning.experiment import Experiment
from dflash.target.spec import TargetShape


def engine_class(name: str) -> type[Engine]:
    module, _, class_name = ENGINES[name].module.partition(".")
    return getattr(import_module(f"dflash.engines.{module}"), class_name)


def load_engine(name: str, experiment: Experiment) -> Engine:
    """The engine, with the experiment's settings for it."""
    settings, logs = experiment.config.engines.named(name), experiment.paths.home / "logs"
    return engine_class(name)(name, settings, experiment.gpus, logs)


def find_bench_engine(
    config: Config, gpus: int, target: TargetShape, spec: DrafterSpec, logs: Path
) -> tuple[Engine, Program]:
    """The engine of bench.engine, and its program, which is installed if need be."""
    name = config.bench.launcher
    is_listed = any(name in one.tapped_by for one in FAMILIES.values())
    taps = name in target.tapped_by or config.target.allow_unserved
    if is_listed and not taps:
        raise UserError(
            f"{name} is not known to tap a {target.model_type} model for DFlash. Set another "
            "bench.engine or, to try all the same, `target: {allow_unserved: true}`."
        )
    engine = engine_class(name)(name, config.engines.named(name), gpus, logs)
    return engine, engine.find(spec, target.model_type if config.target.adapter else "")


def connect(url: str, name: str) -> tuple[str, Server]:
    """Connect to a server that the user started, and return its engine's name and a client.

    If `name` is no engine's, the server is asked which it is.
    """
    if name not in ENGINES:
        connection = Connection(url, api_key())
        owner = connection.ask("/v1/models", lambda r: str(r.json()["data"][0]["owned_by"]))
        names = {ENGINES[one].owned_by: one for one in engines_with("serves")}
        if owner not in names:
            raise UserError(
                f"{url} calls itself {owner[:40]}. Set bench.engine to its kind, one of "
                f"{', '.join(names.values())}."
            )
        name = names[owner]
    return name, engine_class(name).server(url, api_key())
