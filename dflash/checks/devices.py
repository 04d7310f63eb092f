"""Checks of the GPUs, their driver, and the compiler."""

import json
import logging
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from dflash.config import Config, TrainConfig
from dflash.drafter.recipe import choose_schedule
from dflash.errors import UserError
from dflash.system import machine
from dflash.system.machine import LEAST_DRIVER, Gpu

log = logging.getLogger(__name__)

SHARED_MEMORY = Path("/dev/shm")
USE_CPU = "set `topology: {gpus: 0}` to use the CPU"


SCRIPT = """
import json, sys, torch
count = min(int(sys.argv[1]), torch.cuda.device_count() if torch.cuda.is_available() else 0)
capability = torch.cuda.get_device_capability() if count else (0, 0)
print(json.dumps([str(torch.__version__), torch.version.cuda or "", count, capability]))
"""


@dataclass(frozen=True)
class Torch:
    version: str
    cuda: str = ""  # the version that it was built with
    gpus: int = 0
    capability: list[int] = field(default_factory=list)


def probe_torch(gpus: int) -> Torch:
    """Ask torch what it finds on this machine, in a subprocess, since a broken torch can crash."""
    command = [sys.executable, "-c", SCRIPT, str(gpus)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        lines = result.stderr.strip().splitlines() or [f"it crashed with {result.returncode}"]
        raise UserError(
            f"torch does not import ({lines[-1]}). If nothing else is listed here, start from a "
            "new environment: in a clone, run `rm -r .venv && make install`."
        )
    return Torch(*json.loads(result.stdout.splitlines()[-1]))


def gpu_problems(
    train: TrainConfig, dtype: str, wanted: int, torch: Torch, gpus: list[Gpu]
) -> Iterator[str]:
    major = torch.cuda.split(".")[0]
    if wanted and not torch.cuda:
        yield (
            f"torch {torch.version} is built without CUDA. Run `pip install --force-reinstall "
            f"'torch<2.15'` for a CUDA build, or {USE_CPU}."
        )
    elif wanted and not torch.gpus and gpus and gpus[0].is_too_old_for(major):
        least = LEAST_DRIVER[major]
        yield (
            f"The NVIDIA driver is {gpus[0].driver}, and torch's CUDA {major} needs {least}. "
            f"Upgrade it (`apt install nvidia-driver-{least}`), or install a torch built for an "
            "older CUDA."
        )
    elif torch.gpus < wanted:
        yield (
            f"{wanted} GPUs are wanted, and torch can use {torch.gpus}. Check `nvidia-smi` and "
            f"CUDA_VISIBLE_DEVICES, or set `topology: {{gpus: {torch.gpus}}}`."
        )
    elif wanted and torch.capability < [8, 0]:
        yield f"This GPU is too old for bf16, which needs an A100 or later: {USE_CPU}."
    if train.fp8 is True and not (torch.capability >= [8, 9] and dtype == "bfloat16"):
        yield "FP8 training needs bfloat16, on an L40, H100 or later. Set `train: {fp8: false}`."
    if wanted and train.compile is False:
        yield "Uncompiled attention runs out of memory on a GPU. Set `train: {compile: auto}`."


def warn_of_a_rounded_head(config: Config) -> None:
    if config.train.fp8 is True and choose_schedule(config).recipe.always_rounds_the_head:
        log.warning(
            "Under this recipe, train.fp8 also rounds the target's head in every step, which may "
            "cost acceptance length. Set `train: {fp8: false}`, or another train.recipe."
        )


def busy_problems(gpus: list[Gpu], wanted: int, has_server: bool) -> Iterator[str]:
    busy = [gpu.id for gpu in gpus[:wanted] if gpu.is_busy]
    if busy and has_server:
        log.warning("GPUs %s are busy. If that is your server, stop it before training.", busy)
    elif busy:
        free = ",".join(gpu.id for gpu in gpus if gpu.id not in busy)
        others = f", or use the others: `export CUDA_VISIBLE_DEVICES={free}`" if free else ""
        yield (
            f"Other programs hold over half the memory of GPU {', '.join(busy)}. End them "
            f"(`nvidia-smi` lists them){others}."
        )


def warn_of_busy_cores(wanted: int) -> None:
    if wanted or machine.cores() < 2:
        return
    shares = psutil.cpu_percent(0.3, percpu=True)
    busy = sum(sorted(shares)[: machine.cores()]) / 100
    if busy >= 0.5 * machine.cores():
        log.warning(
            "Other programs are using the cores. Threads then wait for each other, and a run can "
            "take ten times as long. Give fewer --cores."
        )


def tool_problems(wanted: int, compiles: bool) -> Iterator[str]:
    variable, names = ("CC", ["gcc", "clang"]) if wanted else ("CXX", ["g++"])
    candidates = [os.environ[variable]] if variable in os.environ else names
    if compiles and not any(map(shutil.which, candidates)):
        yield (
            f"Compiling needs {names[0]}, or the compiler that {variable} names. Run "
            "`apt install build-essential`."
        )
    headers = Path(sysconfig.get_path("include"))
    if compiles and not (headers / "Python.h").exists():
        yield (
            f"Compiling needs Python's headers, and {headers} has no Python.h. Run "
            f"`apt install python{sysconfig.get_python_version()}-dev`."
        )
    if wanted > 1 and SHARED_MEMORY.exists():
        free = shutil.disk_usage(SHARED_MEMORY).free
        if free < 2**30:
            yield (
                f"NCCL needs shared memory, and {SHARED_MEMORY} has {free / 2**20:.0f} MiB free. "
                f"Start the container with `--shm-size 32g`, or run `mount -o remount,size=32g "
                f"{SHARED_MEMORY}`."
            )
