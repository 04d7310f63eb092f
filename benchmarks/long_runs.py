"""Recipes for long runs and sampled traffic, at equal seconds. Prints lines of JSON.

An arm is the standard task with some changes, joined by `+`. A short pilot gives its number of
steps. Every drafter is then scored on the same replies of the target, at each temperature, by
teacher forcing. That is what a server accepts of greedy drafts, without the luck of another sample.
With --vllm a real server scores it too, as `engines.vllm` sets it up. Give it the GPU to itself.

    python benchmarks/long_runs.py DATA_FOLDER [OVERLAY...] [--arms fast dspark+wide+sampled]
"""

import json
import statistics
import zlib
from contextlib import nullcontext
from dataclasses import replace
from functools import reduce
from typing import Any

import standard_task
from distances import Teacher, trained_on_distance
from standard_task import HOME, TESTS, Task

from dflash.data.reader import Tally
from dflash.engines.builtin import load_target
from dflash.engines.decoder import SpeculativeDecoder
from dflash.engines.interface import Request
from dflash.formats.weights import load_drafter
from dflash.measure.counters import answer_on_vllm
from dflash.measure.forcing import Text, teacher_forced
from dflash.measure.scoring import acceptance
from dflash.planning.experiment import Experiment
from dflash.planning.overlays import overlaid, read_overlay
from dflash.planning.paths import STARTER
from dflash.system import machine
from dflash.system.device import open_device
from dflash.tokens.prompts import PromptReader
from dflash.tokens.sampling import Sampling
from dflash.tokens.template import Template
from dflash.training.metrics import read_metrics

TEMPERATURES, PILOT_STEPS, SAMPLES = (0.0, 0.7, 1.0), 200, 2  # of each prompt, on a server
FEW, FEW_CALLS, OPENER_WORDS = HOME / "few.jsonl", 300, 8
DEFAULT_OPENERS = read_overlay(STARTER / "config/config.yaml")["data"]["openers"]
DISTANCE = "tv"  # see distances.py. Its steps are dearer than they need be, and get no pilot.
SETTINGS: dict[str, dict[str, Any]] = {
    **{name: {} for name in ("like-theirs", DISTANCE)},
    **{recipe: {"train": {"recipe": recipe}} for recipe in ("fast", "faster")},
    **{head: {"drafter": {"architecture": head}} for head in ("dspark", "dflash2")},
    "wide": {"train": {"row_tokens": 10240}},
    "sampled": {"data": {"temperature": 0.7}},
    "hot": {"data": {"temperature": 1.0}},
    # Only the target's own prompts, about as many tokens of each kind.
    "own": {"data": {"sources": [], "openers": DEFAULT_OPENERS, "self_prompts": 12288}},
    "own-bundled": {"data": {"sources": [], "openers": ["bundled"], "self_prompts": 8192}},
    "few": {"data": {"sources": [str(FEW)]}},  # a user who has few calls
}
ARMS = ["fast", "sampled", "own", "own-bundled", "few", "few+like-theirs"]
ARMS += ["sampled+tv", "dspark+wide+sampled", "dflash2+wide+sampled"]


def train(task: Task, changes: list[str], seed: int, steps: int) -> tuple[Experiment, float]:
    """Gives the seconds of its steps too."""
    name = "-".join(["long", *changes, str(seed)])
    own = {"seed": zlib.crc32(name.encode()) >> 1, "train": {"steps": steps}}  # no key has a patch
    settings = reduce(overlaid, (SETTINGS[change] for change in changes), own)
    if "like-theirs" in changes:  # the target's own prompts begin as those of the source do
        questions = (json.loads(line)["question"] for line in FEW.read_text().splitlines())
        openers = [" ".join(one.split()[:OPENER_WORDS]) for one in questions]
        settings = overlaid(settings, {"data": {"openers": openers}})
    teacher = DISTANCE in changes and Teacher(task.run(name, settings, "validate"))
    with trained_on_distance(teacher) if teacher else nullcontext():
        experiment = task.run(name, settings, "export")
    return experiment, read_metrics(experiment.paths.metrics)[-1]["seconds"]


class Tests:
    """The test prompts at each temperature, and the target's replies."""

    def __init__(self, experiment: Experiment) -> None:
        self.target = load_target(experiment, open_device(experiment.gpus > 0, machine.cores()))
        template = Template.load(experiment.target_folder, experiment.config.target)
        reader = PromptReader(experiment.config, template, experiment.target_shape.max_positions)
        self.stops, self.asked = template.stop_tokens, dict[tuple[float, str], list[Request]]()
        self.texts: list[list[Text]] = []
        for name in TESTS:
            prompts = reader.of_files([(HOME / f"{name}.jsonl", None)], Tally())
            for temperature in TEMPERATURES:
                sampling = Sampling.of(self.stops, temperature)
                self.asked[temperature, name] = asked = [
                    replace(Request.of(one, seed), sampling=sampling)
                    for seed, one in enumerate(prompts)
                ]
                pairs = zip(asked, SpeculativeDecoder(self.target).decode(asked), strict=True)
                self.texts.append([(one.prompt, said.tokens) for one, said in pairs])

    def forced(self, experiment: Experiment) -> dict[float, dict[str, float]]:
        drafter = load_drafter(experiment.paths.drafter, self.target.device, self.target.dtype)
        replies = (teacher_forced(self.target, [drafter], texts)[0] for texts in self.texts)
        block = drafter.spec.block_size
        return self._by_temperature([acceptance(one, block).acceptance_length for one in replies])

    def served(self, experiment: Experiment) -> dict[float, dict[str, float]]:
        groups = [own * (SAMPLES if key[0] else 1) for key, own in self.asked.items()]
        answered = answer_on_vllm(experiment, self.stops, groups)
        return self._by_temperature([one.counters.acceptance_length for one in answered])

    def _by_temperature(self, lengths: list[float | None]) -> dict[float, dict[str, float]]:
        """Each test set's acceptance length, and their mean."""
        of = dict(zip(self.asked, lengths, strict=True))
        found = {t: {name: of[t, name] or 1 for name in TESTS} for t in TEMPERATURES}
        return {t: {"mean": statistics.fmean(own.values())} | own for t, own in found.items()}


def main() -> None:
    parser = standard_task.parser("Compare recipes for long runs and sampled traffic.")
    parser.add_argument("--seconds", type=float, default=30, help="of each run's steps")
    parser.add_argument("--arms", nargs="+", default=ARMS, help=f"of {', '.join(SETTINGS)}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--vllm", action="store_true", help="score on engines.vllm too")
    options = parser.parse_args()
    task = Task(options)
    lines = (options.data / "gsm8k_train.jsonl").read_text().splitlines(keepends=True)
    FEW.write_text("".join(lines[:FEW_CALLS]))
    tests, few = Tests(task.run("long", {}, "validate")), task.steps(PILOT_STEPS)
    for arm in options.arms:
        changes = arm.split("+")
        pilot = train(task, [one for one in changes if one != DISTANCE], 0, few)[1]
        steps = max(1, round(few * options.seconds / pilot))
        for seed in options.seeds:
            experiment, seconds = train(task, changes, seed, steps)
            line = {"arm": arm, "seed": seed, "steps": steps, "seconds": round(seconds, 1)}
            print(json.dumps(line | {"forced": tests.forced(experiment)}), flush=True)
            if options.vllm:
                print(json.dumps(line | {"served": tests.served(experiment)}), flush=True)


if __name__ == "__main__":
    main()
