"""What each stage reports to those after it. Records are stored as JSON, so their names stay.

A later release may add fields, with defaults. Unknown fields are ignored, and unset ones left out.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BaseModel
from safetensors import SafetensorError, safe_open

from dflash.catalog.engines import BUILTIN
from dflash.config import TargetConfig
from dflash.drafter.spec import DrafterSpec
from dflash.errors import UserError, check_version
from dflash.formats.provenance import Provenance
from dflash.planning.engines import Engines
from dflash.planning.paths import Paths
from dflash.planning.served import Served
from dflash.planning.topology import Rates
from dflash.system.files import read_json, write_json
from dflash.target.spec import TargetShape
from dflash.tokens.survey import Lengths

VERSION = 1
SUMMARY_VERSION = 1
# Of data into documents. It is raised when some data gives other tokens than before.
TOKENIZATION_VERSION = 3


class Record(BaseModel):
    stage: ClassVar[str]
    version: int = VERSION
    seconds: float = 0.0

    @classmethod
    def read(cls, paths: Paths) -> Self:
        if record := cls.load(path := paths.record(cls.stage)):
            return record
        raise UserError(
            f"{path} is missing or unreadable. Run the stage {cls.stage} first, as snakemake does. "
            "It goes on from what it has stored."
        )

    @classmethod
    def load(cls, path: Path) -> Self | None:
        """Read a record, or None if it is missing or damaged. A later release's is refused."""
        try:
            stored = read_json(path)
            check_version(path, stored["version"], VERSION)
            return cls.model_validate(stored)
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            return None

    def write(self, path: Path) -> None:
        write_json(path, {"version": self.version} | self.model_dump(exclude_unset=True))


class CompileTotals(BaseModel):
    """The compile-cache hits, misses and recompiles of all ranks, after warmup."""

    cache_hits: int = 0
    cache_misses: int = 0
    recompiles: int = 0


class Throughput(BaseModel):
    """The speed of a stage that ran the target or the drafter. Unset if it had nothing to do."""

    tokens_per_s: float | None = None
    topology: str | None = None
    engine: str | None = None  # that ran the target
    compile: CompileTotals | None = None


class ValidateRecord(Record):
    stage = "validate"
    target: TargetShape
    target_folder: str
    served: bool = True  # whether some server is known to tap this family
    engines: Engines = Engines()
    environment: dict[str, str | int]


class PeakFlops(BaseModel):
    rate: float
    basis: str


class WarmupRecord(Record):
    stage = "warmup"
    rates: Rates
    graphs: dict[str, int]  # how many were compiled, by role
    peak_gib: float | None
    peak_flops: PeakFlops
    engines: Engines | None = None  # that it checked, which its key cannot hold


class PrepareRecord(Record):
    stage = "prepare"
    rows_read: int  # examples in the data files
    rows_kept: int
    dropped: dict[str, int]  # by reason
    digest: str
    shards: int
    documents: int
    tokens: int
    reading: int = 1
    lengths: Lengths | None = None
    cut_off_fraction: float | None = None  # of kept replies
    duplicates: int | None = None  # conversations that repeat an earlier one
    left_out: dict[str, int] = {}  # of conversations that were kept, by reason
    joined: int = 0  # calls that were kept as a part of another's conversation
    tokenized: int | None = None  # conversations that no earlier prepare had
    with_images: int = 0  # conversations
    held_out: int = 0  # sessions
    schemas: int = 0  # replies to be written under one
    unread_columns: dict[str, str] = {}  # and the kind of column that each seems to be


class GenerateRecord(Record, Throughput):
    stage = "generate"
    shards: int
    conversations: int  # documents
    tokens: int
    digest: str
    spare_token: int | None  # one that the corpus never uses, for the mask
    reading: int = 1
    own_prompts: int | None = None
    repeated_own_prompts: int | None = None  # of those, all but the first of each
    prompts: int | None = None  # hashes in prompts.u64
    lengths: Lengths | None = None
    cut_off_fraction: float | None = None
    left_out: dict[str, int] = {}  # of the conversations, by reason
    unenforced_schemas: int = 0  # replies that were written without theirs


class CaptureRecord(Record, Throughput):
    stage = "capture"
    mode: Literal["cached", "streaming"]
    agreement: float | None = None  # the share of reply tokens that the target would have chosen


@dataclass(kw_only=True)
class Upstream:
    """The records of the stages before train. A drafter that is only evaluated has just two."""

    validate: ValidateRecord
    warmup: WarmupRecord | None = None
    prepare: PrepareRecord
    generate: GenerateRecord | None = None
    capture: CaptureRecord | None = None


def stored_progress(checkpoint: Path) -> dict[str, Any] | None:
    """The progress in a checkpoint's header, as it was written. Its tensors are not checked."""
    unreadable = OSError, SafetensorError, LookupError, TypeError, ValueError
    with suppress(*unreadable), safe_open(checkpoint, "np") as file:
        return dict(json.loads(file.metadata()["progress"]))
    return None


class Start(BaseModel):
    """The drafter that training really started from. drafter.init may hold another by now."""

    name: str  # without a local path
    revision: str  # its commit, or a hash of its files
    provenance: Provenance


class RankTimes(BaseModel):
    """The mean busy and waiting times of the target or the drafter ranks, since the last start."""

    ranks: int
    busy_seconds: float
    waiting_seconds: float


class TrainRecord(Record, Throughput):
    stage = "train"
    steps: int
    upstream: Upstream  # kept here, so that the report outlives deleted caches
    mode: Literal["cached", "streaming"] | None = None
    flop_utilisation: float | None = None
    peak_gib: float | None = None  # of a drafter rank's tensors, on its GPU
    fp8: bool = False  # what train.fp8 came to
    skipped_steps: int = 0
    slow: bool = False
    val_acceptance_length: float | None = None
    restarts: int = 0
    sides: dict[str, RankTimes] = {}
    code: str | None = None  # a hash of the code that trained
    start: Start | None = None

    def trained_context(self, reach: int, max_length: int) -> int | None:
        """How far back a drafter of this reach was trained to attend, here or before.

        That is the length of all but a twentieth of the documents.
        """
        generated = self.upstream.generate
        here = (generated.lengths.p95 if generated.lengths else max_length) if generated else 0
        before = self.start.provenance.trained_context if self.start else 0
        return None if before is None and here < reach else min(reach, max(here, before or 0))

    def trained_for(self, target: str) -> str | None:
        """The fingerprint of the target that the drafter was trained for.

        It is this run's `target`, unless the run only measured a drafter.
        """
        return (
            target
            if self.steps
            else self.start.provenance.target_fingerprint
            if self.start
            else None
        )


class ExportRecord(Record):
    stage = "export"
    parameters: int
    target: TargetConfig  # for `dflash-workflow generate`, whatever becomes of the config
    merged_target: str = ""  # its folder, if it has an adapter
    spec: DrafterSpec | None = None  # as it was trained
    step: int = 0  # of the checkpoint that was taken
    target_fingerprint: str = ""
    licence: str = ""
    moved_to: str = ""  # the name of the folder that now holds the drafter that it replaced
    gguf_note: str = ""  # why there is no drafter.gguf
    files: dict[str, int] = {}  # the sizes of those that it wrote under results/<name>/


class Acceptance(BaseModel):
    acceptance_length: float | None
    acceptance_interval: list[float] | None
    slot_acceptance: list[float]  # for slots 1 and up, the share of verify steps that accepted it
    checks: int  # verify steps
    looping: int  # replies
    acceptance_without_loops: float | None


class Speed(BaseModel):
    speedup: float | None
    speedup_interval: list[float] | None
    plain_tokens_per_s: float | None
    tokens_per_s: float | None


class Scores(Acceptance, Speed):
    prompts: int
    timed_prompts: int
    ngram_acceptance_length: float | None = None  # on the same replies, with as many drafts
    lossless: bool | None  # None if no reply was compared
    compared: int | None = None  # replies, with plain decoding's; None means all
    identical: int  # those that equal it
    widest_parting: float | None  # the largest scoring.divergence_margin


class DatasetScores(Scores):
    dropped: dict[str, int] = {}


class DraftLength(BaseModel):
    drafts: int
    acceptance_length: float
    check_ms: float  # of a verify step
    speedup: float


class Commit(BaseModel):
    """What one verify step added to a reply."""

    text: str
    tokens: int


class Sample(BaseModel):
    dataset: str
    prompt: str
    blocks: list[Commit]


class Share(BaseModel):
    acceptance_length: float
    checks: int  # verify steps


class Breakdown(BaseModel):
    context: dict[str, Share] = {}  # by its length in tokens
    temperature: dict[str, Share] = {}
    images: dict[str, Share] = {}  # with and without, if any prompt has one
    part: dict[str, Share] = {}  # of the reply: reasoning, tool call or answer


class Probe(BaseModel):
    """A few prompts asked again under a condition that none of the others covers."""

    setting: float  # the tokens put before each, or the temperature
    prompts: int
    acceptance_length: float | None
    without: float | None  # that of the same prompts as they were


class Difference(BaseModel):
    """One drafter's acceptance length less another's, paired over the same prompts."""

    difference: float
    interval: list[float] | None

    @property
    def sign(self) -> int:
        """The sign of the difference, or 0 if its confidence interval leaves that unclear."""
        return (self.interval[0] > 0) - (self.interval[1] < 0) if self.interval else 0


class EvaluateRecord(Record, Scores):
    stage = "evaluate"
    prompts_digest: str = ""  # of all that was asked: scores compare only where it is the same
    breakdown: Breakdown = Breakdown()  # of the held-out conversations, if there are any
    probes: dict[str, Probe] = {}  # of `context` and of `temperature`
    unknown_training: bool = False  # of a drafter that this one started from
    held_out_sessions: int = 0  # that were judged
    sampled: int = 0  # prompts whose replies were
    logged: int = 0  # prompts that were scored on their logged replies
    unenforced_schemas: int = 0  # prompts that were answered without theirs
    gain: Difference | None = None  # over the drafter that training started from
    datasets: dict[str, DatasetScores]
    draft_lengths: list[DraftLength] = []  # estimates
    best_draft_length: int | None = None
    best_speedup: float | None = None  # timed at that length
    best_speedup_interval: list[float] | None = None
    samples: list[Sample] = []
    device: str
    engine: str = BUILTIN


class Decoded(NamedTuple):
    prompt: list[int]
    reply: list[int]
    max_new_tokens: int = 128
    sampling: dict[str, Any] | None = None  # as a request states it
    follows: bool = False  # it is the next call of the session before it


class Replies(BaseModel):
    """replies.json, beside evaluate's record: what bench is to ask, and our engine's answers."""

    version: int = VERSION
    stop_tokens: list[int]
    datasets: dict[str, list[Decoded]]


class BenchRecord(Record):
    stage = "bench"
    served: Served | None = None
    skipped: str = ""  # why nothing was measured
    failed: bool = False  # a server did, so the next run tries again

    @staticmethod
    def advice(paths: Paths) -> str:
        """What to say of a failure. Its message may quote a server, and that a prompt."""
        return f"A server failed, as {paths.log('bench')} says. Mend that, and run again."


class ReportRecord(Record):
    stage = "report"
    files: dict[str, int] = {}  # as for export


@dataclass(kw_only=True)
class Records(Upstream):
    """All that a report is made from."""

    train: TrainRecord
    export: ExportRecord
    evaluate: EvaluateRecord
    bench: BenchRecord | None = None

    @property
    def served(self) -> Served | None:
        return self.bench.served if self.bench else None

    def by_stage(self) -> dict[str, Record]:
        return {stage: record for stage, record in vars(self).items() if record}
