"""File permissions that keep a source's text and tokens no more readable than the source.

Unless every user of the machine may read all the sources, those files are their owner's alone. A
group is not carried over, since the results' group need not be the sources'.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dflash.catalog.stages import stages_with
from dflash.planning.experiment import Experiment
from dflash.planning.paths import LEDGER, RESULTS
from dflash.planning.records import ValidateRecord
from dflash.sources import BUNDLED

TEXT_STAGES = stages_with("holds_text")
OTHERS = stat.S_IRWXG | stat.S_IRWXO


def is_private(experiment: Experiment) -> bool:
    """Whether any data source is unreadable to some user.

    One on the hub is taken to be, and so are images, whose files any example may name.
    """
    validated = ValidateRecord.load(experiment.paths.record("validate"))
    if validated and validated.engines.images:
        return True
    sources = [*experiment.sources, *experiment.evaluation_sources]
    paths = (Path(path) for source in sources for path in source.paths)
    return any(source.hub for source in sources) or not all(map(is_public, paths))


def protect_stage(experiment: Experiment, stage: str) -> None:
    """Make a stage's folder and the logs owner-only, if the data is private.

    The logs quote examples that could not be used.
    """
    if is_private(experiment):
        paths = experiment.paths
        for folder in [
            paths.log(stage).parent,
            LEDGER,
            *[paths.folder(stage)] * (stage in TEXT_STAGES),
        ]:
            folder.mkdir(parents=True, exist_ok=True)
            _close(folder)


def protect_earlier_work(experiment: Experiment) -> None:
    """Make all stored text and logs owner-only, if the data is private.

    That covers every key, since a cache may be of a source that has since grown.
    """
    if is_private(experiment):
        caches = (path for stage in TEXT_STAGES for path in RESULTS.glob(f"cache/{stage}-*"))
        Path(".snakemake/slurm_logs").mkdir(parents=True, exist_ok=True)  # they copy our logs
        logs = *RESULTS.glob("*/logs"), Path(".snakemake/slurm_logs")
        hashes = (
            p
            for name in ("prompts.u64", "trained.*")
            for p in RESULTS.glob(f"cache/train-*/{name}")
        )
        for path in [*caches, *logs, *hashes]:
            if path.stat().st_mode & OTHERS:
                _close(path)


@contextmanager
def closed_files(closed: bool) -> Iterator[None]:
    """Make the files created in this block owner-only, if `closed`."""
    before = os.umask(OTHERS)
    os.umask(before | OTHERS * closed)
    try:
        yield
    finally:
        os.umask(before)


def is_public(path: Path) -> bool:
    with suppress(OSError):
        reachable = all(folder.stat().st_mode & stat.S_IXOTH for folder in path.resolve().parents)
        return path.parent == BUNDLED or bool(reachable and path.stat().st_mode & stat.S_IROTH)
    return False


def _close(folder: Path) -> None:
    for path in [folder, *folder.rglob("*")]:
        with suppress(FileNotFoundError, PermissionError):  # it has just gone, or is another's
            path.chmod(path.stat().st_mode & ~OTHERS)
