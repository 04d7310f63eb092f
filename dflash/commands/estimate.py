"""dflash-workflow estimate: price a run before it starts, without fetching any weights."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import psutil
from huggingface_hub.utils import disable_progress_bars
from tabulate import tabulate

from dflash.catalog.engines import BUILTIN
from dflash.catalog.gpus import gpu_named
from dflash.catalog.stages import STAGES
from dflash.checks.data import has_images
from dflash.checks.fit import fit_problems, serving_problems
from dflash.commands.budget import print_plan
from dflash.commands.folder import experiments
from dflash.commands.guess import NO_TEXT, guess_text
from dflash.errors import UserError
from dflash.planning.budget import MOST_PASSES
from dflash.planning.cost import Cost, Device, Model, Text, card, count_steps, processor
from dflash.planning.engines import GIB, choose_engines
from dflash.planning.estimate import free_disk
from dflash.planning.experiment import Experiment
from dflash.planning.overlays import read_config
from dflash.planning.records import WarmupRecord
from dflash.planning.resume import plan_run
from dflash.reporting.data import counted
from dflash.sources import config_file
from dflash.system import machine
from dflash.system.progress import duration
from dflash.target.spec import read_config as read_target_config
from dflash.target.spec import shape_of


def estimate(overlays: list[Path], gpu: str | None, budget: float | None, as_json: bool) -> None:
    name, model = model_without_text(overlays, gpu)
    experiment, context = model.experiment, model.target.max_positions
    config, images = experiment.config, choose_engines(experiment.config, model.fit).images
    if budget is not None:
        return print_plan(budget, name, model, images, as_json)
    guess = guess_text(experiment, context, images)
    if not (text := guess.text).kept and config.train.steps:
        raise UserError(guess.refusal or NO_TEXT)
    warmup = None if gpu else WarmupRecord.load(experiment.paths.record("warmup"))
    model = replace(model, text=text, measured=warmup.rates if warmup else None)
    costs, train = remaining(model), experiment.config.train
    total = Cost.total(costs)
    trained = count_steps(experiment.config, text) * train.rows_per_step * train.row_tokens
    figures: dict[str, Any] = {
        "version": 1,
        "device": name,
        "gpus": experiment.gpus * config.topology.nodes,
        "rates": "measured by warmup" if warmup else "modelled",
        **{key: getattr(total, key) for key in ("hours", "gpu_hours", "disk_gib", "peak_gib")},
        "tokens": {
            "corpus": round(text.tokens),
            "generated": round(text.written - text.reused_replies),
            "shared": round(text.tokens - text.read),
            "stored": round(text.kept),
            "trained": trained,
        },
        "epochs": trained / max(text.kept, 1),
        "examples": guess.tally.read,
        "dropped": dict(+guess.tally.dropped),
        "left_out": guess.left_out,
        "refused": guess.refusal or None,
        "stages": {stage: asdict(cost) for stage, cost in costs.items()},
    }
    figures["savings"] = _savings(model, figures["epochs"])
    print(json.dumps(figures, indent=2) if as_json else _table(config.name, figures, model.device))


def model_without_text(overlays: list[Path], gpu: str | None) -> tuple[str, Model]:
    """The device's name, and the run's cost model. Raises what validate would."""
    experiments()  # it says so if this is no working folder
    disable_progress_bars()
    config = read_config([Path("config/config.yaml"), *overlays])
    if gpu and config.topology.gpus in ("auto", 0):
        config = config.changed(topology={"gpus": max(1, len(machine.visible_gpus()))})
    experiment = plan_run(config)
    if problem := experiment.unresolved.get("target"):
        raise UserError(f"{problem} To be priced, a folder needs no weights: only the small files.")
    if problem := experiment.unresolved.get("data"):
        raise UserError(problem)
    name, device = find_device(experiment, gpu)
    settings = config.target
    folder = config_file(settings.model, experiment.revision).parent
    model_config = read_target_config(folder, settings.trust_remote_code)
    shape = shape_of(model_config, settings.trust_remote_code)
    model = Model(
        experiment, shape, device, Text(), None, has_images(experiment, shape), free_disk()
    )
    if problems := [
        *fit_problems(experiment, model_config, model.fit),
        *serving_problems(experiment, model.fit),
    ]:
        raise UserError(
            "".join(["Validate would refuse this run.", *map("\n  - {}".format, problems)])
        )
    return name, model


def find_device(experiment: Experiment, gpu: str | None) -> tuple[str, Device]:
    if not experiment.gpus:
        gib = psutil.virtual_memory().total / 2**30
        return machine.device_name(0), processor(machine.cores(), experiment.dtype, gib)
    name = gpu or gpu_named(machine.device_name(1)) or "h100"
    return name.upper(), card(name)


def remaining(model: Model) -> dict[str, Cost]:
    """The cost that each stage has left.

    Finished stages cost nothing, and nor do those that only a finished one needs.
    """
    paths = model.experiment.paths
    done = {stage for stage in paths.keys if paths.record(stage).exists()}
    done |= (
        {*STAGES["train"].needs}
        if "train" in done
        else {"prepare"}
        if "generate" in done
        else set()
    )
    return {s: Cost(cached=True) if s in done else cost for s, cost in model.costs().items()}


def _savings(model: Model, epochs: float) -> list[dict[str, Any]]:
    """The two config changes that would save most."""
    config = model.experiment.config
    changes: list[tuple[bool, str, dict[str, Any]]] = [
        (
            config.target.engine == BUILTIN,
            "Let vLLM run the target: `target: {engine: auto}`",
            {"target": {"engine": "auto"}},
        ),
        (
            model.streams,
            "Let warmup split the GPUs: `topology: {targets: auto, drafters: auto}`",
            {"topology": {"targets": "auto", "drafters": "auto"}},
        ),
        (
            model.streams and not model.experiment.streams,
            f"Free the disk for {model.state_bytes / GIB:,.0f} GiB of hidden states",
            {"topology": {"mode": "cached"}},
        ),
        (
            model.suits_fp8,
            "Train in FP8: `train: {fp8: true}`",
            {"train": {"fp8": True}},
        ),
        (
            epochs > MOST_PASSES,
            f"Make {MOST_PASSES} passes and not {epochs:.0f}: `train: {{epochs: {MOST_PASSES}}}`",
            {"train": {"epochs": MOST_PASSES}},
        ),
    ]
    modelled, found = replace(model, measured=None), list[dict[str, Any]]()
    before = Cost.total(remaining(modelled))
    for text, change in ((text, change) for applies, text, change in changes if applies):
        changed = model.experiment.changed(**change)
        after = Cost.total(remaining(replace(modelled, experiment=changed)))
        hours, gpu_hours = before.hours - after.hours, before.gpu_hours - after.gpu_hours
        if hours > 0.03 * before.hours:
            found.append({"change": text, "hours": hours, "gpu_hours": gpu_hours})
    return sorted(found, key=lambda one: -one["hours"])[:2]


def _table(name: str, figures: dict[str, Any], device: Device) -> str:
    rows = [
        [stage, "cached"]
        if cost.get("cached")
        else [
            stage,
            duration(3600 * cost["hours"]),
            cost["gpu_hours"],
            cost["disk_gib"],
            cost["peak_gib"] or None,
        ]
        for stage, cost in [*figures["stages"].items(), ("total", figures)]
    ]
    tokens, count = figures["tokens"], f"{figures['gpus']} x " * device.is_gpu
    dropped, left_out = counted(figures["dropped"]), counted(figures["left_out"])
    lines = [
        f"{name}, on {count}{figures['device']}: an estimate, with rates {figures['rates']}.\n",
        tabulate(rows, ["stage", "time", "GPU-hours", "disk, GiB", "peak, GiB"], floatfmt=",.1f"),
        f"\nThe corpus has {tokens['corpus']:,} tokens, of which {tokens['generated']:,} are still "
        f"to be written. Training makes {figures['epochs']:.1f} passes over the "
        f"{tokens['stored']:,} that the drafter needs, and {tokens['shared']:,} are shared.",
        *[f"Of {figures['examples']:,} examples, prepare would drop: {dropped}."] * bool(dropped),
        *[f"Of those kept, it would leave out: {left_out}."] * bool(left_out),
        *[f"The run would stop in prepare. {figures['refused']}"] * bool(figures["refused"]),
        *[f"It may not fit: a device has {device.gib:.0f} GiB."]
        * (figures["peak_gib"] > device.gib),
        *(
            f"{one['change']}. It saves {duration(3600 * one['hours'])}."
            for one in figures["savings"]
        ),
    ]
    return "\n".join(lines)
