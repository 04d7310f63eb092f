"""What this machine has, found without importing torch."""

import os
import subprocess
from functools import cache
from pathlib import Path


def gpu_ids() -> list[str]:
    """The NVIDIA GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    return list(_visible_gpus())


def gpu_names() -> list[str]:
    return list(_visible_gpus().values())


def device_name(gpus: int) -> str:
    return next(iter(gpu_names()), "a GPU") if gpus else f"{cores()} CPU cores"


@cache
def _visible_gpus() -> dict[str, str]:
    query = ["nvidia-smi", "--query-gpu=index,uuid,name", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return {}
    cards = [line.split(", ", 2) for line in listing.stdout.splitlines()]
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES")
    if wanted is None:
        return {index: name for index, _, name in cards}
    visible = {}
    for entry in filter(None, wanted.replace(" ", "").split(",")):
        names = [name for index, uuid, name in cards if entry == index or uuid.startswith(entry)]
        if not names and not entry.startswith("MIG-"):
            break  # as CUDA does, at the first entry that it does not know
        visible[entry] = names[0] if names else "MIG instance"
    return visible


def cores() -> int:
    """The cores of this job. Snakemake passes a job's share as OMP_NUM_THREADS."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    share = os.environ.get("OMP_NUM_THREADS", "")
    return min(int(share), usable or 1) if share.isdigit() and int(share) else usable or 1


def cpu_has_bf16() -> bool:
    """With these instructions bf16 is several times faster than fp32; without, it is slower."""
    info = Path("/proc/cpuinfo")
    flags = set(info.read_text().split()) if info.exists() else set()
    return bool(flags & {"avx512_bf16", "amx_bf16", "bf16"})
