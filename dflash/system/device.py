"""Setting up this process's one device."""

import ctypes
import sys

import numpy as np
import psutil
import torch


def open_device(gpu: bool, threads: int) -> torch.device:
    torch.set_num_threads(threads)
    if not gpu:
        _keep_freed_memory()
        return torch.device("cpu")
    # cuDNN builds a plan for every new shape, and decoding meets many.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.device("cuda", 0)


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Through pinned memory, so that the copy holds up neither this thread nor others' launches."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def is_hopper() -> bool:
    """An H100 or H200, whose shared memory the attention kernels' tiles fill."""
    return torch.cuda.get_device_capability() == (9, 0)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available


def _keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default each large tensor faults in fresh pages."""
    trim_threshold, mmap_threshold = -1, -3
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(trim_threshold, 2**30)
        mallopt(mmap_threshold, 2**28)
