"""`follow`, while a vLLM's traffic moves from maths to code to `rag`. Prints lines of JSON.

The server answers each round's calls. After the last round of each move it is restarted from
serve.yaml, and a drafter is trained from scratch on the whole log, in as many passes as the first
round made. All are scored on the server's replies to test prompts of that kind, and of maths, by
teacher forcing. Run it in a working folder.

GPU seconds are those of capture, the steps, judging and evaluate. The stages run in this process,
so they leave out start-ups, and bench is off.

    python benchmarks/drift.py DATA_FOLDER [OVERLAY...] --vllm ENV/bin/vllm
"""

import argparse
import ast
import itertools
import json
import random
import sysconfig
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import in_process
import runs
import torch
import traffic

from dflash.commands.follow import follow
from dflash.config import EngineConfig
from dflash.data.conversations import ConversationParser
from dflash.data.reader import Tally, read_conversations
from dflash.engines.builtin import load_target
from dflash.engines.vllm import Vllm
from dflash.follow.judge import judge
from dflash.follow.scores import Job
from dflash.follow.state import Home
from dflash.follow.workbench import Workbench
from dflash.formats.weights import load_drafter
from dflash.measure.forcing import teacher_forced
from dflash.measure.scoring import acceptance
from dflash.planning.experiment import Experiment
from dflash.planning.overlays import read_config
from dflash.planning.records import EvaluateRecord
from dflash.planning.resolve import plan_experiment
from dflash.system import machine
from dflash.system.device import open_device
from dflash.system.files import write_json
from dflash.tokens.prompts import PromptReader
from dflash.tokens.template import Template

KINDS, ROUNDS, TESTED = ("maths", "code", "rag"), 3, 256
HOME, LOG, SETTINGS = Home("drift"), Path("drift.jsonl"), Path("drift.json")
Session = tuple[dict[str, Any], list[str]]  # a first request, and the later questions


def functions(is_test: bool) -> list[str]:
    """Requests to write the standard library's documented functions. A test has its own files."""
    found, library = [], Path(sysconfig.get_path("stdlib"))
    paths = sorted(
        p for p in library.rglob("*.py") if {"test", "site-packages"}.isdisjoint(p.parts)
    )
    for path in (path for at, path in enumerate(paths) if (at % 8 == 0) == is_test):
        with suppress(SyntaxError):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
                    head = f'def {node.name}({ast.unparse(node.args)}):\n    """{text[:400]}"""'
                    found.append(f"Complete this Python function:\n\n{head}")
    return random.Random(0).sample(found, len(found))


def sessions(kind: str, data: Path, is_test: bool) -> Iterator[Session]:
    if kind == "rag":
        options = argparse.Namespace(seed=int(is_test), count=10**9)
        return traffic.rag_sessions(traffic.pages_of(is_test), options)
    lines = (data / f"gsm8k_{'test' if is_test else 'train'}.jsonl").read_text().splitlines()
    asked = functions(is_test) if kind == "code" else [json.loads(n)["question"] for n in lines]
    return (({"messages": [{"role": "user", "content": q}], "temperature": 0}, []) for q in asked)


class Service:
    """The server, with whichever drafter is in service."""

    def __init__(self, vllm: str, target: str, flags: Sequence[str], limit: int) -> None:
        self.target, self.flags, self.limit = target, flags, limit
        self.program = Vllm("vllm", EngineConfig(command=[vllm]), 1, Path()).find(None)
        self.running = ExitStack()

    def restart(self) -> None:
        self.running.close()
        file = HOME.path / "serve.yaml"
        given = ["--config", str(file)] if file.exists() else [self.target, *self.flags]
        words = [*given, "--served-model-name", "target"]
        served = runs.served(self.program, words, Path("drift.log"))
        self.server = self.running.enter_context(served)

    def answer(self, kind: str, source: Iterator[Session], calls: int, log: Path) -> float | None:
        """Play sessions of about so many calls into a log. Gives the server's acceptance length."""
        options = argparse.Namespace(kind=kind, model="target", url=f"{self.server.url}/v1")
        taken, before = (
            itertools.islice(source, calls // (1 + (kind == "rag"))),
            self.server.counters(),
        )

        def play(session: Session) -> list[dict[str, Any]]:
            return traffic.play(session[0] | {"max_tokens": self.limit}, session[1], options)

        with ThreadPoolExecutor(256) as pool, log.open("a") as file:
            for call in itertools.chain.from_iterable(pool.map(play, taken)):
                print(json.dumps(call), file=file)
        return self.server.counters().since(before).acceptance_length


def run_stages(experiment: Experiment, last: str) -> dict[str, float]:
    """Gives each stage's GPU seconds."""
    in_process.WORKED.clear()
    in_process.run_stages(experiment, last)
    evaluated = EvaluateRecord.read(experiment.paths).seconds if last == "report" else 0.0
    return in_process.WORKED | {"evaluate": evaluated}


def timed_judge(job: Job) -> dict[str, float]:
    start = time.perf_counter()
    judge(job)
    return {"judge": time.perf_counter() - start}


def one_round(overlays: list[Path]) -> dict[str, float]:
    """Gives each stage's GPU seconds."""
    seconds = Counter[str]()

    def call(_: Workbench, module: str, words: Sequence[str]) -> int:
        if module == "snakemake":
            files = ["config/config.yaml", *words[words.index("--configfile") + 1 :]]
            experiment = plan_experiment(read_config([*map(Path, files)]))
            seconds.update(run_stages(experiment, words[0].replace("all", "report")))
        else:
            seconds.update(timed_judge(Job.model_validate_json(words[0])))
        return 0

    with patch.object(Workbench, "_call", call):
        follow(overlays, once=True, cores="all")
    return seconds


def score(experiment: Experiment, logs: list[Path], folder: Path) -> dict[str, float]:
    """The acceptance length of the drafter in `folder`, on each log's replies."""
    device = open_device(experiment.gpus > 0, machine.cores())
    target = load_target(experiment, device)
    drafter = load_drafter(folder, device, getattr(torch, experiment.dtype))
    template = Template.load(experiment.target_folder, experiment.config.target)
    context, lengths = experiment.target_shape.max_positions, {}
    reader = PromptReader(experiment.config, template, context, keeps=True)
    parser = ConversationParser(experiment.data.columns, experiment.data.roles)
    for log in logs:
        asked = read_conversations(log, lambda one: one, Tally(), parser)
        calls = (last for one in asked for last in reader.of_session([one], Tally())[-1:])
        texts = [(one.tokens, one.logged) for one in calls if one.logged]
        (replies,) = teacher_forced(target, [drafter], texts)
        length = acceptance(replies, drafter.spec.block_size).acceptance_length
        lengths[log.stem] = round(length or 1, 3)
    return lengths


def show(figures: dict[str, Any], seconds: dict[str, float]) -> None:
    seconds = {"all": sum(seconds.values()), **seconds}
    print(
        json.dumps(figures | {"seconds": {k: round(v, 1) for k, v in seconds.items()}}), flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Follow traffic that moves.")
    parser.add_argument("data", type=Path, help="the folder of gsm8k_{train,test}.jsonl")
    parser.add_argument("overlays", type=Path, nargs="*", help="laid over small-task.yaml")
    parser.add_argument("--vllm", required=True, help="its program")
    parser.add_argument("--first", type=int, default=6000, help="calls of maths")
    parser.add_argument("--calls", type=int, default=1000, help="of each later round")
    parser.add_argument("--epochs", type=float, default=10, help="of a drafter from scratch")
    parser.add_argument("--limit", type=int, default=256, help="of a reply")
    options = parser.parse_args()
    held_out = options.calls // 8
    settings = {
        "name": HOME.name,
        "data": {"sources": [str(LOG)], "self_prompts": 0, "replies": "keep"},
        "train": {"epochs": options.epochs},
        "evaluate": {"sources": [], "held_out": held_out, "timed_prompts": 0, "replies": "keep"},
        "bench": {"engine": "none"},
        "follow": {"min_calls": max(8, options.calls // 2)},
    }
    write_json(SETTINGS, settings)
    overlays = [runs.SMALL_TASK, SETTINGS, *options.overlays]
    config = read_config([Path("config/config.yaml"), *overlays])
    flags, tested = config.engines.named("vllm").args, min(TESTED, options.calls)
    service = Service(options.vllm, config.target.model, flags, options.limit)
    bare = {"data": {"sources": [], "self_prompts": 1}, "evaluate": {"sources": ["bundled"]}}
    judged = runs.run("judged", bare, overlays, "warmup")  # it names the target

    def test(kind: str, log: Path) -> float | None:
        log.unlink(missing_ok=True)
        return service.answer(kind, sessions(kind, options.data, True), tested, log)

    with service.running:
        service.restart()
        for kind in KINDS:
            source, is_first = sessions(kind, options.data, False), kind == KINDS[0]
            tests = [Path(f"{name}.jsonl") for name in dict.fromkeys([kind, KINDS[0]])]
            stale = test(kind, tests[0])
            for calls in [options.first] if is_first else [options.calls] * ROUNDS:
                service.answer(kind, source, calls, LOG)
                seconds, last = one_round(overlays), HOME.read().rounds[-1]
                figures = last.model_dump(include={"number", "before", "after", "promoted"})
                show(figures | score(judged, tests, HOME.path / "drafter"), seconds)
            service.restart()
            served = {"before": stale, "after": test(kind, Path("again.jsonl"))}
            print(json.dumps({"served": kind} | served), flush=True)
            if not is_first:
                anew = runs.plan(f"scratch-{kind}", {}, overlays, afresh=True)
                seconds = run_stages(anew, "report")
                show({"scratch": kind} | score(anew, tests, anew.paths.drafter), seconds)


if __name__ == "__main__":
    main()
