"""The rule sweep: run the stages of several experiments, which share whatever their keys allow.

All that comes before training runs first, one experiment after another, with every GPU. Then they
train side by side, each in a lane with GPUs of its own.
"""

import argparse
import logging
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

from dflash.catalog.stages import stages_with
from dflash.errors import STOPPED, UserError, explain
from dflash.planning.experiment import Experiment
from dflash.planning.paths import LANE_VARIABLE, RESULTS, SAVED
from dflash.reporting.pages import write_index
from dflash.reporting.sweeps import read_sweeps
from dflash.stage import lock_folder
from dflash.system import machine
from dflash.system.files import write_json
from dflash.system.progress import start_log

log = logging.getLogger("dflash")

SHARED, IN_LANES, ALONE = (stages_with("in_sweep", how) for how in ("shared", "lane", "alone"))


class Sweep:
    def __init__(self, points: list[Experiment], lock: IO[bytes]) -> None:
        self.points, self.lock = points, lock
        self.running: set[subprocess.Popen] = set()
        self.stopping, self.failed = threading.Event(), list[str]()

    def run(self, gpus: list[str]) -> None:
        """Run every experiment's stages on these GPUs. One that fails to train stops no other."""
        for point in self.points:
            if not self._stages(point, SHARED):
                raise UserError(f"{point.config.name} failed before training, as it says above.")
        each = max(point.engines.gpus_each(point.engines.evaluate) for point in self.points)
        lanes, free = divide_gpus(self.points, gpus, each), queue.SimpleQueue[int]()
        for lane in range(len(lanes)):
            free.put(lane)

        alike = defaultdict(list)  # these train in one folder, so they take turns
        for point in self.points:
            alike[point.keys["train"]].append(point)

        def in_a_lane(points: list[Experiment]) -> list[Experiment]:
            lane = free.get()
            try:
                return [point for point in points if self._stages(point, IN_LANES, lane, lanes)]
            finally:
                free.put(lane)

        with ThreadPoolExecutor(len(lanes)) as pool:
            trained = [point for points in pool.map(in_a_lane, alike.values()) for point in points]
        for point in self.points:
            if not (point in trained and self._stages(point, ALONE)):
                self.failed.append(point.config.name)

    def stop(self, *_: object) -> None:
        self.stopping.set()
        for stage in list(self.running):
            stage.terminate()

    def _stages(
        self,
        point: Experiment,
        stages: list[str],
        lane: int = 0,
        lanes: list[list[str]] | None = None,
    ) -> bool:
        env, own = os.environ | {LANE_VARIABLE: str(lane)}, point
        if lanes and len(lanes) > 1:
            env["OMP_NUM_THREADS"] = str(max(1, machine.cores() // len(lanes)))
            env["CUDA_VISIBLE_DEVICES"] = ",".join(lanes[lane])
            own = point.model_copy(update={"gpus": len(lanes[lane])})
        for stage in stages:
            if self.stopping.is_set():
                raise UserError(STOPPED)
            if is_due(point, stage):
                log.info("%s: %s", point.config.name, stage)
                if self._call(own, stage, env):
                    return False
                # The next that shares this cache must not start it afresh.
                for other in (p for p in self.points if p.keys[stage] == point.keys[stage]):
                    other.forced[:] = [name for name in other.forced if name != stage]
        return True

    def _call(self, experiment: Experiment, stage: str, env: dict[str, str]) -> int:
        with tempfile.NamedTemporaryFile() as plan:
            Path(plan.name).write_text(experiment.model_dump_json(), encoding="utf-8")
            command = [sys.executable, "-m", f"dflash.{stage}", "--experiment", plan.name]
            # With the lock, so that the folder stays guarded if this process is killed.
            process = subprocess.Popen(command, env=env, pass_fds=[self.lock.fileno()])
            self.running.add(process)
            process.wait()
            self.running.remove(process)
        return process.returncode


def is_due(point: Experiment, stage: str) -> bool:
    """Whether an experiment's stage has to run, as Snakemake would judge it."""
    paths = point.paths
    is_trained = paths.record("train").exists() and "train" not in point.forced
    needed = point.needs("evaluate" if is_trained else "train")
    if (stage in SHARED and stage not in needed) or (
        stage == "bench" and not point.config.bench.wanted
    ):
        return False
    if stage in point.forced or not paths.marker(stage).exists():
        return True
    before = {"export": "train", "evaluate": "train", "bench": "export", "report": "export"}
    written = paths.marker(stage).stat().st_mtime
    return stage in before and written < paths.marker(before[stage]).stat().st_mtime


def divide_gpus(points: list[Experiment], gpus: list[str], each: int = 1) -> list[list[str]]:
    """Split the GPUs into equal groups (lanes), each of which trains one experiment at a time.

    There are as many as the experiments and the GPUs allow, but only one with streaming or several
    nodes. `each` is the number of GPUs that evaluate needs.
    """
    topologies = [point.config.topology for point in points]
    if any(one.mode == "streaming" or one.nodes > 1 for one in topologies):
        return [gpus]
    least = max(each, *(1 if one.drafters == "auto" else one.drafters for one in topologies))
    count = max(1, min(len({point.keys["train"] for point in points}), len(gpus) // least))
    size = len(gpus) // count
    return [gpus[lane * size : (lane + 1) * size] for lane in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m dflash.sweep", description=__doc__)
    parser.add_argument("--experiment", type=Path, required=True, help="as the workflow saves it")
    base = Experiment.model_validate_json(parser.parse_args().experiment.read_bytes())
    saved = [RESULTS / name / SAVED for name in base.points]
    points = [Experiment.model_validate_json(path.read_bytes()) for path in saved]
    name, paths = base.config.name, base.paths
    start_log("sweep", paths.log("sweep"))
    try:
        with lock_folder() as lock:
            sweep = Sweep(points, lock)
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, sweep.stop)
            paths.clear_home_markers("sweep")
            sweep.run([gpu.id for gpu in machine.visible_gpus()[: base.gpus]])
            write_index(RESULTS)
        if result := read_sweeps(RESULTS).get(name):
            write_json(paths.home / "sweep.json", result.model_dump())
            log.info("%s Open %s.", result.verdict, RESULTS / "index.html")
        if sweep.failed:
            raise UserError(
                f"{', '.join(sweep.failed)} failed, as their logs say. Mend that, or leave their "
                "values out of the sweep. The others are finished."
            )
        write_json(paths.marker("sweep"), {"version": 1})
    except (UserError, OSError) as error:
        log.error("Error: %s", explain(error) or error)
        sys.exit(1)


if __name__ == "__main__":
    main()
