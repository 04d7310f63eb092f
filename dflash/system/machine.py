"""This machine's GPUs and CPU, found without importing torch."""

import os
import re
import subprocess
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Literal

from dflash.errors import UserError

LEAST_DRIVER = {"12": 525, "13": 580}  # for each CUDA version
NO_DEVICES = 6  # nvidia-smi's exit status on a sound machine that has none


@dataclass(frozen=True)
class Gpu:
    id: str  # as CUDA_VISIBLE_DEVICES names it
    name: str
    driver: str = "0"
    bytes: int = 0  # 0 if it is not known
    used_bytes: int = 0

    @property
    def is_busy(self) -> bool:
        return self.used_bytes > self.bytes / 2

    def is_too_old_for(self, cuda: str) -> bool:
        """Whether this GPU's driver is known not to run the major CUDA version `cuda`."""
        return 0 < int(self.driver.split(".")[0]) < LEAST_DRIVER.get(cuda, 0)


def _ask_nvidia_smi() -> str:
    """nvidia-smi's CSV output, a line for each GPU. Raises if it is installed and cannot tell."""
    fields = "index,uuid,driver_version,memory.total,memory.used,name"
    query = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    try:
        return subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout
    except FileNotFoundError:
        return ""
    except (OSError, subprocess.SubprocessError) as error:
        if getattr(error, "returncode", None) == NO_DEVICES:
            return ""
        said = getattr(error, "stdout", None) or getattr(error, "stderr", None) or error
        raise UserError(
            f"nvidia-smi failed ({' '.join(str(said).split())[:200]}), so the GPUs cannot be "
            "counted. Mend the driver, which may take a restart. To use the CPU, set "
            "`topology: {gpus: 0}` or `export CUDA_VISIBLE_DEVICES=`."
        ) from None


def count_gpus() -> int:
    """The number of GPUs that this process may use. A broken driver is an error, and not 0."""
    if not visible_gpus() and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        _ask_nvidia_smi()
    return len(visible_gpus())


@cache
def visible_gpus() -> list[Gpu]:
    """The NVIDIA GPUs that this process may use."""
    try:
        listing = _ask_nvidia_smi()
    except UserError:
        return []
    by_uuid = {}
    for line in listing.splitlines():
        if len(values := line.split(", ", 5)) == 6:
            index, uuid, driver, *mib, name = values
            by_uuid[uuid] = Gpu(
                index, name, driver, *(int(x) << 20 if x.isdigit() else 0 for x in mib)
            )
    if (wanted := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(by_uuid.values())
    visible = []
    for entry in filter(None, wanted.replace(" ", "").split(",")):
        named = [gpu for uuid, gpu in by_uuid.items() if entry == gpu.id or uuid.startswith(entry)]
        if not named and not entry.startswith("MIG-"):
            break  # as CUDA does, at the first entry that it does not know
        visible.append(replace(named[0], id=entry) if named else Gpu(entry, "MIG instance"))
    return visible


def device_name(gpus: int) -> str:
    return (
        next((gpu.name for gpu in visible_gpus()), "a GPU")
        if gpus
        else f"{cores()} CPU core{'s' * (cores() > 1)}"
    )


def cores() -> int:
    """The number of CPU cores for this job. Snakemake passes a job's share as OMP_NUM_THREADS."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    share = os.environ.get("OMP_NUM_THREADS", "")
    return min(int(share), usable or 1) if share.isdigit() and int(share) else usable or 1


def cpu_flags() -> set[str]:
    info = Path("/proc/cpuinfo")
    listed = re.search(r"(?m)^(flags|Features)\s*:(.*)", info.read_text() if info.exists() else "")
    return set(listed[2].split()) if listed else set()


def fastest_dtype(gpu: bool) -> Literal["bfloat16", "float32"]:
    """The faster dtype for the device: bf16 on a GPU or a CPU with bf16 instructions, else fp32.

    With those instructions a CPU is several times faster in bf16; without, it is slower.
    """
    return "bfloat16" if gpu or cpu_flags() & {"avx512_bf16", "amx_bf16", "bf16"} else "float32"
