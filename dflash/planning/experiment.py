"""An experiment: a validated config, with all that planning resolved on this machine."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, JsonValue

from dflash.catalog.stages import STAGES
from dflash.config import Config, DataConfig
from dflash.data.images import ImageReader
from dflash.drafter.spec import DrafterSpec, design_drafter
from dflash.planning.engines import Engines
from dflash.planning.estimate import bytes_per_token, checkpoint_bytes
from dflash.planning.hashes import short_hash
from dflash.planning.paths import RESULTS, SAVED, Paths
from dflash.planning.records import ValidateRecord
from dflash.planning.runs import remember_run
from dflash.sources import Source, model_folder
from dflash.system.files import write_text
from dflash.target.spec import TargetShape

STREAMING_GPUS = 8  # from which `topology.mode: auto` streams


class InitDrafter(BaseModel):
    """The drafter that drafter.init names."""

    model: str
    revision: str
    spec: DrafterSpec
    is_given_a_window: bool = False  # by the config: `spec` then has it, and its files do not
    overrides: list[str] = []  # where its shape replaces another in the config


class Point(BaseModel):
    """One experiment of a sweep."""

    sweep: str  # its name
    values: dict[str, JsonValue]  # by dotted key


class Experiment(BaseModel):
    model_config = ConfigDict(frozen=True)

    version: int = 1
    config: Config
    gpus: int  # on each node
    dtype: Literal["bfloat16", "float32"]
    revision: str  # the target's commit, or a hash of its folder
    adapter_revision: str = ""  # the same of target.adapter
    quantization: str = ""  # a hash of the target's hf_quant_config.json, if that alone names it
    writer: str = ""  # which model server.url runs: see servers.py
    reading: int = 0  # the TOKENIZATION_VERSION that the keys name, if they name one
    whole_states: bool = False  # whether those of whole documents are stored, and will serve
    defaults: dict[str, JsonValue] = {}  # that its name keeps, by dotted key: see defaults.py
    start: InitDrafter | None = None
    sources: list[Source] = []
    since: float | None = None  # data.since, in seconds since 1970
    goal: str = "report"  # the last stage that the command asked for
    evaluation_sources: list[Source] = []
    unresolved: dict[str, str] = {}  # by section, what the hub did not give: validate's to report
    keys: dict[str, str] = {}  # each stage's cache key
    # The hash of each local file when the keys were made, under target, adapter or drafter.
    inputs: dict[str, dict[str, str]] = {}
    # Stages that Snakemake was told to run again: afresh, if they had finished.
    forced: list[str] = []
    point: Point | None = None  # of a sweep
    points: list[str] = []  # their names, if this is the sweep itself

    @property
    def paths(self) -> Paths:
        return Paths(self.config.name, self.keys, self.streams)

    @property
    def streams(self) -> bool:
        """Whether the config or the GPU count calls for streaming the hidden states.

        If not, `auto` may still stream for lack of disk.
        """
        mode, many = self.config.topology.mode, self.gpus >= STREAMING_GPUS and not self.point
        return mode == "streaming" or (mode == "auto" and many)  # a sweep shares one capture

    @property
    def stored_window(self) -> int:
        """The window for which capture stores states, or 0 for whole documents."""
        return 0 if self.whole_states else self.config.window

    @property
    def data(self) -> DataConfig:
        """The data settings, with a number for data.max_length."""
        return self.config.data_for(self.target_shape.max_positions)

    @property
    def row_document(self) -> int:
        """The length of the longest document that fits in a row."""
        return min(self.data.longest, self.config.train.row_tokens)

    @property
    def compiles(self) -> bool:
        return self.gpus > 0 or self.config.train.compile is True

    @property
    def weights(self) -> str:
        """The identity in a cache key of the target's weights, and of how it sees images."""
        seeing = (options := self.config.target.mm_processor_kwargs) and short_hash(options)
        parts = self.revision, self.adapter_revision, self.quantization, seeing or ""
        return "+".join(filter(None, parts))

    @property
    def text_writer(self) -> str | list[str]:
        """The identity in a cache key of what writes the replies: a server, or else the dtype."""
        server = self.config.server
        return ["server", server.model, *filter(None, [self.writer])] if server.url else self.dtype

    @cached_property
    def target_shape(self) -> TargetShape:
        return ValidateRecord.read(self.paths).target

    @cached_property
    def engines(self) -> Engines:
        return ValidateRecord.read(self.paths).engines

    @property
    def image_reader(self) -> ImageReader | None:
        """A reader of the data's images, if this run has any that it can use."""
        return ImageReader(self.config.data) if self.engines.images else None

    @cached_property
    def target_folder(self) -> Path:
        folder = Path(ValidateRecord.read(self.paths).target_folder)
        if folder.exists() or self.config.target.adapter:
            return folder
        return model_folder(self.config.target.model, self.revision)

    @property
    def init_folder(self) -> Path | None:
        start = self.start
        return model_folder(start.model, start.revision, "drafter.init") if start else None

    @property
    def token_bytes(self) -> int:
        return bytes_per_token(self.config, self.dtype, self.target_shape)

    @property
    def checkpoint_bytes(self) -> int:
        return checkpoint_bytes(self.config, self.drafter_spec(self.target_shape), self.paths)

    def needs(self, stage: str) -> list[str]:
        """The stages that must have run before this one, with these settings."""
        config = self.config
        spared = {
            # Warmup shows that training will fit, but a server may be holding the GPUs for now.
            "generate": ["warmup"] * bool(config.server.url),
            "train": ["warmup", "generate", "capture"] * (not config.train.steps),
            "export": ["validate"] * (not config.target.adapter),  # which merges it
            "evaluate": ["prepare"] * (not config.evaluate.held_out),
        }
        return [other for other in STAGES[stage].needs if other not in spared.get(stage, [])]

    def drafter_spec(self, target: TargetShape, spare_token: int | None = 0) -> DrafterSpec:
        if self.start:
            return self.start.spec.for_target(target)
        return design_drafter(self.config.drafter, target, spare_token)

    def changed(self, **sections: dict[str, Any]) -> "Experiment":
        """This experiment with these settings replaced, unchecked. The keys stay."""
        return self.model_copy(update={"config": self.config.changed(**sections)})

    def save(self) -> None:
        """Save the experiment, for the stages to read.

        `dflash-workflow clean` also learns from it what is in use.
        """
        remember_run(self.paths)
        write_text(self.paths.home / SAVED, self.model_dump_json(indent=2))


def saved_experiments() -> Iterator[Experiment]:
    """The experiments that are saved in this working folder, without any that cannot be read."""
    for path in RESULTS.glob(f"*/{SAVED}"):
        with suppress(OSError, ValueError):
            yield Experiment.model_validate_json(path.read_bytes())
