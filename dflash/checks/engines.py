"""Checks that the engines chosen for a config can hold the target, and are available."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from packaging.version import Version

from dflash.catalog.engines import BUILTIN, VLLM
from dflash.config import Config
from dflash.drafter.spec import DrafterSpec
from dflash.engines.lookup import load_engine
from dflash.engines.vllm_launch import release
from dflash.engines.vllm_taps import tapping_impl
from dflash.errors import UserError
from dflash.planning.engines import GIB, Engines, MemoryFit, choose_engines
from dflash.planning.experiment import Experiment
from dflash.planning.records import WarmupRecord
from dflash.target.spec import TargetShape

log = logging.getLogger(__name__)

TAKES_IMAGES = "0.36"  # the first vLLM that we know to take them beside token ids
FALLBACK_COSTS = {"generate": "generate about 6 times", "capture": "capture up to 2 times"}


def engine_problems(experiment: Experiment, engines: Engines, fit: MemoryFit) -> Iterator[str]:
    config = experiment.config
    if fit.unsupported_reason and BUILTIN in (config.target.engine, config.capture.engine):
        yield (
            f"{fit.unsupported_reason}, so only vLLM can run it. Set target.engine and "
            f"capture.engine to auto. {_without_vllm(fit)}"
        )
    elif fit.unsupported_reason and not (fit.gpus or config.engines.named(VLLM).command):
        yield f"{fit.unsupported_reason}, so only vLLM can run it, on GPUs. {_without_vllm(fit)}"
    elif _insists(config, engines, fit):
        yield from _vllm_problems(experiment, engines, fit)
    if config.target.adapter and fit.shape.is_packed:
        yield (
            "An adapter cannot be merged into quantized weights. Set target.model to the bf16 "
            "original; the drafter can then serve beside either."
        )


def untapped_problems(config: Config, engines: Engines, shape: TargetShape) -> Iterator[str]:
    is_needed = VLLM in (engines.capture, engines.evaluate)
    if is_needed and VLLM not in shape.tapped_by and not config.target.allow_unserved:
        says = "is not known to" if shape.vllm_impl is None else "says that it does not"
        yield (
            f"vLLM {says} give the states of a {shape.model_type} model. To try all the same, set "
            "`target: {allow_unserved: true}`."
        )


def asked_of_vllm(experiment: Experiment, fit: MemoryFit, folder: Path) -> TargetShape:
    """The shape, with vLLM's own word on tapping it, if this run may use a vLLM that can say.

    `folder` need hold only the target's config.
    """
    config, shape = experiment.config, fit.shape
    hoped = choose_engines(config, replace(fit, shape=replace(shape, vllm_impl="auto")))
    if hoped.on_vllm or config.bench.launcher == VLLM:
        with suppress(UserError):  # `obtain` says why it cannot be had
            program = load_engine(VLLM, experiment).find(None)
            trusted, log_file = config.target.trust_remote_code, experiment.paths.log("vllm-taps")
            return replace(shape, vllm_impl=tapping_impl(program, folder, trusted, log_file))
    return shape


def obtain(experiment: Experiment, engines: Engines, fit: MemoryFit, spec: DrafterSpec) -> Engines:
    """Find or install vLLM. If it cannot be had and was only the quicker, fall back to ours."""
    config = experiment.config
    if not engines.on_vllm:
        return engines
    try:
        if problem := next(_vllm_problems(experiment, engines, fit), None):
            raise UserError(problem)
        merged_type = fit.shape.model_type if config.target.adapter else ""
        served = spec if engines.evaluate == VLLM else None
        version = load_engine(VLLM, experiment).find(served, merged_type).version
        if engines.images and release(version) < Version(TAKES_IMAGES):
            raise UserError(
                f"Images need vLLM {TAKES_IMAGES} or later, and this is {version}. Name one in "
                "engines.vllm.command."
            )
    except UserError as error:
        if fit.unsupported_reason:
            raise UserError(f"{fit.unsupported_reason}, so only vLLM can run it. {error}") from None
        if _insists(config, engines, fit):
            raise
        costs = [cost for stage, cost in FALLBACK_COSTS.items() if stage in engines.on_vllm]
        log.warning(
            "vLLM cannot be had, so the built-in engine will run the target. That makes %s as "
            "long and as dear%s. %s Then add `-R validate warmup%s`.",
            " and ".join(costs) or "some stages several times",
            ", and drops the calls that have images" * engines.images,
            error,
            " prepare" * engines.images,
        )
        return Engines()
    log.info("vLLM %s will run the target in %s.", version, " and ".join(engines.on_vllm))
    return replace(engines, vllm_version=version)


def _insists(config: Config, engines: Engines, fit: MemoryFit) -> bool:
    named = VLLM in (config.target.engine, config.capture.engine)
    named |= config.target.tensor_parallel != "auto"
    return bool(engines.on_vllm) and bool(named or fit.unsupported_reason)


def _vllm_problems(experiment: Experiment, engines: Engines, fit: MemoryFit) -> Iterator[str]:
    config, size, sizes = experiment.config, engines.tensor_parallel, fit.tensor_parallel_sizes
    if not sizes:
        yield (
            f"The target's weights take {fit.weight_bytes / GIB:,.1f} GiB, too much for vLLM on "
            f"{max(fit.gpus, 1)} x {fit.device_bytes / GIB:,.1f} GiB. Use more GPUs on a node, or "
            "set `target: {model: ...}` to a quantized build."
        )
    elif size not in sizes:
        yield (
            f"target.tensor_parallel is {size}. It must divide the target's heads, give its "
            f"weights room, and be at most the GPUs of a node: set it to auto, or one of {sizes}."
        )
    topology = config.topology
    targets, drafters = (1 if n == "auto" else n for n in (topology.targets, topology.drafters))
    streams = experiment.streams and engines.capture == VLLM
    if streams and size > 1 and targets * size + drafters > fit.gpus:
        yield (
            f"{targets} targets of {size} GPUs each and {drafters} drafters need more than "
            f"{fit.gpus} GPUs. Set `topology: {{targets: auto, drafters: auto}}` or, if one target "
            "takes them all, `topology: {mode: cached}`."
        )


def _without_vllm(fit: MemoryFit) -> str:
    if fit.shape.foreign:
        return "Or set `target: {model: ...}` to a family that docs/targets.md lists as built in."
    if fit.shape.is_packed:
        return "Or set `target: {model: ...}` to its bf16 original; a drafter serves beside either."
    smaller = ", set `dtype: bfloat16`" if fit.itemsize > 2 else ""
    return f"Or use a larger device{smaller}, or set `target: {{model: ...}}` to a smaller model."


def check_warmup_covers(experiment: Experiment, engines: Engines) -> None:
    """Stop, and reopen warmup, if it finished with other engines than this run will train with.

    The data decides on them too, as by its images, and Snakemake has planned its jobs by now.
    """
    paths = experiment.paths
    trains = experiment.config.train.steps and not paths.record("train").exists()
    warmed = "warmup" not in experiment.forced and WarmupRecord.load(paths.record("warmup"))
    checked = attrgetter("capture", "evaluate", "images")
    if trains and warmed and warmed.engines and checked(warmed.engines) != checked(engines):
        paths.reopen("warmup")
        raise UserError(
            "An earlier warmup did not check the target as this run will use it: with images, or "
            "on another engine. Run the same command again, and it will."
        )
