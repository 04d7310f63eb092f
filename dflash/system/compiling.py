"""The compile cache: warmup is its one writer, and each rank reads a private copy."""

import os
import shutil
from pathlib import Path

import torch
import torch._inductor.config
from torch._dynamo.utils import counters


def use_cache(folder: Path) -> None:
    """Compile into `folder`, in this process alone."""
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


def use_copy(warm: Path, private: Path) -> None:
    if (warm / "compiled").exists():
        shutil.copytree(warm / "compiled", private / "compiled")
    use_cache(private)


def counts() -> dict[str, int]:
    """The graphs that this process traced, and how many graphs and kernels it had to compile."""
    inductor = counters["inductor"]
    missed = inductor["fxgraph_cache_miss"] + inductor["fxgraph_cache_bypass"]
    return {
        "graphs": counters["stats"]["unique_graphs"],
        "cache_hits": inductor["fxgraph_cache_hit"],
        "cache_misses": missed + counters["dflash"]["kernels_compiled"],
    }


def _count_kernel(*, cache_hit: bool, **_: object) -> None:
    counters["dflash"]["kernels_compiled"] += not cache_hit
