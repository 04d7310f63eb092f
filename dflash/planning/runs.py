"""The runs that an experiment has begun, so that a failed start costs no earlier run its work."""

from contextlib import suppress
from pathlib import Path

from dflash.catalog.stages import stages_with
from dflash.errors import check_version
from dflash.planning.paths import RESULTS, SAVED, Paths
from dflash.system.files import read_json, write_json

VERSION = 1
RUNS = "stages/runs.json"  # under results/<name>/


def remember_run(paths: Paths) -> None:
    """Add this run to the experiment's list, before it is saved over the one that had its name."""
    runs, own = _read(paths.home), _caches(dict(paths.keys))
    with suppress(OSError, ValueError, LookupError, TypeError):
        runs = runs or [_caches(read_json(paths.home / SAVED)["keys"])]
    runs = [*(run for run in runs if run != own), own]
    write_json(paths.home / RUNS, {"version": VERSION, "runs": runs})


def caches_in_use(home: Path) -> set[str]:
    """The names of the caches that an experiment's recent runs use.

    Those runs are the latest that stored text, states or steps of its own, and any later ones.
    """
    runs, used = _read(home), set[str]()
    while runs:
        used |= (own := set(runs.pop()))
        if any(map(_has_work, own.difference(*runs))):
            break
    return used


def _caches(keys: dict[str, str]) -> list[str]:
    return [f"{stage}-{keys[stage]}" for stage in stages_with("costly")]


def _has_work(cache: str) -> bool:
    stored = (RESULTS / "cache" / cache).glob("*")
    is_dear = cache.partition("-")[0] in stages_with("lends")
    return is_dear and any(path.suffix in (".arrow", ".safetensors") for path in stored)


def _read(home: Path) -> list[list[str]]:
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = read_json(home / RUNS)
        check_version(home / RUNS, stored["version"], VERSION)
        return [list(run) for run in stored["runs"]]
    return []
