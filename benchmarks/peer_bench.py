"""Our load generator beside `vllm bench serve`, on a server that starts from serve.yaml.

Both send the first turns of an experiment's evaluation, with one sampling and a cold prefix cache,
and count tokens over the wall time. Prints a line of JSON for each load. Run it in the working
folder, on an idle GPU.

    python benchmarks/peer_bench.py NAME --vllm ENV/bin/vllm [--loads 1 32]
"""

import argparse
import json
import subprocess
import tempfile
import time
import uuid
from dataclasses import replace
from pathlib import Path

from dflash.config import EngineConfig
from dflash.engines.address import keyed_port
from dflash.engines.interface import Request
from dflash.engines.process import serving
from dflash.engines.vllm import Vllm, VllmServer
from dflash.measure.load import send_all
from dflash.planning.experiment import Experiment
from dflash.planning.paths import RESULTS, SAVED
from dflash.planning.records import Replies
from dflash.tokens.sampling import Sampling
from dflash.tokens.template import Template

REPLY = 256


def ours(url: str, requests: list[Request], load: int) -> float:
    server, start = VllmServer(url), time.perf_counter()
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
        return json.loads(result.read_text())["output_throughput"]


def main() -> None:
    parser = argparse.ArgumentParser(description="Time a server with both load generators.")
    parser.add_argument("name")
    parser.add_argument("--vllm", required=True, help="its program")
    parser.add_argument("--loads", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--temperature", type=float, default=0.0)
    options = parser.parse_args()
    experiment = Experiment.model_validate_json((RESULTS / options.name / SAVED).read_bytes())
    paths, target = experiment.paths, experiment.target_folder
    template = Template.load(target, experiment.config.target)
    sampling = Sampling.of(template.stop_tokens, options.temperature)
    datasets = Replies.model_validate_json(paths.replies.read_bytes()).datasets
    first = [one.prompt for own in datasets.values() for one in own if not one.follows]
    requests = [Request(prompt, REPLY, sampling) for prompt in first]

    program = Vllm("vllm", EngineConfig(command=[options.vllm]), 1, Path()).find(None)
    command = [options.vllm, "serve", "--config", str(paths.serve_file)]
    with (
        keyed_port("") as port,
        serving("vllm", command, replace(port, key=""), paths.log("peer-bench"), "", program.env),
    ):
        for load in options.loads:
            asked = requests[: max(16, 8 * load)]
            texts = [template.decode_raw(list(one.prompt)) for one in asked]
            ours(port.url, asked[:load], load)  # to warm it up
            rates = {"ours": ours(port.url, asked, load)}
            rates["theirs"] = theirs(options.vllm, port.url, target, texts, load, sampling)
            about = {"load": load, "requests": len(asked), "ratio": rates["ours"] / rates["theirs"]}
            print(json.dumps(about | rates), flush=True)


if __name__ == "__main__":
    main()
