"""Keeping the defaults under which an experiment's work was done, when a release changes them."""

import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Any

from dflash.config import Config, flat
from dflash.planning import migrate
from dflash.planning.keys import KEYED
from dflash.planning.paths import RESULTS, SAVED, Paths
from dflash.planning.runs import caches_in_use
from dflash.system.files import read_json

Layer = tuple[Path | None, Mapping[str, Any]]  # settings, and their file if they have one


def kept_defaults(name: str) -> dict[str, Any]:
    """The defaults that an experiment keeps, for the settings in costly stages' cache keys.

    They are those of the work stored under this name, or else today's. Data that is only prepared
    binds only the settings under `data`.
    """
    home, todays = RESULTS / name, {key: _todays(key) for key in KEYED}
    with suppress(OSError, ValueError, LookupError, TypeError):
        saved = read_json(home / SAVED)
        caches = {f"{stage}-{saved['keys'][stage]}" for stage in ("generate", "train")}
        if any((RESULTS / "cache" / cache).exists() for cache in caches | caches_in_use(home)):
            return migrate.defaults(saved)
        if Paths(name, saved["keys"], False).record("prepare").exists():
            earlier = migrate.defaults(saved).items()
            return todays | {key: value for key, value in earlier if key.startswith("data.")}
    return todays


def with_defaults(config: Config, defaults: dict[str, Any]) -> Config:
    """The config with these values for the settings that it leaves unset."""

    def is_unset(key: str) -> bool:
        section, _, name = key.rpartition(".")
        return name not in (attrgetter(section)(config) if section else config).model_fields_set

    unset = {key: value for key, value in defaults.items() if is_unset(key)}
    return _keeping(config, unset, "defaults")


def with_shipped_settings(config: Config, layers: Sequence[Layer]) -> Config:
    """The config of these layers, with what the shipped ones said when its work was begun.

    An upgrade of a clone replaces those files. The user's own values still win, as does one of
    today's that the last run already had.
    """
    if not migrate.began_earlier(kept_defaults(config.name)):
        return config
    last_run, earlier = flat(read_json(RESULTS / config.name / SAVED)["config"]), dict[str, Any]()
    for path, overlay in layers:
        changes = migrate.reshipped(path) if path else {}
        settings = flat(overlay)
        earlier = {key: then for key, then in earlier.items() if key not in settings}
        for key, (then, today) in changes.items():
            if settings.get(key) == today and last_run.get(key) != today:
                earlier[key] = then
    return _keeping(config, earlier, "shipped settings")


def _keeping(config: Config, values: dict[str, Any], kind: str) -> Config:
    kept = []
    for key, value in values.items():
        if (todays := attrgetter(key)(config)) != value:
            kept.append(f"{key} stays {json.dumps(value)} (today {json.dumps(todays)})")
            section, _, name = key.rpartition(".")
            own = {name: value}
            config = config.changed(**{section: own}) if section else config.model_copy(update=own)
    if kept:
        print(
            f"{config.name} keeps the {kind} under which it was begun: {', '.join(kept)}. To "
            "take today's, set them yourself, or use another name.",
            file=sys.stderr,
        )
    return config


def _todays(key: str) -> Any:
    model: Any = Config
    *sections, name = key.split(".")
    for section in sections:
        model = model.model_fields[section].annotation
    return model.model_fields[name].default
