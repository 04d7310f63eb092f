"""Pins: values that must not move under finished work, such as a branch's commit when first seen.

They are kept in pins.json. If that is lost, the experiments that have run here still say what they
used.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from dflash.config import HubData
from dflash.errors import check_version
from dflash.planning.paths import PINS, RESULTS, SAVED
from dflash.system.files import read_json, write_json

VERSION = 1
LISTING_VERSION = 2  # of how a split's files are found


def read_pins() -> dict[str, Any]:
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = read_json(PINS)
        check_version(PINS, stored["version"], VERSION)
        return dict(stored["pins"])
    return {}


def write_pins(pins: dict[str, Any]) -> None:
    write_json(PINS, {"version": VERSION, "pins": pins})


def pins_in_use() -> dict[str, Any]:
    """The pins that the saved experiments use, by the names that `HashCache` gives them.

    Local models are among them, with their hashes.
    """
    pins: dict[str, Any] = {}
    for path in sorted(RESULTS.glob(f"*/{SAVED}"), key=lambda path: path.stat().st_mtime):
        with suppress(OSError, ValueError, LookupError, TypeError):
            if not (saved := read_json(path)).get("unresolved"):
                pins |= _used_by(saved)
    return pins


def _used_by(saved: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    config = saved["config"]
    yield f"{config['target']['model']}@{config['target']['revision']}", saved["revision"]
    if adapter := config["target"].get("adapter"):
        yield adapter if "@" in adapter else f"{adapter}@main", saved["adapter_revision"]
    if start := saved.get("start"):
        init = config["drafter"]["init"]
        yield init if "@" in init else f"{init}@main", start["revision"]
    for section, key in (("data", "sources"), ("evaluate", "evaluation_sources")):
        wanted = dict.fromkeys(
            str(HubData(**s)) for s in config[section]["sources"] if isinstance(s, dict)
        )
        found = (source for source in saved[key] if source["hub"])
        for name, source in zip(wanted, found, strict=True):
            yield name, {"commit": source["commit"], "paths": source["paths"]}
