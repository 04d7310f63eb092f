"""An experiment, run and served in the current folder, and what it is charged."""

import json
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import in_process
import shapes

from dflash.config import DrafterConfig
from dflash.drafter.spec import DrafterSpec, design_drafter
from dflash.engines.address import keyed_port
from dflash.engines.engine import Program
from dflash.engines.process import serving
from dflash.engines.vllm import VllmServer
from dflash.planning.cost import flops_by_step
from dflash.planning.experiment import Experiment
from dflash.planning.overlays import read_config
from dflash.planning.paths import RESULTS, SAVED
from dflash.planning.records import TrainRecord
from dflash.planning.resolve import plan_experiment
from dflash.target.spec import shape_of
from dflash.tokens.shards import Document, Shard

SMALL_TASK = Path(__file__).with_name("small-task.yaml")
# In an H100's second, from docs/performance.md: tokens, tokens, and the standard step's FLOPs.
GENERATED_AT_8B, CAPTURED_AT_8B, TRAINED_AT_8B = 10_815, 39_700, 288.1e12 * 25_400 / 12_288


def plan(name: str, settings: dict[str, Any], overlays: list[Path], afresh: bool) -> Experiment:
    """With `afresh`, it will reuse no costly work."""
    own = _overlay(name, settings)
    experiment = plan_experiment(read_config([Path("config/config.yaml"), *overlays, own]))
    experiment.forced.extend(["generate", "capture", "train", "evaluate"] * afresh)
    return experiment


def run(
    name: str, settings: dict[str, Any], overlays: list[Path], rule: str, afresh: bool = False
) -> Experiment:
    """Its stages up to `rule`, in this process."""
    in_process.run_stages(experiment := plan(name, settings, overlays, afresh), rule)
    return experiment


def run_workflow(
    name: str, settings: dict[str, Any], overlays: list[Path], *words: str
) -> Experiment:
    """As a user would, start-ups and all. `words` are Snakemake's: a rule, and flags."""
    command = [sys.executable, "-m", "snakemake", *words, "--cores", "all", "--configfile"]
    subprocess.run([*command, *overlays, _overlay(name, settings)], check=True, stdout=sys.stderr)
    return Experiment.model_validate_json((RESULTS / name / SAVED).read_bytes())


def _overlay(name: str, settings: dict[str, Any]) -> Path:
    path = RESULTS / name / "settings.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(settings | {"name": name}))
    return path


@contextmanager
def served(program: Program, words: list[str], log: Path) -> Iterator[VllmServer]:
    """`vllm serve` with these words, on a loopback port that other clients can reach too."""
    with keyed_port("") as port:
        command = [*program.command, "serve", *words]
        with serving("vllm", command, replace(port, key=""), log, "", program.env):
            yield VllmServer(port.url)


def corpus(experiment: Experiment) -> Iterator[Document]:
    for path in sorted(experiment.paths.folder("generate").glob("shard-*.arrow")):
        yield from Shard(path)


def spec_at_8b(drafter: DrafterConfig) -> DrafterSpec:
    return design_drafter(drafter, shape_of(shapes.config("8b")), spare_token=16)


def seconds_at_8b(experiment: Experiment) -> float:
    """As if it had reused nothing. Prompts are free, and states are captured once.

    A trained token is charged by its arithmetic, so rows with more slots to a token cost more.
    """
    counts = [(int(one.supervised.sum()), len(one.tokens)) for one in corpus(experiment)]
    generated, captured = map(sum, zip(*counts, strict=True))
    config = experiment.config.changed(train={"steps": TrainRecord.read(experiment.paths).steps})
    row = statistics.mean(flops_by_step(config, spec_at_8b(config.drafter), captured / len(counts)))
    trained = config.train.steps * config.train.rows_per_step * row
    return generated / GENERATED_AT_8B + captured / CAPTURED_AT_8B + trained / TRAINED_AT_8B
