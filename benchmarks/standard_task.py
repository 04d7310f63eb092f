"""The standard task: its part of the public files, its runs, and their score.

Every run is an ordinary experiment in the project's folder, so they share text and states.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import runs

from dflash.data.reader import Tally, read_conversations
from dflash.planning.experiment import Experiment
from dflash.planning.overlays import read_config
from dflash.planning.records import EvaluateRecord
from dflash.sources import model_folder
from dflash.tokens.template import Template

TASK, HOME = Path(__file__).with_name("standard-task.yaml"), Path("results/standard-task")
TESTS, LONGEST_PROMPT, TRAINING_PROMPTS = ("gsm8k_test", "humaneval", "mt_bench"), 128, 4096


def parser(description: str) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    files = ", ".join(f"{name}.jsonl" for name in ("gsm8k_train", *TESTS))
    made.add_argument("data", type=Path, help=f"the folder of {files}")
    made.add_argument("overlays", type=Path, nargs="*", help="laid over standard-task.yaml")
    made.add_argument("--scale", type=float, default=1.0, help="of all steps, for a quick check")
    return made


class Task:
    def __init__(self, options: argparse.Namespace) -> None:
        self.config = read_config([Path("config/config.yaml"), TASK, *options.overlays])
        self.overlays = [TASK, self._write_sources(options.data), *options.overlays]
        self._scale = options.scale

    def steps(self, count: float) -> int:
        return max(1, round(count * self._scale))

    def run(
        self, name: str, settings: dict[str, Any], rule: str, afresh: bool = False
    ) -> Experiment:
        untimed = {"evaluate": {"timed_prompts": 0}}
        return runs.run(name, untimed | settings, self.overlays, rule, afresh)

    def _write_sources(self, folder: Path) -> Path:
        """Gives an overlay that names them."""
        target = self.config.target
        template = Template(model_folder(target.model, target.revision), target.thinking)
        lines = (folder / "gsm8k_train.jsonl").read_bytes().splitlines(keepends=True)
        HOME.mkdir(parents=True, exist_ok=True)
        (HOME / "gsm8k_train.jsonl").write_bytes(b"".join(lines[:TRAINING_PROMPTS]))
        for name in TESTS:
            chats = read_conversations(folder / f"{name}.jsonl", lambda chat: chat, Tally())
            asked = (chat.before(chat.reply_turns()[0]) for chat in chats)
            short = (one for one in asked if len(template.prompt(one)) <= LONGEST_PROMPT)
            rows = (json.dumps({"messages": one.messages}) + "\n" for one in short)
            (HOME / f"{name}.jsonl").write_text("".join(rows))
        settings = {
            "data": {"sources": [str(HOME / "gsm8k_train.jsonl")]},
            "evaluate": {"sources": [str(HOME / f"{name}.jsonl") for name in TESTS]},
        }
        (HOME / "sources.json").write_text(json.dumps(settings))
        return HOME / "sources.json"


def scores(experiment: Experiment) -> dict[str, float]:
    datasets = EvaluateRecord.read(experiment.paths).datasets
    return {name: datasets[name].acceptance_length for name in TESTS}


def score(experiment: Experiment) -> float:
    return statistics.mean(scores(experiment).values())
