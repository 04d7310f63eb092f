"""Stage validate: check packages, devices, memory and disk against the config, before any work.

It lists all problems at once, and imports torch only when it has seen that work elsewhere.
"""

import logging
import platform
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import psutil

from dflash.catalog.gpus import HOPPER
from dflash.checks import data, devices, packages, target
from dflash.checks.devices import probe_torch
from dflash.checks.engines import asked_of_vllm, check_warmup_covers, obtain
from dflash.checks.fit import fit_problems, serving_problems
from dflash.checks.network import all_reduce_bandwidth
from dflash.checks.space import space_problems
from dflash.data.images import ImageReader
from dflash.data.reader import Tally
from dflash.drafter.spec import DrafterSpec, beyond_its_training
from dflash.engines.deployment import Deployment
from dflash.engines.lookup import find_bench_engine
from dflash.errors import UserError
from dflash.formats.provenance import trained_context
from dflash.measure.baselines import choose_baselines
from dflash.planning.engines import MemoryFit, choose_engines
from dflash.planning.experiment import Experiment
from dflash.planning.records import ValidateRecord
from dflash.planning.seals import first_files
from dflash.sources import adapter_files, config_file, model_folder, split_revision
from dflash.stage import run_stage
from dflash.system import machine
from dflash.target.quantization import check_not_quantized
from dflash.target.spec import TargetShape, read_config, shape_of
from dflash.tokens.prompts import PromptReader
from dflash.tokens.template import Template

log = logging.getLogger("dflash")

RECORDED = ("dflash-workflow", "torch", "triton", "transformers", "pyarrow", "snakemake")


def validate(experiment: Experiment) -> ValidateRecord:
    """Check the machine, the data and the target against the config, and fetch what is needed."""
    config, dtype, wanted = experiment.config, experiment.dtype, experiment.gpus
    installed, gpus, settings = packages.installed(), machine.visible_gpus(), config.target
    problems = [*packages.problems(installed), *experiment.unresolved.values()]
    problems += devices.busy_problems(gpus, wanted, bool(config.server.url or config.bench.url))
    devices.warn_of_busy_cores(wanted)
    devices.warn_of_a_rounded_head(config)
    problems += packages.missing_problems()
    problems += packages.tracker_problems(config.train.tracker)
    problems += packages.adapter_problems(settings.adapter)
    problems += devices.tool_problems(wanted, experiment.compiles)
    shape = None
    with _noting(problems):
        torch = probe_torch(wanted)
        problems += devices.gpu_problems(config.train, dtype, wanted, torch, gpus)
        config_folder = config_file(settings.model, experiment.revision).parent
        model_config = read_config(config_folder, settings.trust_remote_code)
        shape = shape_of(model_config, settings.trust_remote_code)
    problems += data.file_problems(experiment, images=not shape or shape.reads_images)
    if not shape:
        raise _refusal(problems)
    with _noting(problems):
        spec = experiment.drafter_spec(shape)
        sizes = [gpu.bytes for gpu in gpus[:wanted] if gpu.bytes]
        memory = min(sizes, default=psutil.virtual_memory().total)
        itemsize, is_hopper = 2 if dtype == "bfloat16" else 4, tuple(torch.capability) == HOPPER
        fit = MemoryFit(shape, itemsize, wanted, memory, is_hopper, spec.parameters)
        fit = replace(fit, has_images=data.has_images(experiment, shape))
        problems += fit_problems(experiment, model_config, fit)
        problems += space_problems(experiment, shape, choose_engines(config, fit))
        if not problems:  # since installing vLLM takes minutes
            fit = replace(fit, shape=(shape := asked_of_vllm(experiment, fit, config_folder)))
        problems += serving_problems(experiment, fit)
    _refuse(problems)
    with _noting(problems):
        log.info("Fetching %s, unless it is here already.", settings.model)
        folder = model_folder(settings.model, experiment.revision)
        for weights in filter(None, (folder, experiment.init_folder)):
            problems += target.weight_problems(weights)
        if not (shape.quantization or problems):
            check_not_quantized(folder)
        if settings.adapter and not problems:
            folder = _with_adapter(experiment, folder)
            merged = read_config(folder, settings.trust_remote_code)  # it may be untied
            shape = replace(shape_of(merged, settings.trust_remote_code), vllm_impl=shape.vllm_impl)
        if shape.needs_vllm and not problems:
            target.check_embedding_and_head(folder, shape)
        if experiment.init_folder and not problems:
            problems += target.own_head_problems(experiment.init_folder, folder, shape)
        _check_prompts(experiment, template := Template.load(folder, settings), fit)
    _refuse(problems)
    for line in experiment.start.overrides if experiment.start else []:
        log.warning("drafter.init has %s.", line)
    if (init := experiment.init_folder) and (
        advice := beyond_its_training(spec, trained_context(init))
    ):
        log.warning("Of drafter.init: %s", advice)
    with _noting(problems):
        engines = obtain(experiment, choose_engines(config, fit), fit, spec)
        problems += data.image_problems(experiment, engines, template)
    _refuse(problems)
    check_warmup_covers(experiment, engines)
    _check_bench(experiment, shape, spec, folder)
    environment: dict[str, str | int] = {
        "host": socket.gethostname(),
        "system": platform.platform(),
        "cores": machine.cores(),
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "gpus": ", ".join(gpu.name for gpu in gpus[:wanted]) or "none",
        **({"driver": gpus[0].driver, "cuda": torch.cuda} if wanted and gpus else {}),
        "python": platform.python_version(),
        **{name: installed[name].version for name in RECORDED if name in installed},
    }
    if engines.vllm_version:
        environment["vllm"] = engines.vllm_version
    if bandwidth := all_reduce_bandwidth(experiment):
        environment["all-reduce"] = f"{bandwidth:.3g} GB/s"
    return ValidateRecord(
        target=shape,
        target_folder=str(folder),
        served=bool(shape.tapped_by),
        engines=engines,
        environment=environment,
    )


def _with_adapter(experiment: Experiment, base: Path) -> Path:
    settings, merged = experiment.config.target, experiment.paths.merged_target
    if any(target.weight_problems(merged)):
        import torch

        from dflash.target.adapter import merge

        log.info("Merging %s into %s.", settings.adapter, merged)
        files = adapter_files(split_revision(settings.adapter)[0], experiment.adapter_revision)
        dtype = getattr(torch, experiment.dtype)
        merge(base, files[0].parent, merged, dtype, settings.trust_remote_code)
    return merged


def _check_bench(
    experiment: Experiment, shape: TargetShape, spec: DrafterSpec, folder: Path
) -> None:
    config, logs = experiment.config, experiment.paths.home / "logs"
    if not config.bench.launcher:
        return
    problems: list[str] = []
    with _noting(problems):
        engine, program = find_bench_engine(config, experiment.gpus, shape, spec, logs)
        engine.prepare_target(folder, experiment.dtype, None)
        deployment = Deployment.of(config, experiment.revision, spec, experiment.paths)
        choose_baselines(config.bench, deployment, engine.abilities(program), folder)
        log.info("bench will use %s %s.", engine.name, program.version)
    if config.bench.engine != "auto":
        _refuse(problems)
    elif problems:
        log.warning("No server will be measured. %s", problems[0])


def _check_prompts(experiment: Experiment, template: Template, fit: MemoryFit) -> None:
    """Refuse a config that leaves no prompt to evaluate on.

    It reads each evaluation source's first file, as evaluate will.
    """
    if not experiment.evaluation_sources:
        if not experiment.config.evaluate.held_out:
            raise UserError(
                "There is nothing to evaluate on. Set evaluate.sources, or hold some of "
                "data.sources out with evaluate.held_out."
            )
        return
    config, tally = experiment.config, Tally(quiet=True)
    images = ImageReader(config.data) if fit.has_images else None
    reader = PromptReader(config, template, fit.shape.max_positions, images=images)
    found = [reader.of_files(first_files([one]), tally) for one in experiment.evaluation_sources]
    if not any(found):
        raise UserError(
            f"No prompt is left to evaluate:{tally.explain()}\nSet other evaluate.sources."
        )


@contextmanager
def _noting(problems: list[str]) -> Iterator[None]:
    """Add a block's user or import error to `problems`, and skip the rest of the block."""
    try:
        yield
    except UserError as error:
        problems.append(str(error))
    except (ImportError, OSError) as error:
        if getattr(error, "errno", None):
            raise
        problems.append(f"A package does not import ({error}). Run `pip check`.")


def _refuse(problems: list[str]) -> None:
    if problems:
        raise _refusal(problems)


def _refusal(problems: list[str]) -> UserError:
    # Planning and validate may both have asked the hub, and been told the same.
    distinct = {problem.split(" (")[0]: problem for problem in problems}.values()
    lines = (problem.replace("\n", "\n  ") for problem in distinct)
    return UserError("This run cannot start." + "".join(f"\n  - {line}" for line in lines))


if __name__ == "__main__":
    run_stage(ValidateRecord, validate)
