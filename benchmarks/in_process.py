"""The workflow's stages and their one rank, all in this process.

A short run's imports and compiles take several times as long as its steps. Here a series of runs
pays for them once. Results, and the seconds that steps take, are those of the workflow.
"""

import gc
import pkgutil
import runpy
import sys
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from dflash.planning.experiment import Experiment
from dflash.planning.origins import remember_origins
from dflash.planning.paths import RANKS, RESULTS, SAVED
from dflash.planning.topology import Layout
from dflash.runtime.job import Job, ShardTask, Status, TrainTask
from dflash.runtime.rank import Rank
from dflash.sweep import ALONE, IN_LANES, SHARED, is_due
from dflash.system import machine
from dflash.system.device import use_compile_cache

STAGES = (*SHARED, *IN_LANES, *ALONE)
WORKED: dict[str, float] = {}  # the seconds of each stage's latest rank, without its start-up


def _launch(
    experiment: Experiment,
    layout: Layout,
    entry_points: dict[str, str],
    task: ShardTask | TrainTask,
    bar: tuple[str, int | None, str],
    *_: Any,
) -> list[Status]:
    if layout.ranks * layout.nodes > 1:
        raise SystemExit("This benchmark is for one device. Set CUDA_VISIBLE_DEVICES to one GPU.")
    job = Job(
        experiment=experiment,
        layout=layout,
        entry_points=entry_points,
        task=task,
        folder=RANKS,
        cores=machine.cores(),
    )
    rank = Rank(job, 0)
    rank.status.result = result = pkgutil.resolve_name(entry_points[rank.role])(rank)
    WORKED[bar[0]] = result.progress.seconds if result.progress else result.seconds
    return [rank.status]


def _use_one_compile_cache(_: Path) -> None:
    use_compile_cache(RESULTS / "cache/benchmarks")
    torch._dynamo.config.recompile_limit = 256  # each shape of the series adds its graphs


@patch("dflash.system.device.use_compile_cache", _use_one_compile_cache)
@patch("dflash.engines.builtin.use_compile_cache_copy", lambda *_: None)
@patch("dflash.training.loop.use_compile_cache_copy", lambda *_: None)
@patch("dflash.stage.leave", lambda: None)
@patch("dflash.corpus.on_ranks.launch", _launch)
@patch("dflash.runtime.supervisor.launch", _launch)
def run_stages(experiment: Experiment, last: str) -> None:
    _use_one_compile_cache(Path())
    remember_origins(experiment)
    experiment.save()
    for stage in STAGES[: STAGES.index(last) + 1]:
        if is_due(experiment, stage):
            torch._dynamo.utils.counters.clear()  # or it would warn of earlier stages' compiles
            with patch.object(sys, "argv", ["", f"--experiment={experiment.paths.home / SAVED}"]):
                runpy.run_module(f"dflash.{stage}", run_name="__main__")
            gc.collect()
            torch.cuda.empty_cache()
