"""A server that starts from serve.yaml, beside `vllm bench serve` and vLLM's default settings.

Our load generator and vLLM's send the first turns of an experiment's evaluation, with one sampling
and a cold prefix cache, and count tokens over the wall time. vLLM's can send them only as text,
which the server must tokenize. So ours sends text too, and also token ids, as bench does. They take
turns, since a host's speed drifts. All of bench's sessions are also replayed, there and on a server
that is told only of the drafter and its block. Prints lines of JSON. Run it in the working folder,
on an idle GPU.

    python benchmarks/peer_bench.py NAME --vllm ENV/bin/vllm
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import runs

from dflash.config import EngineConfig
from dflash.engines.http import Streamed
from dflash.engines.interface import Request
from dflash.engines.vllm import Vllm, VllmServer
from dflash.formats.config import read_spec
from dflash.measure.intervals import interval, speedup
from dflash.measure.load import measure, send_all
from dflash.measure.workload import CHOOSING, CONFIRMING, Workload
from dflash.planning.experiment import Experiment
from dflash.planning.paths import RESULTS, SAVED
from dflash.planning.records import Replies
from dflash.tokens.sampling import Sampling
from dflash.tokens.template import Template

REPLY = 256


class SendingText(VllmServer):
    def __init__(self, url: str, requests: list[Request], texts: list[str]) -> None:
        super().__init__(url)
        self.texts = {tuple(one.prompt): text for one, text in zip(requests, texts, strict=True)}

    def stream(self, path: str, count: Any, body: Any) -> Streamed:
        text = {"prompt": self.texts[tuple(body["prompt"])], "add_special_tokens": False}
        return super().stream(path, count, body | text)


def ours(connect: Callable[[], VllmServer], requests: list[Request], load: int) -> float:
    server, start = connect(), time.perf_counter()  # a new client salts the prefix cache anew
    tokens = sum(one.tokens for one in send_all(server.time, requests, load))
    return tokens / (time.perf_counter() - start)


def theirs(
    vllm: str, url: str, target: Path, texts: list[str], load: int, sampling: Sampling
) -> float:
    with tempfile.TemporaryDirectory() as folder:
        prompts, result = Path(folder, "prompts.jsonl"), Path(folder, "result.json")
        prompts.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
        extra = {"cache_salt": uuid.uuid4().hex, "add_special_tokens": False, "top_k": -1}
        flags = {
            "base-url": url,
            "tokenizer": target,
            "dataset-name": "custom",
            "dataset-path": prompts,
            "custom-output-len": REPLY,
            "num-prompts": len(texts),
            "max-concurrency": load,
            "temperature": sampling.temperature,
            "top-p": sampling.top_p,
            "extra-body": json.dumps(extra),
            "ready-check-timeout-sec": 0,
            "result-filename": result,
        }
        words = [f"--{name}={value}" for name, value in flags.items()]
        words += ["--skip-chat-template", "--disable-shuffle", "--disable-tqdm", "--save-result"]
        subprocess.run([vllm, "bench", "serve", *words], check=True, stdout=subprocess.DEVNULL)
        figures = json.loads(result.read_text())
    if figures["completed"] < len(texts):
        raise SystemExit(f"The server answered {figures['completed']} of {len(texts)} requests.")
    return figures["output_throughput"]


def beside_their_client(
    experiment: Experiment, server: VllmServer, workload: Workload, options: argparse.Namespace
) -> None:
    target = experiment.target_folder
    template = Template.load(target, experiment.config.target)
    sampling = Sampling.of(template.stop_tokens, options.temperature)
    first = [one.calls[0].prompt for own in workload.sessions.values() for one in own]
    for load in workload.concurrency:
        asked = [Request(prompt, REPLY, sampling) for prompt in first[: max(16, 8 * load)]]
        texts = [template.decode_raw(list(one.prompt)) for one in asked]
        clients = {
            "text": partial(ours, partial(SendingText, server.url, asked, texts), asked, load),
            "theirs": partial(theirs, options.vllm, server.url, target, texts, load, sampling),
            "ids": partial(ours, partial(VllmServer, server.url), asked, load),
        }
        turns = [{name: send() for name, send in clients.items()} for _ in range(options.repeats)]
        ratios = {n: statistics.median(t[n] / t["theirs"] for t in turns) for n in ("text", "ids")}
        line = {"load": load, "requests": len(asked), "ratios": ratios, "turns": turns}
        print(json.dumps(line), flush=True)


def replay(server: VllmServer, workload: Workload) -> dict[int, np.ndarray]:
    """Each session's tokens and seconds, at each load."""
    halves = measure(server, workload, [CHOOSING, CONFIRMING]).timings.values()
    return {
        load: np.array(
            [np.sum([c[:2] for c in one], 0) for half in halves for one in half[load].sessions]
        )
        for load in workload.concurrency
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the server of serve.yaml.")
    parser.add_argument("name")
    parser.add_argument("--vllm", required=True, help="its program")
    parser.add_argument("--temperature", type=float, default=0.0, help="for the two generators")
    parser.add_argument("--repeats", type=int, default=5, help="of the generators, in turns")
    options = parser.parse_args()
    experiment = Experiment.model_validate_json((RESULTS / options.name / SAVED).read_bytes())
    config, paths = experiment.config, experiment.paths
    replies = Replies.model_validate_json(paths.replies.read_bytes())
    workload = Workload.of(config, replies, experiment.gpus)
    program = Vllm("vllm", EngineConfig(command=[options.vllm]), 1, Path()).find(None)
    with runs.served(program, ["--config", str(paths.serve_file)], paths.log("chosen")) as server:
        chosen = replay(server, workload)
        beside_their_client(experiment, server, workload, options)

    spec = read_spec(paths.drafter)[0]
    drafting = {"method": spec.kind.method, "model": str(paths.drafter)}
    drafting["num_speculative_tokens"] = spec.block_size - 1
    words = [str(experiment.target_folder), "--speculative-config", json.dumps(drafting)]
    words += config.engines.named("vllm").args
    with runs.served(program, words, paths.log("defaults")) as server:
        for load, default in replay(server, workload).items():
            pairs = np.hstack([default, chosen[load]])
            gain = {"gain": speedup(*pairs.sum(0)), "interval": interval(pairs, speedup)}
            print(json.dumps({"load": load, "sessions": len(pairs)} | gain), flush=True)


if __name__ == "__main__":
    main()
