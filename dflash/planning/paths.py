"""Where an experiment's files go, and how a stage is known to be done.

A stage ends by writing its *record* (records.py) into a *marker*: the one small file that Snakemake
knows of it. Snakemake deletes the markers of jobs that it takes for incomplete, so a costly stage
also keeps its record in record.json, and is not done again while that is there.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from dflash.catalog.stages import stages_with
from dflash.errors import UserError

STARTER = Path(__file__).parent.parent / "starter"  # in a clone, links to its own folders
RESULTS = Path("results")
SAVED = "stages/experiment.json"  # under results/<name>/
ROUNDS = "rounds.json"  # there too, if that name is followed
NEXT_ROUND = ".next-round"  # after such a name, it is the experiment of its rounds
RUN_LOCK, STAGE_LOCK = RESULTS / "cache/run.lock", RESULTS / "cache/stage.lock"
HASHES, PINS = RESULTS / "cache/memory.json", RESULTS / "cache/pins.json"
ORIGINS, LEDGER = RESULTS / "cache/origins.json", RESULTS / "cache/ledger"
# A sweep runs stages side by side, each in a lane with its own GPUs. Otherwise there is none.
LANE_VARIABLE = "DFLASH_LANE"
LANE = os.environ.get(LANE_VARIABLE, "")
PROGRESS, RANKS = (
    RESULTS / "cache/progress.json",
    RESULTS / f"cache/ranks{LANE.lstrip('0')}",
)  # of a living run
BEFORE_DECAY, BEST = "before-decay.safetensors", "best.safetensors"  # see training/lineage.py
QUANTIZED_GGUF = "drafter-quantized.gguf"
TEMPLATE_FILE = "chat_template.jinja"  # in an export, if target.chat_template is set
UNCACHED = (*stages_with("cached", False), "sweep")


def check_not_followed(name: str) -> None:
    if (RESULTS / name / ROUNDS).exists():
        raise UserError(
            f"{name} is followed, so only a round replaces its drafter. Run `dflash-workflow "
            "follow` with these overlays, or give this experiment another name."
        )


def checkpoint_name(step: int) -> str:
    return f"step-{step:09d}.safetensors"


@dataclass(frozen=True)
class Paths:
    name: str
    keys: Mapping[str, str]  # each stage's cache key
    streams: bool  # whether capture leaves the states to training

    @property
    def home(self) -> Path:
        return RESULTS / self.name

    @property
    def served_home(self) -> Path:
        """The folder from which the drafter will be served, which commands name."""
        return RESULTS / self.name.removesuffix(NEXT_ROUND)

    @property
    def drafter(self) -> Path:
        return self.home / "drafter"

    @property
    def previous_drafter(self) -> Path:
        return self.home / "drafter.previous"

    @property
    def earlier_drafters(self) -> list[Path]:
        """Every export that was replaced, newest first. Only `clean` removes any."""
        numbered = [*self.home.glob("drafter.earlier-*[0-9]")]
        numbered.sort(key=lambda path: (len(path.name), path.name), reverse=True)
        return [path for path in (self.previous_drafter, *numbered) if path.is_dir()]

    @property
    def serve_file(self) -> Path:
        return self.home / "serve.yaml"

    @property
    def drafter_gguf(self) -> Path:
        return self.home / "drafter.gguf"

    @property
    def quantized_gguf(self) -> Path:
        return self.home / QUANTIZED_GGUF

    @property
    def target_gguf(self) -> Path:
        """The path of the target's GGUF, for llama.cpp. It has a cache key of its own."""
        return self.folder("gguf") / "target.gguf"

    @property
    def merged_target(self) -> Path:
        """The folder of the target merged with its adapter. It has a cache key of its own."""
        return self.folder("merged") / "model"

    @property
    def replies(self) -> Path:
        return self.folder("evaluate") / "replies.json"

    @property
    def tensorboard(self) -> Path:
        return self.home / "tensorboard"

    @property
    def metrics(self) -> Path:
        return self.folder("train") / "metrics.jsonl"

    @property
    def caches(self) -> dict[str, str]:
        """The name of each stage's folder in results/cache/."""
        return {stage: self.folder(stage).name for stage in self.keys if stage not in UNCACHED}

    @property
    def image_folders(self) -> tuple[Path, ...]:
        return tuple(map(self.images, ("prepare", "evaluate", "warmup")))

    def images(self, stage: str) -> Path:
        return self.folder(stage) / "images"

    def checkpoint(self, step: int) -> Path:
        return self.folder("train") / checkpoint_name(step)

    def log(self, stage: str) -> Path:
        return self.home / "logs" / f"{stage}.log"

    def folder(self, stage: str) -> Path:
        if stage in UNCACHED:
            return self.home / "stages"
        return RESULTS / "cache" / f"{stage}-{self.keys[stage]}"

    def is_costly(self, stage: str) -> bool:
        return stage in stages_with("costly") and not (stage == "capture" and self.streams)

    def record(self, stage: str) -> Path:
        return self.folder(stage) / "record.json" if self.is_costly(stage) else self.marker(stage)

    def marker(self, stage: str) -> Path:
        if stage in UNCACHED:
            return self.home_marker(stage)
        planned = stage == "capture" and self.streams
        return self.folder(stage) / ("planned.json" if planned else "done.json")

    def home_marker(self, stage: str) -> Path:
        """The marker that tells which key's files a stage has written under results/<name>/."""
        return self.home / "stages" / f"{stage}-{self.keys[stage]}.json"

    def clear_home_markers(self, stage: str) -> None:
        """Remove a stage's markers in results/<name>/, before it overwrites the files there."""
        for path in (self.home / "stages").glob(f"{stage}-*.json"):
            path.unlink()

    def reopen(self, stage: str) -> None:
        """Mark a stage as unfinished. It goes on from whatever it has stored."""
        for path in (self.record(stage), self.marker(stage)):
            path.unlink(missing_ok=True)

    def sizes(self, *patterns: str) -> dict[str, int]:
        """The sizes of the files under results/<name>/ that match, by relative path."""
        found = (path for pattern in patterns for path in self.home.glob(pattern))
        return {str(path.relative_to(self.home)): path.stat().st_size for path in found}

    def link_metrics(self) -> None:
        link = self.home / "metrics.jsonl"
        link.unlink(missing_ok=True)
        link.symlink_to(".." / self.metrics.relative_to(RESULTS))
