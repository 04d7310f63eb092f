"""An experiment: a validated config with all that planning resolved, and the paths of its files.

The Snakefile loads this on every call, so it imports no torch.
"""

from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from dflash.config import Config
from dflash.drafter.spec import DrafterSpec, choose_taps, design, state_bytes
from dflash.errors import UserError, check_version
from dflash.sources import Source, model_folder
from dflash.system.files import read_json, write_text
from dflash.target.spec import TargetShape

RECORD_VERSION = 1
STREAMING_GPUS = 8
RESULTS = Path("results")
SAVED = "stages/experiment.json"
RUN_LOCK, STAGE_LOCK = "cache/run.lock", "cache/stage.lock"
UNCACHED = ("export", "report")


class Start(BaseModel):
    """The drafter that drafter.init names."""

    model: str
    revision: str
    spec: DrafterSpec

    @property
    def folder(self) -> Path:
        return model_folder(self.model, self.revision, "drafter.init")


class Experiment(BaseModel):
    config: Config
    gpus: int  # on each node
    dtype: Literal["bfloat16", "float32"]
    revision: str  # the target's commit, or a hash of its folder
    start: Start | None = None
    sources: list[Source] = []
    evaluation_sources: list[Source] = []
    unresolved: dict[str, str] = {}  # by section, what the hub did not give: validate's to report
    keys: dict[str, str] = {}
    forced: list[str] = []  # stages that Snakemake was told to run afresh
    results: Path = RESULTS

    @property
    def streams(self) -> bool:
        """Whether streaming is settled. If not, `auto` still turns to it when the disk is small."""
        mode = self.config.topology.mode
        return mode == "streaming" or (mode == "auto" and self.gpus >= STREAMING_GPUS)

    @property
    def before_generation(self) -> list[str]:
        """Warmup shows that training will fit. But a server may be holding the GPUs for now."""
        return ["validate", *([] if self.config.server.url else ["warmup"]), "prepare"]

    @property
    def before_training(self) -> list[str]:
        """The stages that train needs. A drafter that is only evaluated needs no states."""
        if not self.config.train.steps:
            return ["validate", "prepare"]
        return ["validate", "warmup", "prepare", "generate", "capture"]

    @property
    def compiles(self) -> bool:
        return self.gpus > 0 or self.config.train.compile is True

    @cached_property
    def target_shape(self) -> TargetShape:
        return TargetShape(**self.record("validate")["target"])

    @cached_property
    def target_folder(self) -> Path:
        folder = Path(self.record("validate")["target_folder"])
        return folder if folder.exists() else model_folder(self.config.target.model, self.revision)

    def drafter_spec(self, target: TargetShape, spare_token: int | None = 0) -> DrafterSpec:
        return self.start.spec if self.start else design(self.config.drafter, target, spare_token)

    @property
    def token_bytes(self) -> int:
        return self.state_bytes(self.target_shape)

    def state_bytes(self, target: TargetShape) -> int:
        """The size of one token's tapped states."""
        taps = choose_taps(self.config.drafter, target.layers)
        itemsize = 2 if self.dtype == "bfloat16" else 4
        return state_bytes(len(taps), target.hidden_size, itemsize, self.config.capture.fp8)

    @property
    def home(self) -> Path:
        return self.results / self.config.name

    @property
    def drafter(self) -> Path:
        return self.home / "drafter"

    @property
    def board(self) -> Path:
        return self.home / "tensorboard"

    @property
    def stage_lock(self) -> Path:
        return self.results / STAGE_LOCK

    @property
    def caches(self) -> dict[str, str]:
        """The name of each stage's folder in results/cache/."""
        return {stage: self.folder(stage).name for stage in self.keys if stage not in UNCACHED}

    def save(self) -> None:
        """For the stages to read, and for `dflash-workflow clean` to know what is in use."""
        write_text(self.home / SAVED, self.model_dump_json(indent=2))

    def log(self, stage: str) -> Path:
        return self.home / "logs" / f"{stage}.log"

    def folder(self, stage: str) -> Path:
        if stage in UNCACHED:
            return self.home / "stages"
        return self.results / "cache" / f"{stage}-{self.keys[stage]}"

    def output(self, stage: str) -> Path:
        """The one small file that Snakemake knows of a stage: its record, written last."""
        if stage in UNCACHED:
            return self.stamp(stage)
        planned = stage == "capture" and self.streams
        return self.folder(stage) / ("planned.json" if planned else "done.json")

    def stamp(self, stage: str) -> Path:
        """For a stage that writes under the experiment's name: tells whose files are there."""
        return self.home / "stages" / f"{stage}-{self.keys[stage]}.json"

    def kept_record(self, stage: str) -> Path | None:
        """A copy that Snakemake does not delete, for stages whose work must not be done twice.

        It deletes the output of a job that outlived it, taking that for incomplete.
        """
        lasting = stage in ("prepare", "generate", "train") or (
            stage == "capture" and not self.streams
        )
        return self.folder(stage) / "record.json" if lasting else None

    def record(self, stage: str) -> dict[str, Any]:
        path = self.kept_record(stage) or self.output(stage)
        try:
            record = read_json(path)
        except (OSError, ValueError):
            raise UserError(
                f"{path} is missing or unreadable. Run the stage {stage} first: with snakemake, "
                f"add `-R {stage}`."
            ) from None
        check_version(path, record["version"], RECORD_VERSION)
        return record

    def reopen(self, stage: str) -> None:
        """Mark a stage as unfinished. It goes on from whatever it has stored."""
        for path in filter(None, (self.kept_record(stage), self.output(stage))):
            path.unlink(missing_ok=True)

    def clear_stamps(self, stage: str) -> None:
        """Before a stage overwrites what an earlier config left under this name."""
        for path in (self.home / "stages").glob(f"{stage}-*.json"):
            path.unlink()

    def link_metrics(self) -> None:
        link = self.home / "metrics.jsonl"
        link.unlink(missing_ok=True)
        link.symlink_to(Path("..", "cache", self.folder("train").name, "metrics.jsonl"))
