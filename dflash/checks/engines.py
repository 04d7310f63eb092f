"""Checks that the engines chosen for a config can hold the target, and are available."""

import logging
from collections.abc import Iterator
from dataclasses import replace

from dflash.catalog.engines import BUILTIN, VLLM
from dflash.catalog.families import family
from dflash.config import Config
from dflash.drafter.spec import DrafterSpec
from dflash.engines.lookup import load_engine
from dflash.errors import UserError
from dflash.planning.engines import GIB, Engines, MemoryFit
from dflash.planning.experiment import Experiment

log = logging.getLogger(__name__)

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
    elif _insists(config, engines):
        yield from _vllm_problems(experiment, engines, fit)
    if config.target.adapter and fit.shape.needs_vllm:
        yield (
            "An adapter cannot be merged into quantized weights. Set target.model to the bf16 "
            "original; the drafter can then serve beside either."
        )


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
    except UserError as error:
        if fit.unsupported_reason:
            raise UserError(f"{fit.unsupported_reason}, so only vLLM can run it. {error}") from None
        if _insists(config, engines):
            raise
        costs = [cost for stage, cost in FALLBACK_COSTS.items() if stage in engines.on_vllm]
        log.warning(
            "vLLM cannot be had, so the built-in engine will run the target. That makes %s as "
            "long and as dear. %s Then add `-R validate warmup`.",
            " and ".join(costs),
            error,
        )
        return Engines()
    log.info("vLLM %s will run the target in %s.", version, " and ".join(engines.on_vllm))
    return replace(engines, vllm_version=version)


def _insists(config: Config, engines: Engines) -> bool:
    named = VLLM in (config.target.engine, config.capture.engine)
    named |= config.target.tensor_parallel != "auto"
    return bool(engines.on_vllm) and (named or engines.evaluate == VLLM)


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
    taps = VLLM in (engines.capture, engines.evaluate)
    is_known = VLLM in family(fit.shape.model_type).tapped_by or config.target.allow_unserved
    if taps and not is_known:
        yield (
            f"vLLM is not known to give the states of a {fit.shape.model_type} model. To try all "
            "the same, set `target: {allow_unserved: true}`."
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
    if fit.shape.needs_vllm:
        return "Or set `target: {model: ...}` to its bf16 original; a drafter serves beside either."
    smaller = ", set `dtype: bfloat16`" if fit.itemsize > 2 else ""
    return f"Or use a larger device{smaller}, or set `target: {{model: ...}}` to a smaller model."
