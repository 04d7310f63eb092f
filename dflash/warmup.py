"""Stage warmup: compile every graph of training, one after another, and measure the rates.

Rows have a fixed shape, so this also finds the peak memory before any long work begins.
"""

import gc
import logging
import shutil
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch

from dflash.data.shards import Document
from dflash.drafter.recipe import Recipe
from dflash.drafter.spec import DrafterSpec
from dflash.planning.experiment import Experiment
from dflash.planning.topology import Rates
from dflash.stage import run_stage
from dflash.system import machine
from dflash.system.device import compile_counts, open_device, synchronize, use_compile_cache
from dflash.system.progress import Bar
from dflash.target.capture import Capturer
from dflash.training.step import build

log = logging.getLogger("dflash")

LISTED_FLOPS = {"H100 80GB HBM3": 989e12, "A100": 312e12}


def warmup(experiment: Experiment) -> dict[str, Any]:
    """Fill the compile cache, and time the target and the drafter on one row."""
    shutil.rmtree(experiment.folder("warmup") / "compiled", ignore_errors=True)  # may be cut short
    use_compile_cache(experiment.folder("warmup"))
    device = open_device(experiment.gpus > 0, machine.cores())
    spec = experiment.drafter_spec(experiment.target_shape)
    if experiment.compiles:
        log.info("Compiling. This takes a minute or two, once for each shape.")
    capture_row = _time_target(experiment, device)
    target_graphs = compile_counts()["graphs"]
    gc.collect()
    if experiment.gpus:
        torch.cuda.reset_peak_memory_stats()
    rates = Rates(capture_row, *_warm_drafter(experiment, spec, device))
    log.info("A row takes %.3g s to capture and %.3g s to train on.", capture_row, rates.train_row)
    peak_gib = torch.cuda.max_memory_allocated() / 2**30 if experiment.gpus else None
    compiled = compile_counts()["graphs"]
    return {
        "rates": asdict(rates),
        "graphs": {"target": target_graphs, "drafter": compiled - target_graphs},
        "peak_gib": peak_gib,
        "peak_flops": _peak_flops(device, getattr(torch, experiment.dtype)),
    }


def _peak_flops(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """What utilisation is measured against: the maker's dense bf16 rate, or a large product's."""
    name = torch.cuda.get_device_name() if device.type == "cuda" else ""
    if listed := [rate for card, rate in LISTED_FLOPS.items() if card in name]:
        return {"rate": listed[0], "basis": "the card's listed bf16 rate"}
    size = 8192 if name else 1024
    x = torch.randn(size, size, device=device, dtype=dtype)
    seconds = min(_seconds(lambda: x @ x.T.clone(), device) for _ in range(5))
    return {"rate": 2 * size**3 / seconds, "basis": "a large matrix product on this device"}


def _time_target(experiment: Experiment, device: torch.device) -> float:
    capturer, row_tokens = Capturer.of(experiment, device), experiment.config.train.row_tokens
    rng, longest = np.random.default_rng(0), experiment.config.data.max_length

    def seconds_a_token(length: int) -> float:
        shape = row_tokens // length, length
        rows = rng.integers(experiment.target_shape.vocab_size, size=shape, dtype=np.int32)
        documents = [Document(tokens, np.ones(length, bool)) for tokens in rows]
        return _seconds(lambda: capturer.states(documents), device) / rows.size

    seconds_a_token(longest)  # it compiles, and shows that the longest conversation fits
    return row_tokens * min(seconds_a_token(min(512, longest)) for _ in range(2))


def _warm_drafter(
    experiment: Experiment, spec: DrafterSpec, device: torch.device
) -> tuple[float, float]:
    """The seconds of a row and of an update. Validation runs the same graphs as training."""
    trainer, batcher = build(experiment, spec, device)
    length = experiment.config.data.max_length
    shapes = Recipe.of(experiment.config).shapes
    shapes += shapes[-1:] * 3
    rows, updates = [], []
    with Bar("warmup", len(shapes), "step") as bar:
        for shape in shapes:
            batch = batcher.random(shape, length, prompt=length // 4)
            rows.append(_seconds(partial(trainer.accumulate, batch), device))
            updates.append(_seconds(lambda: trainer.update(lr=0.0), device))
            bar.show(len(rows))
    return statistics.median(rows[-3:]), statistics.median(updates[-3:])


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


if __name__ == "__main__":
    run_stage("warmup", warmup)
