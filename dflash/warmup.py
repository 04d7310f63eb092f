"""Stage warmup: compile every graph of training, one after another, and measure the rates.

Rows have a fixed shape, so this also finds the peak memory before any long work begins.
"""

import gc
import logging
import shutil
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from dflash.catalog.engines import BUILTIN
from dflash.catalog.gpus import listed_flops
from dflash.checks.states import Trial
from dflash.config import Config
from dflash.drafter.recipe import choose_schedule
from dflash.engines.builtin import load_capturer
from dflash.engines.engine import Placement
from dflash.engines.lookup import load_engine
from dflash.planning.experiment import Experiment
from dflash.planning.records import PeakFlops, WarmupRecord
from dflash.planning.topology import Rates
from dflash.planning.train_state import spec_to_train
from dflash.runtime.spool import spool_home
from dflash.stage import run_stage
from dflash.system import machine
from dflash.system.device import (
    compile_counts,
    open_device,
    peak_gib,
    synchronize,
    use_compile_cache,
)
from dflash.system.progress import Bar
from dflash.target.head import load_embedding_and_head
from dflash.target.storing import Capturing
from dflash.tokens.excerpts import Excerpt
from dflash.training.loader import Collator
from dflash.training.step import Trainer, build_trainer

log = logging.getLogger("dflash")


def warmup(experiment: Experiment) -> WarmupRecord:
    """Check the target's engine, fill the compile cache, and time target and drafter on a row."""
    compiled_before = experiment.paths.folder("warmup") / "compiled"  # it may be cut short
    shutil.rmtree(compiled_before, ignore_errors=True)
    device = open_device(experiment.gpus > 0, machine.cores())
    if experiment.engines.capture != BUILTIN:  # first, so that it inherits none of our cache
        capture_row = _try_engine(experiment, device)
    use_compile_cache(experiment.paths.folder("warmup"))
    config, shape, dtype = (
        experiment.config,
        experiment.target_shape,
        getattr(torch, experiment.dtype),
    )
    if experiment.compiles:
        log.info("Compiling. This takes a minute or two, once for each shape.")
    if experiment.engines.capture == BUILTIN:
        capture_row = _time_target(
            load_capturer(experiment, device, check=True), experiment, device
        )
    target_graphs = compile_counts()["graphs"]
    gc.collect()
    if experiment.gpus:
        torch.cuda.reset_peak_memory_stats()
    shared = load_embedding_and_head(experiment.target_folder, shape.tied_head, device, dtype)
    spec, start = spec_to_train(experiment), experiment.init_folder
    rates = Rates(
        capture_row,
        *_time_drafter(*build_trainer(config, spec, shared, start, experiment.compiles), config),
    )
    log.info("A row takes %.3g s to capture and %.3g s to train on.", capture_row, rates.train_row)
    if peak := peak_gib(device):
        log.info("A drafter rank will take about %.1f GiB of its GPU.", peak)
    compiled = compile_counts()["graphs"]
    return WarmupRecord(
        rates=rates,
        graphs={"target": target_graphs, "drafter": compiled - target_graphs},
        peak_gib=peak,
        peak_flops=_peak_flops(device, dtype),
        engines=experiment.engines,
    )


def _peak_flops(device: torch.device, dtype: torch.dtype) -> PeakFlops:
    """The peak FLOP/s for utilisation: the maker's dense bf16 rate, or a large matmul's."""
    name = torch.cuda.get_device_name() if device.type == "cuda" else ""
    if listed := listed_flops(name):
        return PeakFlops(rate=listed, basis="the GPU's listed bf16 rate")
    size = 8192 if name else 1024
    x = torch.randn(size, size, device=device, dtype=dtype)
    seconds = min(_seconds(lambda: x @ x.T.clone(), device) for _ in range(5))
    return PeakFlops(rate=2 * size**3 / seconds, basis="a large matmul on this device")


def _try_engine(experiment: Experiment, device: torch.device) -> float:
    """Time the capture of a row on an external engine, and check its hidden states."""
    name, config, threads = experiment.engines.capture, experiment.config, torch.get_num_threads()
    gpus = machine.visible_gpus()[: min(experiment.gpus, experiment.engines.gpus_each(name))]
    place = Placement(experiment, "warmup", gpus, spool_home(config), threads)
    with load_engine(name, experiment).open_capturer(place) as capturer:
        seconds = _time_target(capturer, experiment, torch.device("cpu"), capturer.writers)
        trial = Trial.of(experiment, capturer)
    torch.set_num_threads(threads)
    trial.check(device)
    return seconds


def _time_target(
    capturer: Capturing, experiment: Experiment, device: torch.device, rows: int = 1
) -> float:
    """The seconds that the target takes to capture a row, when given `rows` at a time."""
    config, vocabulary = experiment.config, experiment.target_shape.vocab_size
    rng, row_tokens = np.random.default_rng(0), config.train.row_tokens

    def seconds_a_token(lengths: Sequence[int]) -> float:
        tokens = (rng.integers(vocabulary, size=length, dtype=np.int32) for length in lengths)
        excerpts = list(map(Excerpt.of_tokens, tokens))
        return _seconds(lambda: capturer.states(excerpts), device) / sum(lengths)

    longest = experiment.row_document
    seconds_a_token([longest] * (row_tokens // longest))  # it compiles, and shows that those fit
    # Of unlike lengths, as real ones are: a target that cannot pack them pays for the padding.
    drawn = np.clip(
        rng.lognormal(np.log(min(550, longest / 2)), 0.7, row_tokens), 2, longest
    ).astype(int)
    lengths = drawn[drawn.cumsum() <= rows * row_tokens].tolist()
    return row_tokens * min(seconds_a_token(lengths) for _ in range(2))


def _time_drafter(trainer: Trainer, collator: Collator, config: Config) -> tuple[float, float]:
    """The seconds that the drafter takes to train on a row, and for an optimizer update.

    Validation runs the same graphs as training.
    """
    length = min(config.data.longest, config.train.row_tokens)
    phases = choose_schedule(config).phases
    phases += phases[-1:] * 3
    rows, updates = [], []
    with Bar("warmup", len(phases), "step") as bar:
        for phase in phases:
            batch = collator.random(phase, length, prompt=length // 4)
            rows.append(_seconds(partial(trainer.accumulate, batch), collator.device))
            updates.append(_seconds(lambda: trainer.update(lr=0.0), collator.device))
            bar.show(len(rows))
    if collator.device.type == "cuda":
        # The peak is in a step's later rows: beside its gradients, and the prefetched rows.
        queued = [batch.states.clone() for _ in range(collator.prefetch)]
        trainer.accumulate(batch)
        trainer.accumulate(batch)
        del queued
    return statistics.median(rows[-3:]), statistics.median(updates[-3:])


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


if __name__ == "__main__":
    run_stage(WarmupRecord, warmup)
