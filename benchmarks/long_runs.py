"""Recipes for long runs and sampled traffic, at equal seconds. Prints lines of JSON.

On the standard task, a short pilot gives each arm's number of steps. Every drafter is then scored
on the same replies of the target, at each temperature, by teacher forcing. That is what a server
accepts of greedy drafts, without the luck of another sample. Give it the GPU to itself.

    python benchmarks/long_runs.py DATA_FOLDER [OVERLAY...] [--seconds 30] [--arms fast sooner]
"""

import json
import statistics
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple
from unittest.mock import patch

import standard_task
from distances import Teacher, trained_on_distance
from standard_task import HOME, TESTS, Task

from dflash.data.reader import Tally
from dflash.drafter.recipe import RECIPES
from dflash.engines.builtin import load_target
from dflash.engines.decoder import SpeculativeDecoder
from dflash.engines.interface import Request
from dflash.formats.weights import load_drafter
from dflash.measure.forcing import Text, teacher_forced
from dflash.measure.scoring import acceptance
from dflash.planning.experiment import Experiment
from dflash.system import machine
from dflash.system.device import open_device
from dflash.tokens.prompts import PromptReader
from dflash.tokens.sampling import Sampling
from dflash.tokens.template import Template
from dflash.training.metrics import read_metrics

TEMPERATURES, PILOT_STEPS = (0.0, 0.7, 1.0), 100
SOONER = (0.15, 4), (0.4, 8)
FEW, FEW_CALLS, OPENER_WORDS = HOME / "few.jsonl", 300, 8


class Arm(NamedTuple):
    settings: dict[str, Any]
    curriculum: tuple[tuple[float, int], ...] = RECIPES["fast"].curriculum
    distance: str = ""  # to the `label` or to the `target`: see distances.py
    pilot: str = ""  # the arm whose steps it gets, where its own are dearer than they need be
    is_like_theirs: bool = False  # the target's own prompts begin as those of the source do


SAMPLED = {"data": {"temperature": 0.7}}
OF_FEW = {"data": {"sources": [str(FEW)]}}  # a user who has few calls
ARMS = {"fast": Arm({}), "sooner": Arm({}, SOONER), "sampled": Arm(SAMPLED)}
ARMS["openers"] = Arm({"data": {"openers": ["bundled"]}})
ARMS |= {"few": Arm(OF_FEW), "like-theirs": Arm(OF_FEW, is_like_theirs=True)}
ARMS |= {f"tv-{to}": Arm(SAMPLED, distance=to, pilot="sampled") for to in ("label", "target")}
ARMS |= {
    f"{head}-{layers}": Arm(
        SAMPLED
        | {"drafter": {"architecture": head, "layers": layers}, "train": {"row_tokens": 10240}}
    )
    for head in ("dspark", "dflash2")
    for layers in (3, 5)
}


def train(task: Task, name: str, seed: int, steps: int) -> tuple[Experiment, float]:
    """Gives the seconds of its steps too."""
    arm = ARMS[name]
    settings = arm.settings | {"train": arm.settings.get("train", {}) | {"steps": steps}}
    settings["seed"] = 1000 * [*ARMS].index(name) + seed  # no cache key holds what is patched
    if arm.is_like_theirs:
        questions = (json.loads(line)["question"] for line in FEW.read_text().splitlines())
        openers = [" ".join(one.split()[:OPENER_WORDS]) for one in questions]
        settings["data"] = settings["data"] | {"openers": openers}
    teacher = Teacher(task.run("long", {}, "validate")) if arm.distance == "target" else None
    loss = trained_on_distance(teacher) if arm.distance else nullcontext()
    with loss, patch.dict(RECIPES, fast=replace(RECIPES["fast"], curriculum=arm.curriculum)):
        experiment = task.run(f"long-{name}-{seed}", settings, "export")
    return experiment, read_metrics(experiment.paths.metrics)[-1]["seconds"]


class Tests:
    """The target's replies to the test prompts, at each temperature."""

    def __init__(self, experiment: Experiment) -> None:
        self.target = load_target(experiment, open_device(experiment.gpus > 0, machine.cores()))
        template = Template.load(experiment.target_folder, experiment.config.target)
        reader = PromptReader(experiment.config, template, experiment.target_shape.max_positions)
        self.texts: dict[tuple[float, str], list[Text]] = {}
        for name in TESTS:
            prompts = reader.of_files([(HOME / f"{name}.jsonl", None)], Tally())
            for temperature in TEMPERATURES:
                sampling = Sampling.of(template.stop_tokens, temperature)
                asked = [
                    replace(Request.of(one, seed), sampling=sampling)
                    for seed, one in enumerate(prompts)
                ]
                replies = SpeculativeDecoder(self.target).decode(asked)
                pairs = zip(asked, replies, strict=True)
                self.texts[temperature, name] = [(one.prompt, said.tokens) for one, said in pairs]

    def scores(self, experiment: Experiment) -> dict[float, dict[str, float]]:
        """By temperature, each test set's acceptance length, and their mean."""
        drafter = load_drafter(experiment.paths.drafter, self.target.device, self.target.dtype)

        def length(texts: list[Text]) -> float:
            (replies,) = teacher_forced(self.target, [drafter], texts)
            return acceptance(replies, drafter.spec.block_size).acceptance_length or 1

        found = {t: {name: length(self.texts[t, name]) for name in TESTS} for t in TEMPERATURES}
        return {t: {"mean": statistics.fmean(own.values())} | own for t, own in found.items()}


def main() -> None:
    parser = standard_task.parser("Compare recipes for long runs and sampled traffic.")
    parser.add_argument("--seconds", type=float, default=30, help="of each run's steps")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=[*ARMS])
    parser.add_argument("--seeds", type=int, default=2)
    options = parser.parse_args()
    task = Task(options)
    lines = (options.data / "gsm8k_train.jsonl").read_text().splitlines(keepends=True)
    FEW.write_text("".join(lines[:FEW_CALLS]))
    tests, few = Tests(task.run("long", {}, "validate")), task.steps(PILOT_STEPS)
    for name in options.arms:
        pilot = train(task, ARMS[name].pilot or name, 0, few)[1]
        steps = max(1, round(few * options.seconds / pilot))
        for seed in range(1, options.seeds + 1):
            experiment, seconds = train(task, name, seed, steps)
            about = {"arm": name, "seed": seed, "steps": steps, "seconds": round(seconds, 1)}
            print(json.dumps(about | tests.scores(experiment)), flush=True)


if __name__ == "__main__":
    main()
