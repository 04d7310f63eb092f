"""This process's one device: setting it up, CUDA graphs, and the compile cache."""

import ctypes
import logging
import os
import shutil
import sys
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

log = logging.getLogger(__name__)


def open_device(gpu: bool, threads: int) -> torch.device:
    torch.set_num_threads(threads)
    if not gpu:
        _keep_freed_memory()
        return torch.device("cpu")
    # cuDNN builds a plan for every new shape, and decoding meets many.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.device("cuda", 0)


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy an array to the device.

    A GPU's copy goes through pinned memory, so that it holds up neither this thread nor others'
    launches.
    """
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def is_hopper() -> bool:
    """Whether the GPU is an H100 or H200, whose shared memory the attention kernels' tiles fill."""
    return torch.cuda.get_device_capability() == (9, 0)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available


def peak_gib(device: torch.device) -> float | None:
    """The peak GPU memory of this process's tensors, in GiB. None on a CPU."""
    return torch.cuda.max_memory_allocated(device) / 2**30 if device.type == "cuda" else None


def _keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default each large tensor faults in fresh pages."""
    trim_threshold, mmap_threshold = -1, -3
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(trim_threshold, 2**30)
        mallopt(mmap_threshold, 2**28)


def can_capture_cuda_graph(probe: Callable[[], object]) -> bool:
    """Run `probe`, and say whether it never waits for the GPU, as a router of experts may."""
    stream = _stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        probe()  # lets libraries set themselves up on this stream
        torch.cuda.set_sync_debug_mode("error")
        try:
            probe()
        except RuntimeError as error:
            log.info("Going on without CUDA graphs: %s", error)
            return False
        finally:
            torch.cuda.set_sync_debug_mode("default")
            stream.synchronize()
    return True


def capture_cuda_graph(step: Callable[[], None], pool: Any = None) -> Callable[[], None]:
    """A function that replays the kernels of `step`. Capturing them does not run them.

    A small model's step is a thousand small kernels, slower to launch than to run.

    Steps that leave their results only in tensors that exist may share a `pool` of memory.
    """
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool, _stream(), capture_error_mode="thread_local"):
        step()
    return graph.replay


@cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def use_compile_cache(folder: Path) -> None:
    """Put this process's Inductor and Triton caches in `folder`, and set its compiler options."""
    import torch._inductor.config  # takes a second, which stages that compile nothing are spared

    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder.resolve() / "compiled" / "inductor")
    os.environ["TRITON_CACHE_DIR"] = str(folder.resolve() / "compiled" / "triton")
    torch._inductor.config.compile_threads = 1
    torch._inductor.config.cpp.dynamic_threads = True  # ranks have fewer threads than warmup
    torch._dynamo.config.optimize_ddp = False  # it would cut the graphs that warmup compiled whole
    torch._dynamo.config.recompile_limit = 16  # the first, middle and last layers differ
    torch._dynamo.config.fail_on_recompile_limit_hit = True  # never go on uncompiled
    if torch.cuda.is_available():
        import triton

        triton.knobs.compilation.listener = _count_kernel


def use_compile_cache_copy(warm: Path, private: Path) -> None:
    """Use a private copy of the warmup stage's compile cache, so that warmup is its one writer."""
    if (warm / "compiled").exists():
        shutil.copytree(warm / "compiled", private / "compiled")
    use_compile_cache(private)


def compile_counts() -> dict[str, int]:
    """The graphs that this process traced, and how many graphs and kernels it had to compile."""
    from torch._dynamo.utils import counters

    inductor = counters["inductor"]
    missed = inductor["fxgraph_cache_miss"] + inductor["fxgraph_cache_bypass"]
    return {
        "graphs": counters["stats"]["unique_graphs"],
        "cache_hits": inductor["fxgraph_cache_hit"],
        "cache_misses": missed + counters["dflash"]["kernels_compiled"],
    }


def _count_kernel(*, cache_hit: bool, **_: object) -> None:
    torch._dynamo.utils.counters["dflash"]["kernels_compiled"] += not cache_hit
