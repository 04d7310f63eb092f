"""dflash-workflow init, ls and clean: a working folder, its experiments, and their caches."""

import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from shlex import quote
from typing import Any

from tabulate import tabulate

from dflash.errors import STOPPED, UserError, check_version
from dflash.formats.provenance import Provenance, clearly_better
from dflash.planning import migrate
from dflash.planning.paths import PROGRESS, RESULTS, RUN_LOCK, SAVED, STAGE_LOCK, STARTER, Paths
from dflash.planning.runs import caches_in_use
from dflash.system.files import folder_bytes, is_locked, read_json, size_text, try_lock, user_path
from dflash.system.progress import Progress, last_error

COPIED = ("config/*", "docs/*", "workflow/profiles/*/*")
SNAKEFILE = """\
# The rules come from the installed dflash-workflow, so an upgrade needs no change here.
from importlib.resources import files

workflow.include(str(files("dflash") / "starter/workflow/Snakefile"), overwrite_default_target=True)
"""


CACHE_NAME = re.compile(r"[a-z]+-[0-9a-f]{12}")


def init(folder: Path) -> None:
    """Create a working folder from the starter files. A file that is there already stays."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a folder, new or not.")
    found = (path for pattern in COPIED for path in sorted(STARTER.glob(pattern)) if path.is_file())
    files = {path.relative_to(STARTER): path.read_bytes() for path in found}
    files[Path("workflow/Snakefile")] = SNAKEFILE.encode()
    files[Path(".gitignore")] = b"/.snakemake/\n/results/\n"
    for name, content in files.items():
        if not (path := folder / name).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        elif path.read_bytes() != content:
            print(f"Kept your {path}. For this release's, remove it and run init again.")
    print(
        f"{folder} is ready. For a trial of a few minutes:\n\n    cd {quote(str(folder))}\n"
        "    snakemake --cores all --configfile config/smoke.yaml\n\n"
        "config/README.md describes the settings, and docs/ is the manual."
    )


def ls() -> None:
    table = []
    for home in experiments():
        summary = migrate.summary(_read(home / "summary.json"))
        figures = map(summary.get, ("target", "acceptance_length", "best_speedup"))
        table.append([home.name, state(home), *figures, size_text(folder_bytes(home))])
    headers = ["experiment", "state", "target", "acceptance", "speed-up", "size"]
    print(
        tabulate(table, headers, floatfmt=".2f", disable_numparse=[0] if table else True),
        end="\n\n",
    )
    _print_caches(_users())


def clean(yes: bool) -> None:
    for home in experiments():
        if _read(home / SAVED).get("unresolved"):
            raise UserError(
                f"The hub failed {home.name}'s latest run, so what it uses is not known. Run it "
                f"again, or remove {home}."
            )
    with ExitStack() as locks:
        for path in (RUN_LOCK, STAGE_LOCK) if (RESULTS / "cache").is_dir() else ():
            if not (lock := try_lock(path)):
                raise UserError("A run is alive in this folder. Wait for it to end, or stop it.")
            locks.enter_context(lock)
        if (RESULTS / "index.html").exists():
            from dflash.reporting.pages import write_index

            write_index(RESULTS)
        unused = {cache: users for cache, users in _users().items() if not users}
        exports = list(_earlier_exports())
        if not (unused or exports):
            print("Every cache is in use.")
            return
        _print_caches(unused)
        _print_drafters([*(c for c in unused if any(c.glob("*.safetensors"))), *exports])
        if not (yes or _confirmed()):
            print("Nothing was removed. To remove these, run `dflash-workflow clean --yes`.")
            return
        for folder in [*unused, *exports]:
            # Records first, so that half a cache is never taken as done.
            for record in folder.glob("*.json"):
                record.unlink()
            shutil.rmtree(folder)
        print(f"Removed {len(unused) + len(exports)}.")


def _earlier_exports() -> Iterator[Path]:
    """The replaced exports that `clean` may remove.

    They are those before drafter.previous/, unless one is a run's start, or better than the latest.
    """
    inits = (_read(home / SAVED).get("start") for home in experiments())
    starts = {user_path(start["model"]).resolve() for start in inits if start}
    for paths in (Paths(home.name, {}, False) for home in experiments()):
        better = clearly_better(Provenance.read(paths.drafter), paths.earlier_drafters)
        kept = {paths.previous_drafter, better and better[0]}
        yield from (
            p for p in paths.earlier_drafters if p not in kept and p.resolve() not in starts
        )


def _print_drafters(folders: list[Path]) -> None:
    table = [
        [str(path), size_text(folder_bytes(path)), Provenance.read(path).acceptance_length]
        for path in folders
    ]
    if table:
        print(f"\n{tabulate(table, ['trained drafter', 'size', 'acceptance'], floatfmt='.2f')}")


def experiments() -> list[Path]:
    if not (RESULTS.is_dir() or Path("workflow/Snakefile").exists()):
        raise UserError(
            f"{Path.cwd()} is not a working folder. Go to one, or run `dflash-workflow init .`"
        )
    return sorted(home for home in RESULTS.glob("*") if (home / "stages").is_dir())


def find_export(name: str | None) -> Path:
    """The path of the export record of this experiment, or of the latest that has a drafter."""
    found = {
        home.name: path for home in experiments() for path in home.glob("stages/export-*.json")
    }
    if not found:
        raise UserError("No experiment here has a drafter yet. Run `snakemake --cores all`.")
    if name is None:
        return max(found.values(), key=lambda path: path.stat().st_mtime)
    if name not in found:
        raise UserError(f"{name} has no drafter. Those that have one: {', '.join(found)}.")
    return found[name]


def _users() -> dict[Path, list[str]]:
    """Each cache folder, with the names of the experiments that use it.

    An experiment uses the caches of its latest runs, and those behind the results it shows.
    """
    used = {}
    for home in experiments():
        names = {f"{stage}-{key}" for stage, key in _read(home / SAVED).get("keys", {}).items()}
        names |= {*_read(home / "summary.json").get("caches", {}).values(), *caches_in_use(home)}
        used[home.name] = names | {(home / "metrics.jsonl").resolve().parent.name}
    caches = sorted(path for path in RESULTS.glob("cache/*") if CACHE_NAME.fullmatch(path.name))
    ours = (cache for cache in caches if cache.is_dir() and not cache.is_symlink())
    return {cache: [name for name in used if cache.name in used[name]] for cache in ours}


def state(home: Path) -> str:
    """Describe an experiment's state in a few words, such as "finished" or "running train".

    The run that is alive, if one is, is that of the experiment that was planned last.
    """
    saved = [one / SAVED for one in experiments() if (one / SAVED).exists()]
    latest = max(saved, key=lambda path: path.stat().st_mtime, default=None)
    if latest == home / SAVED and (is_locked(RUN_LOCK) or is_locked(STAGE_LOCK)):
        progress = Progress.read(PROGRESS)
        return f"running {progress.stage}" if progress else "running, between stages"
    keys, has_results = _read(home / SAVED).get("keys", {}), (home / "summary.json").exists()
    if "sweep" in keys and (home / f"stages/sweep-{keys['sweep']}.json").exists():
        return "a finished sweep"
    if has_results and (home / f"stages/report-{keys.get('report')}.json").exists():
        return "finished"
    said = "unfinished"
    if home / SAVED in saved and (error := last_error(home / "logs", home / SAVED)):
        said = f"{'stopped' if error[1].startswith(STOPPED) else 'failed'} in {error[0]}"
    return f"{said}, with earlier results" if has_results else said


def _print_caches(users: dict[Path, list[str]]) -> None:
    sizes = {cache: folder_bytes(cache) for cache in users}
    table = [[c.name, size_text(sizes[c]), ", ".join(users[c]) or "none"] for c in users]
    table.append(["total", size_text(folder_bytes(*users)), ""])
    print(
        tabulate(
            table, ["cache", "size", "used by"], disable_numparse=True, colalign=["left", "right"]
        )
    )


def _confirmed() -> bool:
    try:
        return sys.stdin.isatty() and input("Remove these? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False


def _read(path: Path) -> dict[str, Any]:
    try:
        stored = dict(read_json(path)) if path.exists() else {}
        check_version(path, stored.get("version", 1), 1)
        return stored
    except (ValueError, TypeError):
        raise UserError(
            f"{path} is damaged, so what it uses is not known. Run that experiment "
            "again, which mends it."
        ) from None
