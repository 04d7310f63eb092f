"""dflash-workflow estimate: price a run before it starts, without fetching any weights."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import psutil
from huggingface_hub.utils import disable_progress_bars
from tabulate import tabulate

from dflash.commands.folder import experiments
from dflash.data.conversations import ConversationParser
from dflash.data.documents import to_documents
from dflash.data.files import read_examples
from dflash.data.reader import Tally, read_conversations
from dflash.data.template import Template
from dflash.errors import UserError
from dflash.planning.cost import GPUS, Cost, Device, Model, Text, count_steps, mean_reply, processor
from dflash.planning.experiment import Experiment
from dflash.planning.overlays import read_config
from dflash.planning.records import GenerateRecord, WarmupRecord
from dflash.planning.resolve import plan_experiment
from dflash.sources import Source, config_file, model_folder
from dflash.system import machine
from dflash.system.progress import duration
from dflash.target.spec import read_config as read_target_config
from dflash.target.spec import shape_of

SAMPLED = 200  # examples of each source
MANY_PASSES = 10
CHAIN = ("validate", "warmup", "prepare", "generate", "capture", "train")


def estimate(overlays: list[Path], gpu: str | None, as_json: bool) -> None:
    experiments()  # it says so if this is no working folder
    disable_progress_bars()
    config = read_config([Path("config/config.yaml"), *overlays])
    if gpu and config.topology.gpus in ("auto", 0):
        config = config.changed(topology={"gpus": max(1, len(machine.visible_gpus()))})
    experiment = plan_experiment(config)
    if problem := experiment.unresolved.get("target"):
        raise UserError(f"{problem} To be priced, a folder needs no weights: only the small files.")
    if problem := experiment.unresolved.get("data"):
        raise UserError(problem)
    name, device = find_device(experiment, gpu)
    settings = config.target
    folder = config_file(settings.model, experiment.revision).parent
    shape = shape_of(read_target_config(folder, settings.trust_remote_code))
    warmup = None if gpu else WarmupRecord.load(experiment.paths.record("warmup"))
    model = Model(
        experiment, shape, device, guess_text(experiment), warmup.rates if warmup else None
    )
    costs, train = remaining(model), experiment.config.train
    trained = count_steps(experiment.config, model.text) * train.rows_per_step * train.row_tokens
    figures: dict[str, Any] = {
        "version": 1,
        "device": name,
        "gpus": experiment.gpus * config.topology.nodes,
        "rates": "measured by warmup" if warmup else "modelled",
        **{key: _total(costs, key) for key in ("hours", "gpu_hours", "disk_gib")},
        "tokens": {
            "corpus": round(model.text.tokens),
            "generated": round(model.text.written),
            "trained": trained,
        },
        "epochs": trained / max(model.text.tokens, 1),
        "stages": {stage: asdict(cost) for stage, cost in costs.items()},
    }
    figures["savings"] = _savings(model, figures["epochs"])
    print(json.dumps(figures, indent=2) if as_json else _table(config.name, figures, device))


def find_device(experiment: Experiment, gpu: str | None) -> tuple[str, Device]:
    if not experiment.gpus:
        gib = psutil.virtual_memory().total / 2**30
        return machine.device_name(0), processor(machine.cores(), experiment.dtype, gib)
    words = re.findall(r"\w+", machine.device_name(1).lower())
    name = gpu or next((card for card in GPUS if card in words), "h100")
    return name.upper(), GPUS[name]


def remaining(model: Model) -> dict[str, Cost]:
    """Finished stages cost nothing, and nor do those that only a finished one needs."""
    paths = model.experiment.paths
    done = {stage for stage in paths.keys if paths.record(stage).exists()}
    done |= {*CHAIN} if "train" in done else {"prepare"} if "generate" in done else set()
    return {s: Cost(cached=True) if s in done else cost for s, cost in model.costs().items()}


def guess_text(experiment: Experiment) -> Text:
    data = experiment.config.data
    if generated := GenerateRecord.load(experiment.paths.record("generate")):
        return Text(generated.conversations, generated.tokens, 0)
    reply, documents, given, replies = mean_reply(data.max_new_tokens), 0.0, 0.0, 0.0
    if experiment.sources:
        settings = experiment.config.target
        template = Template.load(
            model_folder(settings.model, experiment.revision, weights=False), settings
        )
        for source in experiment.sources:
            kept, tokens, turns = _sample(experiment, template, source)
            documents, given, replies = documents + kept, given + tokens, replies + turns
    share = min(1, data.max_rows / documents) if data.max_rows and documents else 1
    given, written = share * given, share * replies * reply * (data.replies == "generate")
    written = min(written, max(0, share * documents * data.max_length - given))
    own = data.self_prompts * min(0.6 * data.self_prompt_tokens + reply, data.max_length)
    framing = 30 * data.self_prompts  # a template's tokens around a prompt
    return Text(
        share * documents + data.self_prompts, given + written + own + framing, written + own
    )


def _sample(experiment: Experiment, template: Template, source: Source) -> Iterator[float]:
    """Its conversations, their tokens and their replies: from the first few of its first file."""
    data, path, tally = experiment.config.data, next(source.files()), Tally(quiet=True)
    parser = ConversationParser(data.columns, data.roles, data.replies == "keep")

    def sizes(conversation: Any) -> tuple[int, int, int]:
        documents = to_documents(template, data, conversation)
        return 1, sum(len(one.tokens) for one in documents), len(conversation.reply_turns())

    found = list(itertools.islice(read_conversations(path, sizes, tally, parser), SAMPLED))
    examples = max(tally.read, sum(1 for _ in read_examples(path, parser.columns.names)))
    scale = len(source.paths) * examples / tally.read
    return (scale * sum(one[index] for one in found) for index in range(3))


def _savings(model: Model, epochs: float) -> list[dict[str, Any]]:
    """The two changes that would save most."""
    config = model.experiment.config
    changes: list[tuple[bool, str, dict[str, Any]]] = [
        (
            config.target.engine == "builtin",
            "Let vLLM run the target: `target: {engine: auto}`",
            {"target": {"engine": "auto"}},
        ),
        (
            model.experiment.streams,
            "Let warmup split the GPUs: `topology: {targets: auto, drafters: auto}`",
            {"topology": {"targets": "auto", "drafters": "auto"}},
        ),
        (
            config.train.recipe == "fast" and model.device.flops > GPUS["a100"].flops,
            "Train in FP8: `train: {fp8: true}`",
            {"train": {"fp8": True}},
        ),
        (
            epochs > MANY_PASSES,
            f"Make {MANY_PASSES} passes and not {epochs:.0f}: `train: {{epochs: {MANY_PASSES}}}`",
            {"train": {"epochs": MANY_PASSES}},
        ),
    ]
    modelled, found = replace(model, measured=None), list[dict[str, Any]]()
    before = remaining(modelled)
    for text, change in ((text, change) for applies, text, change in changes if applies):
        changed = model.experiment.model_copy(update={"config": config.changed(**change)})
        after = remaining(replace(modelled, experiment=changed))
        saved = {key: _total(before, key) - _total(after, key) for key in ("hours", "gpu_hours")}
        if saved["hours"] > 0.03 * _total(before, "hours"):
            found.append({"change": text, **saved})
    return sorted(found, key=lambda one: -one["hours"])[:2]


def _total(costs: dict[str, Cost], key: str) -> float:
    return sum(getattr(cost, key) for cost in costs.values())


def _table(name: str, figures: dict[str, Any], device: Device) -> str:
    rows = [
        [stage, "cached"]
        if cost.get("cached")
        else [
            stage,
            duration(3600 * cost["hours"]),
            cost["gpu_hours"],
            cost["disk_gib"],
            cost.get("peak_gib") or None,
        ]
        for stage, cost in [*figures["stages"].items(), ("total", figures)]
    ]
    tokens, count = figures["tokens"], f"{figures['gpus']} x " * device.is_gpu
    peak = max(cost["peak_gib"] for cost in figures["stages"].values())
    lines = [
        f"{name}, on {count}{figures['device']}: an estimate, with rates {figures['rates']}.\n",
        tabulate(rows, ["stage", "time", "GPU-hours", "disk, GiB", "peak, GiB"], floatfmt=",.1f"),
        f"\nThe corpus has {tokens['corpus']:,} tokens, of which {tokens['generated']:,} are still "
        f"to be written. Training makes {figures['epochs']:.1f} passes over it.",
        *[f"It may not fit: a device has {device.gib:.0f} GiB."] * (peak > device.gib),
        *(
            f"{one['change']}. It saves {duration(3600 * one['hours'])}."
            for one in figures["savings"]
        ),
    ]
    return "\n".join(lines)
