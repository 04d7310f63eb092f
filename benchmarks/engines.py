"""Time generate and capture at a production shape, shards written, beside vLLM's bare rates.

Weights are random, and the load is that of shapes.py. Start-up is left out, as is a short warm-up.
Prints a line of JSON for each of WORK, in that order. FOLDER needs room for the states.

    python benchmarks/engines.py 8b|27b|30b-moe FOLDER --vllm ENV/bin [--count 800] [--work WORK...]

WORK is generate, capture, peer (peer_engine.py), builtin-generate or builtin-capture.
"""

import argparse
import json
import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import shapes

from dflash.corpus import ranks
from dflash.corpus.reuse import EarlierText
from dflash.corpus.states import capture_share, plan_states
from dflash.engines.engine import Placement
from dflash.engines.interface import Request
from dflash.engines.lookup import load_engine
from dflash.planning.engines import MemoryFit, choose_engines
from dflash.planning.experiment import Experiment
from dflash.planning.overlays import parse_config
from dflash.planning.records import GenerateRecord, PrepareRecord, ValidateRecord
from dflash.planning.resolve import plan_experiment
from dflash.planning.topology import Layout
from dflash.runtime.job import RankResult, ShardTask
from dflash.runtime.rank import Rank
from dflash.runtime.supervisor import launch
from dflash.system import machine
from dflash.system.progress import start_log
from dflash.target.spec import model_class, read_config, shape_of
from dflash.tokens.excerpts import Excerpt
from dflash.tokens.sampling import Sampling
from dflash.tokens.shards import SHARD_DOCUMENTS, Document, shard_path, write_shard

HERE = Path(__file__).resolve().parent
WORK = ["generate", "capture", "peer", "builtin-generate", "builtin-capture"]
WARM_UP = 32  # conversations, as in peer_engine.py
BUILTIN_SECONDS = 20.0  # of generation: the whole load would take many minutes


def set_up(shape: str, engine: Path, args: str) -> Experiment:
    """A target without weights, as if it had been validated."""
    model = shapes.write(shape, Path("target"))
    args = f"--load-format dummy {args}"
    config = parse_config(
        {
            "name": shape,
            "dtype": "bfloat16",
            "target": {"model": "target"},
            "data": {"self_prompts": 1, "max_new_tokens": shapes.MAX_REPLY, "max_length": 3072},
            "drafter": {"sliding_window": 0},  # so that every token's states are stored
            "engines": {"vllm": {"command": [str(engine / "vllm")], "args": args}},
        }
    )
    experiment, memory = plan_experiment(config), min(g.bytes for g in machine.visible_gpus())
    fit = MemoryFit(shape_of(model), 2, 1, memory, True)
    engines = choose_engines(config, fit)
    record = ValidateRecord(
        target=fit.shape, target_folder="target", engines=engines, environment={}
    )
    record.write(experiment.paths.record("validate"))
    return experiment


def write_text(experiment: Experiment, stage: str, texts: list[list[int]]) -> int:
    """As that stage would have left them. Gives the number of shards."""
    paths, starts = experiment.paths, range(0, len(texts), SHARD_DOCUMENTS)
    for later in ("generate", "capture"):
        shutil.rmtree(paths.folder(later), ignore_errors=True)
        paths.folder(later).mkdir()
    documents = [Document(np.array(one, np.int32), np.zeros(len(one), bool)) for one in texts]
    for number, start in enumerate(starts):
        write_shard(shard_path(paths.folder(stage), number), documents[start:][:SHARD_DOCUMENTS])
    count, common = len(texts), {"shards": len(starts), "tokens": 0, "digest": ""}
    record = (
        PrepareRecord(rows_read=count, rows_kept=count, dropped={}, documents=count, **common)
        if stage == "prepare"
        else GenerateRecord(conversations=count, spare_token=None, **common)
    )
    record.write(paths.record(stage))
    return len(starts)


def standard_room(_: EarlierText, prompt: np.ndarray, logged: object) -> int:
    """Random weights do not stop, so each reply is cut at the load's length."""
    return _reply_lengths()[tuple(prompt.tolist())]


@cache
def _reply_lengths() -> dict[tuple[int, ...], int]:
    return {tuple(prompt): n for prompt, n in shapes.requests(int(os.environ["REQUESTS"]))}


def warm_up_documents() -> list[Excerpt]:
    texts = shapes.conversations(WARM_UP)
    return [Excerpt.whole(Document(np.array(t, np.int32), np.ones(len(t), bool))) for t in texts]


def random_model(folder: Path, device: Any, dtype: Any, trusted: bool) -> Any:
    with device:
        return model_class(config := read_config(folder)).from_config(config, dtype=dtype)


@patch.object(EarlierText, "room", standard_room)
def generate(rank: Rank) -> RankResult:
    _reply_lengths()
    vllm = load_engine("vllm", rank.job.experiment)
    with vllm.open_writer(Placement.of(rank, "generate")) as writer:
        asked = [Request(tokens, 4, Sampling.of([])) for tokens in shapes.conversations(WARM_UP)]
        with ThreadPoolExecutor(WARM_UP) as pool:  # these bypass the prefix cache
            list(pool.map(writer.replica.server.tokens, asked))
        return ranks.generate_with(writer, rank)


def capture(rank: Rank, engine: str = "vllm") -> RankResult:
    place = Placement.of(rank, "capture")
    with load_engine(engine, rank.job.experiment).open_capturer(place) as capturer:
        capturer.on_batch = rank.tick
        capturer.states(warm_up_documents())
        return capture_share(rank, capturer)


@patch.object(EarlierText, "room", standard_room)
@patch("dflash.engines.builtin.load_model", random_model)
def builtin_generate(rank: Rank) -> RankResult:
    """Its first seconds, which are before any batch's slow tail."""
    builtin, times = load_engine("builtin", rank.job.experiment), []

    def report(done: int) -> None:
        Rank.report(rank, done)
        times.append(time.perf_counter())
        if times[-1] - times[0] > BUILTIN_SECONDS:
            raise TimeoutError

    with (
        patch.object(rank, "report", report),
        suppress(TimeoutError),
        builtin.open_writer(Placement.of(rank, "generate")) as writer,
    ):
        ranks.generate_with(writer, rank)
    return RankResult(tokens=rank.status.done, seconds=times[-1] - times[0])


@patch("dflash.engines.builtin.load_model", random_model)
def builtin_capture(rank: Rank) -> RankResult:
    return capture(rank, "builtin")


def rate(experiment: Experiment, work: str, count: int, captured: int) -> float:
    if work.endswith("generate"):
        prompts = [prompt for prompt, _ in shapes.requests(count)]
        shards = list(range(write_text(experiment, "prepare", prompts)))
    else:
        write_text(experiment, "generate", shapes.conversations(captured))
        shards = list(plan_states(experiment))
    entry_points = {"target": f"engines:{work.replace('-', '_')}"}
    task, bar = ShardTask(shards=shards), (work, None, "token")
    (rank,) = launch(experiment, Layout(1, 0, 1), entry_points, task, bar)
    return rank.result.tokens / rank.result.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the target's side at a production shape.")
    parser.add_argument("shape", choices=["8b", "27b", "30b-moe"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--vllm", type=Path, required=True, help="has its `vllm` and `python`")
    parser.add_argument("--args", default="", help="as engines.vllm.args")
    parser.add_argument("--count", type=int, default=800, help="requests to generate for")
    parser.add_argument("--captured", type=int, default=768, help="conversations to capture")
    parser.add_argument("--work", nargs="+", choices=WORK, default=WORK)
    options = parser.parse_args()
    engine, shape, count = options.vllm.absolute(), options.shape, options.count
    options.folder.mkdir(parents=True, exist_ok=True)
    os.chdir(options.folder)
    os.environ["PYTHONPATH"] = os.pathsep.join([str(HERE), os.getenv("PYTHONPATH", "")])
    os.environ["REQUESTS"] = str(count)
    experiment = set_up(shape, engine, options.args)
    start_log("engines", experiment.paths.log("engines"))
    for work in options.work:
        if work == "peer":
            command = [engine / "python", HERE / "peer_engine.py", shape, str(count)]
            subprocess.run(command, check=True)
        else:
            figure = round(rate(experiment, work, count, options.captured))
            print(json.dumps({"shape": shape, "work": work, "tokens_per_s": figure}), flush=True)


if __name__ == "__main__":
    main()
