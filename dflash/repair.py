"""Find the files under results/ that are missing or cut short, before Snakemake chooses its jobs.

Snakemake knows only that a marker exists. So what can be derived is written again here, and a stage
whose files are damaged is marked as unfinished, which costs none of its stored work. Shards are too
many to look at in every run, and are checked as they are read.
"""

import shutil
import sys
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from dflash.corpus.store import write_prompt_hashes
from dflash.errors import UserError
from dflash.planning.experiment import Experiment
from dflash.planning.origins import remember_origins
from dflash.planning.paths import RESULTS, SAVED, Paths
from dflash.planning.records import (
    BenchRecord,
    ExportRecord,
    GenerateRecord,
    Record,
    ReportRecord,
    TrainRecord,
)
from dflash.system.files import read_json, write_text
from dflash.training.metrics import read_metrics

UNREADABLE = OSError, ValueError, SafetensorError


def repair(experiment: Experiment, forced_export: bool = False) -> None:
    paths = experiment.paths
    remember_origins(experiment)
    if forced_export:
        paths.reopen("export")
    for kind in Record.__subclasses__():
        _repair_record(kind, paths)
    if "merged" in paths.keys:
        _check_merged_target(paths)
    shown = paths.home_marker("prepare")
    if shown.exists() and not _is_whole(shown):
        shown.unlink()
    if paths.marker("export").exists():
        _check_files(paths, "export", ExportRecord.read(paths).files, paths.home / "metrics.jsonl")
    if paths.marker("evaluate").exists() and not _is_whole(paths.replies):
        _reopen(paths, "evaluate", paths.replies)
    if (bench := BenchRecord.load(paths.marker("bench"))) and bench.failed:
        paths.reopen("bench")
        paths.reopen("report")
    if paths.marker("report").exists():
        _check_files(paths, "report", ReportRecord.read(paths).files, RESULTS / "index.html")
        if not _is_whole(paths.home / SAVED):
            experiment.save()
    if paths.record("generate").exists():
        _repair_prompts(paths, "generate", GenerateRecord.read(paths))
    if paths.record("train").exists():
        trained = TrainRecord.read(paths)
        _repair_prompts(paths, "train", trained.upstream.generate)
        _repair_metrics(paths, trained.steps)
        _check_final_checkpoint(paths, trained.steps)


def _repair_record(kind: type[Record], paths: Paths) -> None:
    """Restore a stage's record from its other copy, or else mark the stage as unfinished.

    A costly stage has two copies of its record. Either is enough.
    """
    copies = {paths.record(kind.stage), paths.marker(kind.stage)}
    whole = [path for path in copies if kind.load(path)]
    for path in copies - {*whole}:
        if whole and (path.exists() or path == paths.record(kind.stage)):
            _say(path, "It was written again from its copy.")
            shutil.copy2(whole[0], path)  # with its time, or Snakemake would redo all after it
        elif path.exists():
            _reopen(paths, kind.stage, path)


def _check_files(paths: Paths, stage: str, sizes: dict[str, int], *others: Path) -> None:
    for path, size in [
        *((paths.home / name, n) for name, n in sizes.items()),
        *((p, 0) for p in others),
    ]:
        if not _is_whole(path, size):
            _reopen(paths, stage, path)
            return


def _check_merged_target(paths: Paths) -> None:
    folder = paths.merged_target
    files = [folder / "config.json", *folder.glob("tokenizer*"), *folder.glob("model*")]
    if damaged := [path for path in files if not _is_whole(path)]:
        shutil.rmtree(folder, ignore_errors=True)
        if paths.marker("validate").exists():
            _reopen(paths, "validate", damaged[0])


def _is_whole(path: Path, size: int = 0) -> bool:
    """Whether a file is complete, judged by its format or else by its size.

    The user may have edited the export's config or card, so those are judged by their form.
    """
    try:
        if path.suffix == ".json":
            return bool(read_json(path))
        if path.suffix == ".safetensors":
            with safe_open(path, "np"):
                return True
        if path.suffix == ".html":
            return path.read_bytes().rstrip().endswith(b"</html>")
        if path.is_symlink():  # its file is another stage's
            return True
        edited = path.suffix == ".md" and path.read_bytes().endswith(b"\n")
        return edited or path.stat().st_size >= size
    except UNREADABLE:
        return False


def _repair_prompts(paths: Paths, stage: str, generated: GenerateRecord | None) -> None:
    """Restore a missing or truncated prompts.u64, which tells evaluate what was trained on."""
    path, original = (paths.folder(one) / "prompts.u64" for one in (stage, "generate"))
    if generated is None:  # nothing was trained on
        path.touch()
    elif not _has_prompts(path, generated):
        try:
            if _has_prompts(original, generated):
                shutil.copy(original, path)
            else:
                write_prompt_hashes(paths, generated.shards, path)
            _say(path, "It was written again.")
        except UserError:
            path.write_bytes(b"")
            _say(path, "Before evaluate can run again, run `snakemake generate`.")


def _has_prompts(path: Path, generated: GenerateRecord) -> bool:
    size = path.stat().st_size if path.exists() else 0
    return size > 0 and size % 8 == 0 and generated.prompts in (None, size // 8)


def _repair_metrics(paths: Paths, steps: int) -> None:
    lines = read_metrics(paths.metrics)
    if not steps or (lines and lines[-1]["step"] == steps):
        return
    import pandas as pd

    with suppress(*UNREADABLE, LookupError):
        if read_json(paths.home / "summary.json")["caches"]["train"] == paths.caches["train"]:
            table = pd.read_parquet(paths.home / "tables/steps.parquet").astype(object)
            rows = (row.dropna().to_json(double_precision=15) for _, row in table.iterrows())
            write_text(paths.metrics, "".join(f"{row}\n" for row in rows))
            _say(paths.metrics, "It was written again from the report's table.")
            return
    _say(paths.metrics, "The curves lack steps, and only `-R train` would give them again.")


def _check_final_checkpoint(paths: Paths, steps: int) -> None:
    """Reopen training if export is about to run and the final checkpoint is damaged.

    Only export needs that checkpoint, so all of it is read only then.
    """
    path = paths.checkpoint(steps)
    if paths.marker("export").exists():
        if not _is_whole(path):
            _say(
                path,
                "The export is whole. If it is needed again, train goes on from the one before.",
            )
        return
    from dflash.training import checkpoints

    if not checkpoints.is_whole(path):
        _reopen(paths, "train", path)


def _reopen(paths: Paths, stage: str, cause: Path) -> None:
    _say(cause, f"The stage {stage} will run again, and go on from what it has stored.")
    paths.reopen(stage)


def _say(path: Path, remedy: str) -> None:
    print(f"{path} is missing or damaged. {remedy}", file=sys.stderr)
