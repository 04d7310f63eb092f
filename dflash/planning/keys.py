"""Each stage's cache key, as a pure function of resolved settings and of hashes.

A key hashes the settings that change a stage's result, the content of its inputs, and the key of
the stage before. A costly stage's key holds no code, device count or host, and is the same in every
release. The other stages are cheap, so new code or new tools also run them again.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from dflash.catalog.engines import VLLM
from dflash.config import MOST_TOKENS
from dflash.drafter.recipe import choose_schedule
from dflash.planning.experiment import Experiment
from dflash.planning.hashes import short_hash
from dflash.planning.records import TOKENIZATION_VERSION

SHARD_FORMAT = 1  # raised only if shards that exist can no longer serve

# Every setting of a costly key, with the value at which a key leaves it out. These are the keys'
# format, not defaults: never change one. Give a new setting the value that means "as before".
PREPARE: dict[str, Any] = {
    "columns": {},
    "roles": {},
    "replies": "generate",
    "max_length": 3072,
    "validation_fraction": 0.02,
    "seed": 0,
    "max_copies": None,
    "max_rows": None,
    "share": 1.0,
    "join_calls": False,
    "images": True,
    "image_folders": [],
    "fetch_images": False,
}
GENERATE = PREPARE | {
    "self_prompts": 0,
    "openers": [""],
    "self_prompt_tokens": 64,
    "max_new_tokens": 256,
    "temperature": 0.0,
    "top_p": 1.0,
    "top_k": 0,
    "schemas": False,
    "default_temperature": 0.0,
    "default_new_tokens": 256,
}
DEFAULT_OF = {"temperature": "default_temperature", "max_new_tokens": "default_new_tokens"}
CAPTURE = {"fp8": False}
# Of `drafter`: those that drafter.init's own shape fills in, and the rest.
SHAPE = {
    "init": "",
    "architecture": "dflash",
    "layers": 5,
    "block_size": 16,
    "target_layers": "auto",
}
DRAFTER: dict[str, Any] = {
    **SHAPE,
    **dict.fromkeys(
        ("mask_token_id", "intermediate_size", "heads", "kv_heads", "head_dim"), "auto"
    ),
    "sliding_window": 0,
    "full_layers": [],
    "causal": False,
}
ROWS = {"recipe": "fast", "row_tokens": 12288, "row_slots": 32768, "fp8": False}
STEP = ROWS | {"rows_per_step": 1}
LENGTH = {"steps": 1000, "epochs": None}
# With the settings that the keys hold in another form, by dotted key.
KEYED: dict[str, Any] = {
    **{f"data.{key}": value for key, value in GENERATE.items()},
    **{f"capture.{key}": value for key, value in CAPTURE.items()},
    **{f"drafter.{key}": value for key, value in DRAFTER.items()},
    **{f"train.{key}": value for key, value in (STEP | LENGTH).items()},
    "seed": 0,
    "dtype": "auto",
    "target.thinking": False,
    "target.template_variables": {},
    "target.mm_processor_kwargs": {},
    "data.max_dropped_fraction": 0.5,
    "evaluate.held_out": 0,
    "train.lr": "auto",
    "train.lr_share": "auto",
}
ENGINE_SETTINGS = {"engine", "tensor_parallel"}


@dataclass(frozen=True)
class InputHashes:
    """The content hashes of the inputs that a config names."""

    sources: list[str]
    evaluation_sources: Mapping[str, str]  # by name
    template: str  # the text of target.chat_template
    named_templates: Mapping[str, str]  # of a local target
    programs: Mapping[str, list[str]]  # by engine, the files that its settings name
    documents: str = ""  # the file of data.documents
    holds_adapter: bool = False  # in the target's folder, which validate refuses


@dataclass(frozen=True)
class Tools:
    """The software and the device that will do the work."""

    code: Mapping[str, str]  # by stage, a hash of all of ours that it runs
    libraries: Mapping[str, str]  # the versions of those that compute
    device: str
    installed: list[str]  # every package and its version


def cache_keys(experiment: Experiment, inputs: InputHashes, tools: Tools) -> dict[str, str]:
    config, keys = experiment.config, costly_keys(experiment, inputs)
    target, compute = _target(experiment), [tools.libraries, tools.device]

    def cheap(stage: str, *parts: Any) -> str:
        return short_hash(tools.code[stage], *parts)

    def program(engine: str) -> list[Any]:
        return [config.engines.named(engine).model_dump(), inputs.programs.get(engine)]

    engines = config.model_dump(include={"target": ENGINE_SETTINGS, "capture": ENGINE_SETTINGS})
    rows = config.train.model_dump(include={*ROWS, "recompute"})
    shape = asdict(experiment.start.spec) if experiment.start else _drafter(experiment)
    shapes = shape, rows, config.data.max_length, experiment.dtype
    warmup = cheap("warmup", compute, target, shapes, experiment.compiles, engines, program(VLLM))

    prompts = _unresolved(experiment, "evaluate") or inputs.evaluation_sources
    scored = config.evaluate.model_dump(exclude={"sources"})
    evaluate = cheap("evaluate", keys["train"], compute, prompts, scored)
    exported = config.target.model_dump(exclude=ENGINE_SETTINGS), config.export.model_dump()
    export = cheap("export", keys["train"], exported)
    serving = config.bench.wanted and [
        config.bench.model_dump(),
        config.target.tensor_parallel,
        program(config.bench.launcher),
    ]
    bench = cheap("bench", evaluate, export, serving, experiment.gpus > 0)
    point = experiment.point and experiment.point.model_dump()
    report = cheap("report", evaluate, export, serving and bench, point)

    checked = [
        config.model_dump(include={"target", "server", "topology"}),
        [experiment.gpus, config.train.tracker, config.evaluate.max_new_tokens],
        [_unresolved(experiment, section) for section in experiment.unresolved],
        [inputs.holds_adapter, experiment.start.overrides if experiment.start else []],
    ]
    validate = cheap(
        "validate", warmup, keys["capture"], checked, prompts, serving, tools.installed
    )

    converted = ["gguf"] * config.bench.reads_gguf + ["merged"] * bool(config.target.adapter)
    return {
        "validate": validate,
        "warmup": warmup,
        **keys,
        **dict.fromkeys(converted, short_hash(target, experiment.dtype)),
        "export": export,
        "evaluate": evaluate,
        "bench": bench,
        "report": report,
    }


def costly_keys(experiment: Experiment, inputs: InputHashes) -> dict[str, str]:
    """The keys of prepare, generate, capture and train."""
    config, data = experiment.config, experiment.config.data_for(MOST_TOKENS)
    template = inputs.template, config.target.template_variables
    settings = _held(data, PREPARE) | ({"template": template} if any(template) else {})
    if experiment.since is not None:
        settings["since"] = experiment.since
    if inputs.documents:
        settings["documents"] = inputs.documents
    if data.follows_requests:
        settings["requests"] = True
    if config.evaluate.held_out:
        settings["held_out"] = config.evaluate.held_out
    sources = _unresolved(experiment, "data") or inputs.sources
    tokenized = [experiment.reading, inputs.named_templates] * bool(experiment.reading)
    prepare = short_hash(_target(experiment), config.target.thinking, sources, settings, *tokenized)
    writing = _held(data, GENERATE)
    for given, default in DEFAULT_OF.items():
        if getattr(data, given) != "auto":
            writing.pop(default, None)
    generate = short_hash(prepare, experiment.text_writer, writing)
    states, window = _states(experiment, generate), experiment.stored_window
    length = "epochs" if config.train.epochs else "steps"
    steps = _held(config.train, STEP | {length: LENGTH[length]})
    schedule = steps, choose_schedule(config).recipe.lr
    return {
        "prepare": short_hash(prepare, data.max_dropped_fraction),  # it can only stop a run
        "generate": generate,
        "capture": short_hash(states, window) if window else states,
        "train": short_hash(states, config.seed, _drafter(experiment), schedule),
    }


def reading_of(experiment: Experiment, template: str) -> str:
    """A hash of all that decides what prepare makes of one example. `template` is its text."""
    data, target = experiment.data, experiment.config.target
    settings = data.model_dump(include={*PREPARE} - {"max_copies", "max_rows", "share"})
    rendering = experiment.weights, template, target.variables
    return short_hash(TOKENIZATION_VERSION, rendering, settings, data.follows_requests)


def run_of_any_length(experiment: Experiment) -> str:
    """Train's key, without the number of steps."""
    config, states = experiment.config, _states(experiment, experiment.keys["generate"])
    step, lr = _held(config.train, STEP), choose_schedule(config).recipe.lr
    return short_hash(states, config.seed, _drafter(experiment), step, lr)


def _states(experiment: Experiment, generate: str) -> str:
    """The identity of the hidden states, whichever of them are stored."""
    config = experiment.config
    storing = _held(config.capture, CAPTURE)
    storing |= {"dtype": experiment.dtype} if config.server.url else {}
    return short_hash(generate, config.drafter.target_layers, storing, SHARD_FORMAT)


def _target(experiment: Experiment) -> tuple[str, Any]:
    return experiment.weights, _unresolved(experiment, "target")


def _drafter(experiment: Experiment) -> dict[str, Any]:
    if start := experiment.start:
        own = DRAFTER if start.is_given_a_window else SHAPE
        return _held(experiment.config.drafter, own) | {"init": start.revision}
    return _held(experiment.config.drafter, DRAFTER)


def _unresolved(experiment: Experiment, section: str) -> Any:
    """A section's settings, to stand in a key for what the hub did not give. Otherwise empty."""
    is_missing = section in experiment.unresolved
    return experiment.config.model_dump(include={section}) if is_missing else ""


def _held(section: Any, left_out: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a section that a key holds."""
    values = section.model_dump(include={*left_out})
    return {key: value for key, value in values.items() if value != left_out[key]}
