"""Why every device has its own process: the same work in threads, and in processes.

Three workers call one compiled function, forward and backward, on a cold cache; two of them bring
shapes not seen before. In threads this is a race, so several tries are made. Needs a C++ compiler.

    python benchmarks/thread_race.py [--tries 4]
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import torch

SHAPES = [[8], [16, 24], [40, 48]]
SECONDS = 15.0


def layer(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Its backward pass adds two products, which torch fuses by tracing them with FX."""
    return (torch.nn.functional.silu(x @ weight) @ weight).square().mean()


def worker(function: Callable, rows: list[int]) -> str:
    weight, end = torch.randn(64, 64, requires_grad=True), time.monotonic() + SECONDS
    try:
        while time.monotonic() < end:
            for count in rows:
                function(torch.randn(count, 64), weight).backward()
    except Exception as error:
        return str(error).splitlines()[0]
    return ""


def in_threads(shapes: list[list[int]]) -> list[str]:
    """Run a thread for each list of shapes in this process, and give their errors."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(len(shapes)) as threads:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        function = torch.compile(layer, dynamic=False)
        function(torch.randn(8, 64), torch.randn(64, 64, requires_grad=True)).backward()
        return [error for error in threads.map(worker, [function] * len(shapes), shapes) if error]


def main() -> None:
    parser = argparse.ArgumentParser(description="The threaded compile race, for contrast.")
    parser.add_argument("--tries", type=int, default=4)
    tries = parser.parse_args().tries
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    layouts = {"three threads": [SHAPES], "three processes": [[rows] for rows in SHAPES]}
    for name, processes in layouts.items():
        for attempt in range(1, tries + 1):
            with ProcessPoolExecutor(len(processes), multiprocessing.get_context("spawn")) as pool:
                errors = [error for found in pool.map(in_threads, processes) for error in found]
            print(f"{name}, try {attempt}: {errors[0] if errors else 'no error'}", flush=True)


if __name__ == "__main__":
    main()
