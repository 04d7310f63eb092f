"""CUDA graphs: a small model's step is a thousand small kernels, slower to launch than to run."""

import logging
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

log = logging.getLogger(__name__)


def can_record(probe: Callable[[], object]) -> bool:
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


def record(step: Callable[[], None], pool: Any = None) -> Callable[[], None]:
    """A function that repeats the kernels of `step`, which has not been run by recording it.

    Steps that leave their results only in tensors that exist may share a `pool` of memory.
    """
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool, _stream(), capture_error_mode="thread_local"):
        step()
    return graph.replay


@cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
