"""Stage validate: check packages, devices, memory and disk against the config, before any work."""

import logging
import os
import platform
import shutil
import socket
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil

from dflash.data.readers import Tally, read_conversations
from dflash.data.sources import evaluation_files, training_files
from dflash.data.spool import spool_problem
from dflash.drafter.spec import misfits
from dflash.errors import UserError
from dflash.experiment import Experiment
from dflash.planning import package_versions
from dflash.runtime import machine
from dflash.runtime.stage import run_stage
from dflash.target import store
from dflash.target.files import TargetShape, config_file, model_folder, read_shape

log = logging.getLogger("dflash")

GIB = 2**30


def validate(experiment: Experiment) -> dict[str, Any]:
    """Check the machine and the target against the config, and download the target."""
    try:
        import torch  # noqa: F401
    except (ImportError, OSError) as error:
        raise UserError(
            f"torch does not import ({error}). Run `rm -r .venv && make install`."
        ) from None
    model, problems = (
        experiment.config.target.model,
        [*device_problems(experiment), *file_problems(experiment)],
    )
    try:
        if experiment.unresolved:
            raise UserError("\n  - ".join(experiment.unresolved))
        shape = read_shape(config_file(model, experiment.revision).parent)
        problems += target_problems(experiment, shape)
        problems += disk_problems(experiment, shape)
    except UserError as error:
        problems.append(str(error))
    if not problems:
        log.info("Fetching %s, unless it is here already.", model)
        folder = model_folder(model, experiment.revision)
        problems += weight_problems(experiment, folder)
    if problems:
        raise UserError("This run cannot start." + "".join(f"\n  - {p}" for p in problems))
    return {
        "target": asdict(shape),
        "target_folder": str(folder),
        "environment": environment(experiment),
    }


def device_problems(experiment: Experiment) -> Iterator[str]:
    import torch

    found = torch.cuda.device_count() if experiment.gpus else 0
    if experiment.gpus and not torch.version.cuda:
        yield (
            f"torch {torch.__version__} is built without CUDA. Install a CUDA build, or set "
            "`topology: {gpus: 0}` to use the CPU."
        )
    elif found < experiment.gpus:
        yield (
            f"{experiment.gpus} GPUs are wanted, and torch can use {found}. Check the driver and "
            "CUDA_VISIBLE_DEVICES, or lower topology.gpus."
        )
    elif found and torch.cuda.get_device_capability() < (8, 0):
        yield "This GPU is too old for bf16 (A100 or later). Set `topology: {gpus: 0}` for the CPU."
    capable = found and torch.cuda.get_device_capability() >= (8, 9)
    if experiment.config.train.fp8 and not (capable and experiment.dtype == "bfloat16"):
        yield "FP8 training needs bfloat16, on an L40, H100 or later. Remove train.fp8."
    if experiment.gpus and experiment.config.train.compile is False:
        yield "Uncompiled attention runs out of memory on a GPU. Remove train.compile."
    variable, names = ("CC", ["gcc", "clang"]) if experiment.gpus else ("CXX", ["g++"])
    if experiment.compiles and not any(
        map(shutil.which, [os.environ[variable]] if variable in os.environ else names)
    ):
        yield (
            f"Compiling needs {names[0]}, or the compiler that {variable} names. Install it: "
            "`apt install build-essential`."
        )


def file_problems(experiment: Experiment) -> Iterator[str]:
    """An unreadable evaluation file should not be found only after training."""
    config = experiment.config
    for path in [*training_files(config), *evaluation_files(config).values()]:
        try:
            next(read_conversations(path, list, Tally(quiet=True)))
        except UserError as error:
            yield str(error)


def target_problems(experiment: Experiment, shape: TargetShape) -> Iterator[str]:
    config = experiment.config
    spec = experiment.drafter_spec(shape)
    if differences := misfits(spec, shape):
        yield (
            f"The drafter {config.drafter.init} does not fit the target: {'; '.join(differences)}. "
            "Set target.model to the model that it was trained for, or remove drafter.init."
        )
    sizes = spec.hidden_size, spec.intermediate_size, spec.head_dim, spec.vocab_size
    if config.train.fp8 and any(size % 16 for size in sizes):
        yield f"FP8 needs sizes in multiples of 16, not {sizes}. Remove train.fp8."
    if others := set(shape.layer_types) - {"full_attention", "sliding_attention"}:
        yield (
            f"The target has {', '.join(sorted(others))} layers, which are not supported. "
            "Set target.model to a Llama, Mistral or Qwen3 model."
        )
    if config.evaluate.max_new_tokens >= shape.max_positions:
        yield f"Lower evaluate.max_new_tokens: the target reads {shape.max_positions} tokens."
    if config.data.max_length > shape.max_positions:
        yield f"Lower data.max_length to {shape.max_positions}, the most that the target reads."


def disk_problems(experiment: Experiment, shape: TargetShape) -> Iterator[str]:
    config, token_bytes = experiment.config, experiment.state_bytes(shape)
    if experiment.streams:
        if problem := spool_problem(config, token_bytes):
            yield problem
    elif config.topology.mode == "cached" and not experiment.folder("capture").exists():
        # A low estimate. Capture checks again, when the count is known.
        tokens = config.data.self_prompts * config.data.max_new_tokens // 2
        if problem := store.lack_of_space(experiment, tokens * token_bytes):
            yield problem


def weight_problems(experiment: Experiment, folder: Path) -> Iterator[str]:
    import torch

    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    memory = psutil.virtual_memory().total
    if experiment.gpus:
        memory = torch.cuda.get_device_properties(0).total_memory
    if not size:
        yield f"{folder} has no .safetensors weights. Save the target with save_pretrained."
    elif size > memory:
        yield (
            f"The target's weights take {size / GIB:.0f} GiB, and a device here has "
            f"{memory / GIB:.0f}. Use a larger device, or a smaller target."
        )


def environment(experiment: Experiment) -> dict[str, Any]:
    packages = "dflash-workflow", "torch", "triton", "transformers", "pyarrow", "snakemake"
    return {
        "host": socket.gethostname(),
        "gpus": machine.gpu_names()[: experiment.gpus],
        "cores": machine.cores(),
        "python": platform.python_version(),
        **package_versions(*packages),
    }


if __name__ == "__main__":
    run_stage("validate", validate)
