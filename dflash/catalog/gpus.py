"""The GPUs whose listed figures we know, by their name in `dflash-workflow estimate --gpu`."""

import re
from dataclasses import dataclass

FP8_FROM, HOPPER, BLACKWELL = (8, 9), (9, 0), (10, 0)


@dataclass(frozen=True)
class GpuKind:
    flops: float  # dense, in bf16
    bandwidth: float  # of its memory, in bytes a second
    gib: float
    capability: tuple[int, int]
    names: str  # a pattern for those that nvidia-smi gives it and its near kin
    rated: str = ""  # a pattern for those whose rate is exactly `flops`


GPUS = {
    "a100": GpuKind(312e12, 2.0e12, 80, (8, 0), "A100", rated="A100"),
    "l40s": GpuKind(362e12, 0.86e12, 45, (8, 9), "L40S"),
    "h100": GpuKind(989e12, 3.35e12, 80, HOPPER, "H100", rated="H100 80GB HBM3"),
    "h200": GpuKind(989e12, 4.8e12, 140, HOPPER, "H200"),
    "b200": GpuKind(2250e12, 8.0e12, 179, BLACKWELL, "G?B[123]00"),
}


def gpu_named(device_name: str) -> str | None:
    """The key in `GPUS` for a device name as nvidia-smi reports it, or None."""
    return next((key for key, gpu in GPUS.items() if _names(gpu.names, device_name)), None)


def listed_flops(device_name: str) -> float | None:
    """The maker's dense bf16 rate for exactly this device."""
    return next((gpu.flops for gpu in GPUS.values() if _names(gpu.rated, device_name)), None)


def _names(pattern: str, device_name: str) -> bool:
    return bool(pattern and re.search(rf"\b{pattern}\b", device_name))
