"""An experiment, run in the current folder, and what it is charged."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import in_process

from dflash.data.shards import Document, Shard
from dflash.planning.experiment import Experiment
from dflash.planning.overlays import read_config
from dflash.planning.paths import RESULTS, SAVED
from dflash.planning.records import TrainRecord
from dflash.planning.resolve import plan_experiment


class Tokens(NamedTuple):
    generated: float
    captured: float
    trained: float


RATES_AT_8B = Tokens(10_815, 39_700, 25_400)  # in an H100's second, from docs/performance.md


def run(
    name: str, settings: dict[str, Any], overlays: list[Path], rule: str, afresh: bool = False
) -> Experiment:
    """Its stages up to `rule`, in this process. With `afresh`, it reuses no costly work."""
    own = _overlay(name, settings)
    experiment = plan_experiment(read_config([Path("config/config.yaml"), *overlays, own]))
    experiment.forced.extend(["generate", "capture", "train", "evaluate"] * afresh)
    in_process.run_stages(experiment, rule)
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


def corpus(experiment: Experiment) -> Iterator[Document]:
    for path in sorted(experiment.paths.folder("generate").glob("shard-*.arrow")):
        yield from Shard(path)


def tokens(experiment: Experiment) -> Tokens:
    """As if it had reused nothing. Prompts are free, and states are captured once."""
    counts = [(int(one.supervised.sum()), len(one.tokens)) for one in corpus(experiment)]
    train, steps = experiment.config.train, TrainRecord.read(experiment.paths).steps
    return Tokens(
        generated=sum(reply for reply, _ in counts),
        captured=sum(length for _, length in counts),
        trained=steps * train.rows_per_step * train.row_tokens,
    )


def seconds_at_8b(experiment: Experiment) -> float:
    return sum(count / rate for count, rate in zip(tokens(experiment), RATES_AT_8B, strict=True))
