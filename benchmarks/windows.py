"""Acceptance by the drafter's window and by the length of the prompt. Prints lines of JSON.

Each arm trains small-task.yaml with the OVERLAYs, which name the data. It is then scored on
each file of --prompts, such as traffic.py writes, in our engine or with --vllm in a real server.

    python benchmarks/windows.py OVERLAY... --arms auto 0 256 512+full dspark:auto --prompts FILE...
"""

import argparse
import json
from pathlib import Path
from typing import Any

import runs
import torch

from dflash.data.reader import Tally
from dflash.engines.builtin import load_target
from dflash.engines.decoder import Proposer, SpeculativeDecoder
from dflash.engines.interface import Request
from dflash.formats.config import read_spec
from dflash.formats.weights import load_drafter
from dflash.measure.counters import answer_on_vllm
from dflash.measure.scoring import acceptance
from dflash.planning.experiment import Experiment
from dflash.system import machine
from dflash.system.device import open_device
from dflash.tokens.prompts import PromptReader
from dflash.tokens.template import Template


def settings_of(arm: str, seed: int) -> dict[str, Any]:
    """An arm is [HEAD:]WINDOW[+full]. With `full`, the middle layer has no window."""
    head, _, rest = arm.rpartition(":")
    window, _, full = rest.partition("+")
    drafter = {"architecture": head or "dflash", "full_layers": [2] * bool(full)}
    drafter["sliding_window"] = int(window) if window.isdecimal() else window
    return {"seed": seed, "drafter": drafter, "bench": {"engine": "none"}}


def in_our_engine(
    experiment: Experiment, groups: list[list[Request]], folder: Path
) -> list[float | None]:
    device = open_device(experiment.gpus > 0, machine.cores())
    drafter = load_drafter(folder, device, getattr(torch, experiment.dtype))
    target = load_target(experiment, device, drafter.spec.target_layer_ids)
    decoder = SpeculativeDecoder(target, Proposer(drafter, target))
    return [acceptance(decoder.decode(own), decoder.block).acceptance_length for own in groups]


def score(experiment: Experiment, files: list[Path], on_vllm: bool) -> dict[str, float]:
    drafter = experiment.paths.drafter
    template = Template.load(experiment.target_folder, experiment.config.target)
    reader = PromptReader(experiment.config, template, experiment.target_shape.max_positions)
    prompts = (reader.of_files([(path, None)], Tally()) for path in files)
    groups = [[Request.of(one, index) for index, one in enumerate(own)] for own in prompts]
    if on_vllm:
        answered = answer_on_vllm(experiment, template.stop_tokens, groups, drafter)
        lengths = [one.counters.acceptance_length for one in answered]
    else:
        lengths = in_our_engine(experiment, groups, drafter)
    return {path.stem: round(length or 1, 3) for path, length in zip(files, lengths, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure acceptance by window and by context.")
    parser.add_argument("overlays", type=Path, nargs="+")
    parser.add_argument("--arms", nargs="+", default=["auto"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--prompts", type=Path, nargs="*", default=[])
    parser.add_argument("--vllm", action="store_true", help="that of engines.vllm.command")
    options = parser.parse_args()
    overlays = [runs.SMALL_TASK, *options.overlays]
    for seed in options.seeds:
        for arm in options.arms:
            name = "-".join(["window", *arm.replace("+", ":").split(":"), str(seed)])
            experiment = runs.run(name, settings_of(arm, seed), overlays, "export")
            window = read_spec(experiment.paths.drafter)[0].sliding_window
            about = {"arm": arm, "seed": seed, "window": window, "vllm": options.vllm}
            print(json.dumps(about | score(experiment, options.prompts, options.vllm)), flush=True)


if __name__ == "__main__":
    main()
