"""`follow`, while a vLLM's traffic moves from maths to code to `rag`. Prints lines of JSON.

The server answers each round's calls, and is restarted from serve.yaml after each promotion. After
the last round of each move, a drafter is trained from scratch on the whole log, in as many passes
as the first round made. All are scored on test prompts of each kind. Run it in a working folder.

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
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import in_process
import runs
import traffic
import windows

from dflash.commands.follow import follow
from dflash.config import EngineConfig
from dflash.engines.address import keyed_port
from dflash.engines.process import serving
from dflash.engines.vllm import Vllm, VllmServer
from dflash.follow.judge import judge
from dflash.follow.scores import Job
from dflash.follow.state import Home
from dflash.follow.workbench import Workbench
from dflash.planning.experiment import Experiment
from dflash.planning.overlays import read_config
from dflash.planning.records import EvaluateRecord
from dflash.planning.resolve import plan_experiment
from dflash.system.files import write_json

KINDS, ROUNDS, TESTED = ("maths", "code", "rag"), 3, 128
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
        self.vllm, self.target, self.flags, self.limit = vllm, target, flags, limit
        self.env = Vllm("vllm", EngineConfig(command=[vllm]), 1, Path()).find(None).env
        self.running = ExitStack()

    def restart(self) -> None:
        self.running.close()
        file = HOME.path / "serve.yaml"
        given = ["--config", str(file)] if file.exists() else [self.target, *self.flags]
        command = [self.vllm, "serve", *given, "--served-model-name", "target"]
        port = replace(self.running.enter_context(keyed_port("")), key="")
        self.running.enter_context(serving("vllm", command, port, Path("drift.log"), "", self.env))
        self.server = VllmServer(port.url)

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


def run_stages(experiment: Experiment, last: str) -> float:
    """Gives the GPU seconds."""
    in_process.WORKED.clear()
    in_process.run_stages(experiment, last)
    evaluated = EvaluateRecord.read(experiment.paths).seconds if last == "report" else 0.0
    return sum(in_process.WORKED.values()) + evaluated


def one_round(overlays: list[Path]) -> float:
    """Gives the GPU seconds."""
    seconds = []

    def call(_: Workbench, module: str, words: Sequence[str]) -> int:
        if module == "snakemake":
            files = ["config/config.yaml", *words[words.index("--configfile") + 1 :]]
            experiment = plan_experiment(read_config([*map(Path, files)]))
            seconds.append(run_stages(experiment, words[0].replace("all", "report")))
        else:
            start = time.perf_counter()
            judge(Job.model_validate_json(words[0]))
            seconds.append(time.perf_counter() - start)
        return 0

    with patch.object(Workbench, "_call", call):
        follow(overlays, once=True, cores="all")
    return sum(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description="Follow traffic that moves.")
    parser.add_argument("data", type=Path, help="the folder of gsm8k_{train,test}.jsonl")
    parser.add_argument("overlays", type=Path, nargs="*", help="laid over smollm2-gpu.yaml")
    parser.add_argument("--vllm", required=True, help="its program")
    parser.add_argument("--calls", type=int, default=2000, help="of a round; the first has thrice")
    parser.add_argument("--epochs", type=float, default=10, help="of a drafter from scratch")
    parser.add_argument("--limit", type=int, default=256, help="of a reply")
    options = parser.parse_args()
    settings = {
        "name": HOME.name,
        "data": {"sources": [str(LOG)], "self_prompts": 0, "replies": "keep"},
        "train": {"epochs": options.epochs},
        "evaluate": {"sources": [], "held_out": 256, "timed_prompts": 0},
        "bench": {"engine": "none"},
        "follow": {"min_calls": max(8, options.calls // 2)},
    }
    write_json(SETTINGS, settings)
    overlays = [Path("config/smollm2-gpu.yaml"), SETTINGS, *options.overlays]
    config = read_config([Path("config/config.yaml"), *overlays])
    service = Service(
        options.vllm, config.target.model, config.engines.named("vllm").args, options.limit
    )
    tests = [Path(f"{kind}.jsonl") for kind in KINDS]
    bare = {"data": {"sources": [], "self_prompts": 1}, "evaluate": {"sources": ["bundled"]}}
    judged = runs.run("judged", bare, overlays, "validate")  # it names the target
    with service.running:
        service.restart()
        for kind, path in zip(KINDS, tests, strict=True):
            path.unlink(missing_ok=True)
            service.answer(
                kind, sessions(kind, options.data, True), min(TESTED, options.calls), path
            )
        for kind in KINDS:
            source, is_first = sessions(kind, options.data, False), kind == KINDS[0]
            for calls in [ROUNDS * options.calls] if is_first else [options.calls] * ROUNDS:
                figures = {"kind": kind, "served": service.answer(kind, source, calls, LOG)}
                figures["seconds"] = round(one_round(overlays), 1)
                last = HOME.read().rounds[-1]
                figures |= last.model_dump(include={"number", "before", "after", "promoted"})
                scores = windows.score(judged, tests, False, HOME.path / "drafter")
                print(json.dumps(figures | scores), flush=True)
                if last.promoted:
                    service.restart()
            if not is_first:
                anew = runs.plan(f"scratch-{kind}", {}, overlays, afresh=True)
                figures = {"kind": kind, "scratch_seconds": round(run_stages(anew, "report"), 1)}
                figures["served"] = service.answer(
                    kind, source, options.calls // 4, Path("last.jsonl")
                )
                print(json.dumps(figures | windows.score(anew, tests, False)), flush=True)


if __name__ == "__main__":
    main()
