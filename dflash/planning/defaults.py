"""Keeping the defaults under which an experiment's work was done, when a release changes them."""

import json
import sys
from contextlib import suppress
from operator import attrgetter
from typing import Any

from dflash.config import Config
from dflash.planning import migrate
from dflash.planning.keys import KEYED
from dflash.planning.paths import RESULTS, SAVED, Paths
from dflash.planning.runs import caches_in_use
from dflash.system.files import read_json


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
    kept = []
    for key, value in defaults.items():
        section, _, name = key.rpartition(".")
        settings = attrgetter(section)(config) if section else config
        if name not in settings.model_fields_set and (todays := getattr(settings, name)) != value:
            kept.append(f"{key} stays {json.dumps(value)} (today {json.dumps(todays)})")
            own = {name: value}
            config = config.changed(**{section: own}) if section else config.model_copy(update=own)
    if kept:
        print(
            f"{config.name} keeps the defaults under which it was begun: {', '.join(kept)}. To "
            "take today's, set them, or use another name.",
            file=sys.stderr,
        )
    return config


def _todays(key: str) -> Any:
    model: Any = Config
    *sections, name = key.split(".")
    for section in sections:
        model = model.model_fields[section].annotation
    return model.model_fields[name].default
