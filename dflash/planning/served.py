"""What bench reports of a real server. It is `served` in summary.json, so the names stay."""

from typing import Any

from pydantic import BaseModel, ConfigDict

PLAIN, NGRAM, SUFFIX, MTP = "plain", "ngram", "suffix", "mtp"  # methods that need no drafter


class Tuning(BaseModel):
    """The settings of a server that change its speed, and never its text."""

    model_config = ConfigDict(frozen=True)

    schedule: tuple[tuple[int, int, int], ...] = ()  # from and to so many requests, the drafts
    adaptive: bool = False  # each step verifies only the drafts that pay
    fp8: bool = False  # the drafter's weights
    quantized: bool = False  # llama.cpp's copy of the drafter
    sampled_drafts: bool = False  # and verified as a block
    all_graphs: bool = False  # CUDA graphs up to the highest load
    prefill_graphs: int = 0  # and for steps with prompts, up to so many tokens; 0 is the engine's
    flat_cache: bool = False  # sliding layers keep every token, and are not padded

    def but(self, **changes: Any) -> "Tuning":
        return self.model_copy(update=changes)


class Percentiles(BaseModel):
    median: float
    p95: float


class ServedRun(BaseModel):
    """One server at one load."""

    concurrency: int
    draft_length: int
    settings: str = ""  # its `Trial.name`
    requests: int  # that were timed
    tokens_per_s: float  # of output, over all requests in flight
    tokens_per_s_interval: list[float] | None
    ms_per_token: float  # of one request, prefill included
    first_token_ms: Percentiles | None = None
    later_token_ms: Percentiles | None = None
    acceptance_length: float | None
    plain_tokens_per_s: float | None = None  # these are null without a server to compare with
    plain_ms_per_token: float | None = None
    speedup: float | None = None
    speedup_interval: list[float] | None = None
    dataset_speedups: dict[str, float] = {}


class Trial(BaseModel):
    """One server that was measured, with our drafter or as a baseline."""

    name: str
    method: str
    draft_length: int
    tuning: Tuning
    command: str  # empty if the user started it
    runs: list[ServedRun]
    kv_cache_tokens: int | None


class Comparison(BaseModel):
    """The chosen settings against a baseline at one load: on all calls, or on a slice of them."""

    baseline: str  # its name
    concurrency: int
    kind: str = ""  # of slice: `file`, `context` or `temperature`
    value: str = ""
    share: float = 1.0  # of the traffic's calls
    speedup: float
    interval: list[float] | None


class ServedAcceptance(BaseModel):
    acceptance_length: float | None
    delivered_length: float | None = None  # the same, without drafts accepted past a reply's end
    prompts: int
    identical: int  # replies that equal our own engine's


class Served(ServedAcceptance):
    engine: str
    version: str
    device: str
    draft_length: int  # of its acceptance: the block's, unless the user's server drafts fewer
    datasets: dict[str, ServedAcceptance]
    runs: list[ServedRun]  # of all our trials
    best: list[ServedRun]  # for each concurrency
    chosen: Trial
    drift: float | None = None  # by which two starts of it differed at most, as a share
    baselines: list[Trial]  # the best first
    comparisons: list[Comparison]  # with the best, with plain decoding, and with a load's fastest
    failures: list[str] = []  # the names of servers that gave no figures
    reply_tokens: float  # of a call, on average
    commands: dict[int, str]  # by draft length, 0 for the target alone
    kv_cache_tokens: int | None
    plain_kv_cache_tokens: int | None

    def against(self, baseline: str) -> list[Comparison]:
        """The comparisons with a baseline on all calls, one for each load."""
        return [one for one in self.comparisons if one.baseline == baseline and not one.kind]
