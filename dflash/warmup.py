"""Stage warmup: compile every graph of training, one after another, and measure the rates.

Rows have a fixed shape, so this also finds the peak memory before any long work begins.
"""

import gc
import logging
import re
import shutil
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from dflash.config import Config
from dflash.data.shards import Document
from dflash.drafter.recipe import choose_schedule
from dflash.engines.builtin_ranks import load_capturer
from dflash.planning.experiment import Experiment
from dflash.planning.records import PeakFlops, WarmupRecord
from dflash.planning.topology import Rates
from dflash.stage import run_stage
from dflash.system import machine
from dflash.system.device import compile_counts, open_device, synchronize, use_compile_cache
from dflash.system.progress import Bar
from dflash.target.capture import Capturer
from dflash.target.head import load_embedding_and_head
from dflash.training.loader import Collator
from dflash.training.step import Trainer, build_trainer

log = logging.getLogger("dflash")

LISTED_FLOPS = {"H100 80GB HBM3": 989e12, "A100": 312e12}


def warmup(experiment: Experiment) -> WarmupRecord:
    """Check the target's logits, fill the compile cache, and time both sides on one row."""
    shutil.rmtree(
        experiment.paths.folder("warmup") / "compiled", ignore_errors=True
    )  # may be cut short
    use_compile_cache(experiment.paths.folder("warmup"))
    device = open_device(experiment.gpus > 0, machine.cores())
    config, shape, dtype = (
        experiment.config,
        experiment.target_shape,
        getattr(torch, experiment.dtype),
    )
    if experiment.compiles:
        log.info("Compiling. This takes a minute or two, once for each shape.")
    capture_row = _time_target(
        load_capturer(experiment, device, check=True), config, shape.vocab_size
    )
    target_graphs = compile_counts()["graphs"]
    gc.collect()
    if experiment.gpus:
        torch.cuda.reset_peak_memory_stats()
    shared = load_embedding_and_head(experiment.target_folder, shape.tied_head, device, dtype)
    spec, start = experiment.drafter_spec(shape), experiment.init_folder
    rates = Rates(
        capture_row,
        *_time_drafter(*build_trainer(config, spec, shared, start, experiment.compiles), config),
    )
    log.info("A row takes %.3g s to capture and %.3g s to train on.", capture_row, rates.train_row)
    peak_gib = torch.cuda.max_memory_allocated() / 2**30 if experiment.gpus else None
    compiled = compile_counts()["graphs"]
    return WarmupRecord(
        rates=rates,
        graphs={"target": target_graphs, "drafter": compiled - target_graphs},
        peak_gib=peak_gib,
        peak_flops=_peak_flops(device, dtype),
    )


def _peak_flops(device: torch.device, dtype: torch.dtype) -> PeakFlops:
    """What utilisation is measured against: the maker's dense bf16 rate, or a large matmul's."""
    name = torch.cuda.get_device_name() if device.type == "cuda" else ""
    if listed := [rate for card, rate in LISTED_FLOPS.items() if re.search(rf"\b{card}\b", name)]:
        return PeakFlops(rate=listed[0], basis="the GPU's listed bf16 rate")
    size = 8192 if name else 1024
    x = torch.randn(size, size, device=device, dtype=dtype)
    seconds = min(_seconds(lambda: x @ x.T.clone(), device) for _ in range(5))
    return PeakFlops(rate=2 * size**3 / seconds, basis="a large matmul on this device")


def _time_target(capturer: Capturer, config: Config, vocabulary: int) -> float:
    """The seconds of capturing a row."""
    rng, row_tokens = np.random.default_rng(0), config.train.row_tokens

    def seconds_a_token(lengths: Sequence[int]) -> float:
        tokens = (rng.integers(vocabulary, size=length, dtype=np.int32) for length in lengths)
        documents = [Document(own, np.ones(len(own), bool)) for own in tokens]
        return _seconds(lambda: capturer.states(documents), capturer.target.device) / sum(lengths)

    longest = config.data.max_length
    seconds_a_token([longest] * (row_tokens // longest))  # it compiles, and shows that those fit
    # Of unlike lengths, as real ones are: a target that cannot pack them pays for the padding.
    drawn = np.clip(
        rng.lognormal(np.log(min(550, longest / 2)), 0.7, row_tokens), 2, longest
    ).astype(int)
    lengths = drawn[drawn.cumsum() <= row_tokens].tolist()
    return row_tokens * min(seconds_a_token(lengths) for _ in range(2))


def _time_drafter(trainer: Trainer, collator: Collator, config: Config) -> tuple[float, float]:
    """The seconds of a row and of an update. Validation runs the same graphs as training."""
    length, phases = config.data.max_length, choose_schedule(config).phases
    phases += phases[-1:] * 3
    rows, updates = [], []
    with Bar("warmup", len(phases), "step") as bar:
        for phase in phases:
            batch = collator.random(phase, length, prompt=length // 4)
            rows.append(_seconds(partial(trainer.accumulate, batch), collator.device))
            updates.append(_seconds(lambda: trainer.update(lr=0.0), collator.device))
            bar.show(len(rows))
    return statistics.median(rows[-3:]), statistics.median(updates[-3:])


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


if __name__ == "__main__":
    run_stage(WarmupRecord, warmup)
