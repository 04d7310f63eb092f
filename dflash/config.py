"""The settings, validated. config/README.md describes each key.

A default may change: an experiment with stored work keeps its own (see planning/defaults.py).
"""

import re
import shlex
from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    ValidationInfo,
    create_model,
    field_validator,
    model_validator,
)

from dflash.catalog.engines import ENGINES, VLLM, engines_with
from dflash.catalog.heads import HEADS

Auto = Literal["auto"]


def _one_of(*names: str) -> GetPydanticSchema:
    """A `Literal` whose values come from a table."""
    return GetPydanticSchema(lambda _, handler: handler(Literal[names]))


Texts = Annotated[list[str], BeforeValidator(lambda one: [one] if isinstance(one, str) else one)]
# Every size has an upper limit, far above real use. config/README.md lists them.
MOST_TOKENS, MOST_PROMPTS, MOST_COUNT = 2**22, 10**8, 10**9
AUTO_WINDOW = 512  # the longest that `sliding_window: auto` gives: see docs/recipes.md
Tokens = Annotated[int, Field(gt=0, le=MOST_TOKENS)]
ReplyTokens = Annotated[int, Field(ge=2, le=MOST_TOKENS)]
Count = Annotated[int, Field(gt=0, le=MOST_COUNT)]
Few = Annotated[int, Field(gt=0, le=4096)]
FewOrNone = Annotated[int, Field(ge=0, le=4096)]
Several = Annotated[int, Field(gt=0, le=256)]
Seed = Annotated[int, Field(ge=0, lt=2**64)]
Seconds = Annotated[float, Field(gt=0, le=10**7)]
Tiled = Annotated[Tokens, Field(multiple_of=128)]  # flex attention works in tiles of 128
AGE = re.compile(r"(\d{1,5}) ?([hdw])")

# transformers takes these for itself, so they can be no template variables.
RESERVED_VARIABLES = frozenset(
    {"self", "conversation", "conversations", "messages", "tools", "chat_template", "tokenize"}
    | {"add_generation_prompt", "continue_final_message", "padding", "truncation", "max_length"}
    | {"return_tensors", "return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs"}
)


def _words(value: Any) -> Any:
    """Split a string into words as a shell does. A list of words stays as it is."""
    return shlex.split(value) if isinstance(value, str) else value


def _plain_url(url: str) -> str:
    if url and not re.fullmatch(r"https?://[^\s@?#/]+(/[^\s@?#]*)?", url):
        raise ValueError(
            "should look like http://localhost:8000/v1, without a password or a query: "
            "a key goes in the environment, as DFLASH_API_KEY"
        )
    return url


def _age_or_date(value: Any) -> str:
    if (text := str(value or "").strip()) and not AGE.fullmatch(text):
        try:
            datetime.fromisoformat(text)
        except ValueError:
            raise ValueError("should be a date, as 2026-03-01, or an age, as 14d or 12h") from None
    return text


def _ascending(numbers: list[int]) -> list[int]:
    return sorted(set(numbers))


Words = Annotated[list[str], BeforeValidator(_words)]
Url = Annotated[str, AfterValidator(_plain_url)]
Counts = Annotated[
    list[Few],
    Field(min_length=1, max_length=128),
    BeforeValidator(lambda one: [one] if isinstance(one, int) else one),
    AfterValidator(_ascending),
]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False, serialize_by_alias=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _as_meant(cls, value: Any, info: ValidationInfo) -> Any:
        """Read `1e4` as a number in an integer field, and refuse a boolean where none belongs.

        YAML reads `1e4` as text, and `yes` as true, which would pass for 1.
        """
        kind = cls.model_fields[str(info.field_name)].annotation
        is_power = isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d\d?", value)
        if is_power and re.search(r"\bint\b", str(kind)):
            return float(value)
        if isinstance(value, bool) and bool not in (kind, *get_args(kind)):
            raise ValueError(
                "should not be true or false (YAML reads yes, no, on and off as those)"
            )
        return value


class TargetConfig(Section):
    model: str = Field(min_length=1)
    revision: str = "main"
    adapter: str = ""
    engine: Annotated[str, _one_of("auto", *engines_with("writes"))] = "auto"
    tensor_parallel: Auto | Several = "auto"
    thinking: bool = False
    trust_remote_code: bool = False
    allow_unserved: bool = False
    chat_template: str = ""
    template_variables: dict[str, JsonValue] = {}
    mm_processor_kwargs: dict[str, JsonValue] = {}

    @property
    def variables(self) -> dict[str, JsonValue]:
        """The variables that the chat template is given, `enable_thinking` among them."""
        return {"enable_thinking": self.thinking, **self.template_variables}

    @field_validator("template_variables")
    @classmethod
    def _not_reserved(cls, variables: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if taken := sorted(RESERVED_VARIABLES & variables.keys()):
            raise ValueError(f"{taken[0]} is set for each conversation: leave it out")
        return variables


class HubData(Section):
    hub: str = Field(min_length=1)
    split: str = "train"
    subset: str = ""
    revision: str = "main"


Sources = Annotated[
    list[str | HubData], BeforeValidator(lambda one: [one] if isinstance(one, str | dict) else one)
]
Column = Literal[
    "messages",
    "prompt",
    "input",
    "response",
    "reasoning",
    "system",
    "tools",
    "text",
    "history",
    "variables",
    "media",
    "session",
    "time",
    "role",
    "content",
]


class SamplingConfig(Section):
    """How replies are sampled. `auto` is as each request says, or else as the target does."""

    temperature: Auto | NonNegativeFloat = "auto"
    top_p: Auto | Annotated[float, Field(gt=0, le=1)] = "auto"
    top_k: Auto | Annotated[int, Field(ge=0, le=MOST_COUNT)] = "auto"
    max_new_tokens: Auto | ReplyTokens = "auto"
    default_temperature: Auto | NonNegativeFloat = "auto"  # these two hold where neither says
    default_new_tokens: ReplyTokens = 256
    schemas: bool = True

    @property
    def follows_requests(self) -> bool:
        """Whether anything is left to the logged requests."""
        settings = self.temperature, self.top_p, self.top_k, self.max_new_tokens
        return self.schemas or "auto" in settings

    @property
    def fixed_temperature(self) -> float:
        """The temperature that the config sets for every reply, or else 0."""
        return 0.0 if self.temperature == "auto" else self.temperature

    @property
    def usual_new_tokens(self) -> int:
        """The limit of a reply whose request states none."""
        return self.default_new_tokens if self.max_new_tokens == "auto" else self.max_new_tokens


class DataConfig(SamplingConfig):
    default_temperature: NonNegativeFloat = 0.0
    sources: Sources = []
    columns: dict[
        Column, Annotated[str, BeforeValidator(lambda name: "none" if name is None else name)]
    ] = {}
    roles: dict[
        str, Literal["system", "user", "assistant", "tool", "call", "reasoning", "none"]
    ] = {}
    documents: str = ""
    self_prompts: int = Field(default=0, ge=0, le=MOST_PROMPTS)
    openers: Texts = Field(default=[""], min_length=1)
    self_prompt_tokens: Tokens = 64
    replies: Literal["generate", "keep"] = "generate"
    max_length: Auto | Annotated[int, Field(ge=8, le=MOST_TOKENS)] = "auto"
    validation_fraction: float = Field(default=0.02, gt=0, lt=1)
    max_dropped_fraction: float = Field(default=0.5, ge=0, le=1)
    since: Annotated[str, BeforeValidator(_age_or_date)] = ""
    join_calls: bool = True
    images: bool = True
    image_folders: Texts = []
    fetch_images: bool = False
    max_copies: Count | None = None
    max_rows: Count | None = None
    share: float = Field(default=1.0, gt=0, le=1)
    seed: Seed = 0

    @property
    def longest(self) -> int:
        """The most tokens of a document. `Config.data_for` gives `auto` its number."""
        return MOST_TOKENS if self.max_length == "auto" else self.max_length

    @property
    def own_prompts(self) -> int:
        """The number of prompts that the target is asked to write: `share` of `self_prompts`."""
        return max(round(self.share * self.self_prompts), min(self.self_prompts, 1))


class ServerConfig(Section):
    url: str | list[str] = ""  # one server, or replicas
    model: str = ""
    concurrency: int = Field(default=64, ge=1, le=4096)
    timeout_seconds: Seconds = 600.0
    retries: FewOrNone = 8

    @property
    def urls(self) -> list[str]:
        return self.url if isinstance(self.url, list) else [self.url] * bool(self.url)

    @field_validator("url")
    @classmethod
    def _plain(cls, url: str | list[str]) -> str | list[str]:
        return [_plain_url(one) for one in url if one] if isinstance(url, list) else _plain_url(url)

    @model_validator(mode="after")
    def _few_enough_threads(self) -> Self:
        if self.concurrency * len(self.urls) > 8192:
            raise ValueError("has over 8,192 requests in flight in all: lower concurrency")
        return self


class CaptureConfig(Section):
    engine: Annotated[str, _one_of("auto", *engines_with("captures"))] = "auto"
    fp8: bool = False


class DrafterConfig(Section):
    init: str = ""
    architecture: Annotated[str, _one_of(*HEADS)] = "dflash"
    layers: int = Field(default=5, gt=0, le=128)
    block_size: int = Field(default=16, ge=2, le=128)
    target_layers: (
        Auto | Annotated[list[FewOrNone], Field(min_length=1), AfterValidator(_ascending)]
    ) = "auto"
    mask_token_id: Auto | NonNegativeInt = "auto"
    intermediate_size: Auto | Annotated[int, Field(gt=0, le=2**18)] = "auto"
    heads: Auto | Several = "auto"
    kv_heads: Auto | Several = "auto"
    head_dim: Auto | Annotated[int, Field(ge=16, le=256, multiple_of=16)] = "auto"
    sliding_window: Auto | Annotated[int, Field(ge=0, le=MOST_TOKENS)] = "auto"
    full_layers: list[NonNegativeInt] = []
    causal: bool = False

    @model_validator(mode="after")
    def _layers_exist(self) -> Self:
        if self.full_layers and not (self.sliding_window and max(self.full_layers) < self.layers):
            raise ValueError(
                "full_layers are exceptions to sliding_window: set that, and name layers from 0 "
                f"to {self.layers - 1}"
            )
        return self


class TrainConfig(Section):
    recipe: Literal["fast", "faster", "muon", "paper"] = "fast"
    steps: int = Field(default=1000, ge=0, le=10**8)
    epochs: Annotated[float, Field(gt=0, le=10**6)] | None = None
    lr: Auto | PositiveFloat = "auto"
    lr_share: Auto | Annotated[float, Field(gt=0, le=1)] = "auto"
    rows_per_step: Annotated[int, Field(gt=0, le=65536)] = 1
    row_tokens: Tiled = 12288
    row_slots: Tiled = 32768
    fp8: Auto | bool = "auto"
    recompute: bool = False
    compile: Auto | bool = "auto"
    log_every: Count = 10
    validate_every: Count = 100
    validation_rows: Count = 4
    checkpoint_every: Count = 100
    keep_checkpoints: int = Field(default=2, ge=2, le=MOST_COUNT)
    resume_on_other_text: bool = False
    tracker: Literal["none", "wandb", "mlflow"] = "none"


class ExportConfig(Section):
    license: str = Field(default="auto", pattern=r"^[\w.+-]+$")


class TopologyConfig(Section):
    mode: Literal["auto", "cached", "streaming"] = "auto"
    targets: Auto | Several = "auto"
    drafters: Auto | Several = "auto"
    gpus: Auto | Annotated[int, Field(ge=0, le=256)] = "auto"
    nodes: Few = 1
    node_command: str = ""
    spool_dir: str = ""
    spool_gib: float = Field(default=8.0, gt=0, le=10**6)
    restarts: FewOrNone = 2
    stall_seconds: Seconds = 600.0

    @field_validator("node_command")
    @classmethod
    def _splits_into_words(cls, command: str) -> str:
        return command if shlex.split(command) else ""


class EvaluateConfig(SamplingConfig):
    sources: Sources = Field(default=["bundled"])
    max_prompts: Count = 200
    held_out: int = Field(default=0, ge=0, le=10**6)
    replies: Literal["generate", "keep"] = "generate"
    default_new_tokens: ReplyTokens = 128
    timed_prompts: int = Field(default=2, ge=0, le=MOST_COUNT)
    show_own_prompts: bool = False


class EngineConfig(Section):
    command: Words = []
    args: Words = []
    model: str = ""


class EnginesConfig(Section):
    """An `EngineConfig` for each engine that is a program."""

    def named(self, name: str) -> EngineConfig:
        return getattr(self, name.replace(".", "_"), EngineConfig())


if not TYPE_CHECKING:
    EnginesConfig = create_model(
        "EnginesConfig",
        __base__=EnginesConfig,
        **{
            name.replace(".", "_"): (EngineConfig, Field(EngineConfig(), alias=name))
            for name in engines_with("is_program")
        },
    )


class BaselineConfig(Section):
    """A way to draft that ours is to beat. Other keys go into vLLM's --speculative-config."""

    model_config = ConfigDict(extra="allow")
    method: str = ""
    model: str = ""
    num_speculative_tokens: Few | None = None

    @model_validator(mode="before")
    @classmethod
    def _by_name(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return {"method" if value in ("plain", "ngram", "suffix", "mtp") else "model": value}

    @model_validator(mode="after")
    def _is_named(self) -> Self:
        if not (self.method or self.model):
            raise ValueError("should have a method or a model")
        return self


class BenchConfig(Section):
    engine: Annotated[str, _one_of("none", "auto", *engines_with("serves"))] = "none"
    concurrency: Auto | Counts = "auto"
    draft_lengths: Auto | Counts = "auto"
    prompts: Auto | Annotated[int, Field(gt=0, le=65536)] = "auto"
    baselines: Annotated[
        list[Annotated[Auto | BaselineConfig, Field(union_mode="left_to_right")]],
        BeforeValidator(lambda one: one if isinstance(one, list) else [one]),
        Field(max_length=32),
    ] = ["auto"]
    max_servers: Several = 8
    url: Url = ""
    plain_url: Url = ""

    @property
    def wanted(self) -> bool:
        return self.engine != "none" or bool(self.url)

    @property
    def launcher(self) -> str:
        """The engine that the workflow is to start, if any."""
        if self.url or self.engine == "none":
            return ""
        return VLLM if self.engine == "auto" else self.engine

    @property
    def named_baselines(self) -> list[BaselineConfig]:
        return [one for one in self.baselines if one != "auto"]

    @property
    def reads_gguf(self) -> bool:
        return bool(self.launcher) and ENGINES[self.launcher].reads_gguf

    @model_validator(mode="after")
    def _servers_are_named(self) -> Self:
        if self.plain_url and not self.url:
            raise ValueError(
                "plain_url is only the baseline: set url to the server with the drafter"
            )
        if self.url and self.url == self.plain_url:
            raise ValueError("plain_url must be a second server, without the drafter")
        if self.launcher and not (kind := ENGINES[self.launcher]).is_program:
            raise ValueError(
                f"the workflow does not start {kind.title}: start it as the model card says, and "
                "set url and plain_url"
            )
        return self


class FollowConfig(Section):
    min_calls: Annotated[int, Field(ge=8, le=MOST_COUNT)] = 2000
    on_promote: str = Field(default="", exclude=True)  # it may hold a secret, so no file gets it
    keep_gib: float = Field(default=100.0, gt=0, le=10**6)
    epochs: float = Field(default=4.0, gt=0, le=10**6)
    old_share: float = Field(default=3.0, ge=0, le=10**6)
    poll_seconds: Seconds = 60.0


class Config(Section):
    name: str
    seed: Seed = 0
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    target: TargetConfig
    data: DataConfig = DataConfig()
    server: ServerConfig = ServerConfig()
    capture: CaptureConfig = CaptureConfig()
    drafter: DrafterConfig = DrafterConfig()
    train: TrainConfig = TrainConfig()
    topology: TopologyConfig = TopologyConfig()
    export: ExportConfig = ExportConfig()
    evaluate: EvaluateConfig = EvaluateConfig()
    engines: EnginesConfig = EnginesConfig()
    bench: BenchConfig = BenchConfig()
    follow: FollowConfig = FollowConfig()
    sweep: dict[str, JsonValue] = {}  # see planning/sweep.py

    @property
    def window(self) -> int:
        """The most tokens before a reply that the drafter needs, or 0 if it needs whole documents.

        So does a window of over half a row, beside which little of a reply would fit.
        """
        window = self.drafter.sliding_window
        if self.drafter.full_layers:
            return 0
        return AUTO_WINDOW if window == "auto" else window * (2 * window <= self.train.row_tokens)

    @property
    def length_problem(self) -> str:
        """Why data.max_length cannot be had with this drafter. Empty if it can."""
        length, rows = self.data.max_length, self.train.row_tokens
        if length == "auto" or length <= rows or self.window:
            return ""
        return (
            f"a whole conversation (data.max_length: {length}) must fit in a row "
            f"(train.row_tokens: {rows}), unless every layer has a window of at most half a row: "
            "lower the first, raise the second, or set drafter.sliding_window"
        )

    def data_for(self, context: int) -> DataConfig:
        """The data settings for a target that reads `context` tokens, with a number for the length.

        `auto` is that context, or less if a whole document must fit in a row.
        """
        most = context if self.window else min(context, self.train.row_tokens)
        return self.data.model_copy(update={"max_length": min(self.data.longest, most)})

    def changed(self, **sections: dict[str, Any]) -> Self:
        """A copy of the config with these keys of each section replaced, without validation."""
        update = {
            name: getattr(self, name).model_copy(update=own) for name, own in sections.items()
        }
        return self.model_copy(update=update)

    @field_validator("name")
    @classmethod
    def _folder_name(cls, name: str) -> str:
        plain = name[:1].isalnum() and all(c.isalnum() or c in "._-" for c in name)
        if not plain or name.lower() in ("cache", "index.html", "readme.md"):
            raise ValueError(
                "it names a folder in results/: start with a letter or digit, go on with those "
                "or . _ -, and avoid 'cache', 'index.html' and 'README.md'"
            )
        return name

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        data = self.data
        if not self.train.steps and not self.drafter.init:
            raise ValueError("train.steps is 0: raise it, or set drafter.init to a trained drafter")
        if not self.train.steps and self.train.epochs:
            raise ValueError("train.steps is 0, and train.epochs is set: leave one of them out")
        if self.train.steps and not data.sources and not data.self_prompts:
            raise ValueError("there is no data: set data.sources, or data.self_prompts above 0")
        if self.target.adapter and self.server.url and not self.server.model:
            raise ValueError(
                "with target.adapter, set server.model to the adapter's name on the server: "
                "a request for target.model would get the base's reply"
            )
        if problem := self.length_problem:
            raise ValueError(problem)
        return self


def flat(config: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten a config's sections into one dict with dotted keys."""
    settings: dict[str, Any] = {}
    for name, section in config.items():
        pairs = section.items() if isinstance(section, dict) else [("", section)]
        settings |= {f"{name}.{key}".rstrip("."): value for key, value in pairs}
    return settings
