"""The rate of vLLM's offline engine, with prefix caching, on the requests of a finished generate.

It is given every turn at once, which a real conversation cannot be. Prints a line of JSON with both
rates. Run it in the working folder, on an idle GPU.

    python benchmarks/peer_offline.py NAME --python ENV/bin/python [--cache-bytes N]
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path


def peer(job: dict) -> None:
    """In vLLM's own Python, which has none of our code."""
    from vllm import LLM, SamplingParams

    engine = LLM(**job["engine"], enable_prefix_caching=True, skip_tokenizer_init=True)
    prompts = [{"prompt_token_ids": prompt} for prompt, _ in job["requests"]]
    settings = [SamplingParams(**own, detokenize=False) for _, own in job["requests"]]
    engine.generate([{"prompt_token_ids": [5, 6, 7]}] * 8, settings[:8], use_tqdm=False)
    start = time.perf_counter()
    answers = engine.generate(prompts, settings, use_tqdm=False)
    rate = sum(len(one.outputs[0].token_ids) for one in answers) / (time.perf_counter() - start)
    figures = {"requests": len(prompts), "ours": round(job["ours"]), "offline": round(rate)}
    print(json.dumps(figures | {"ratio": round(job["ours"] / rate, 3)}))


def main() -> None:
    from dflash.corpus.store import open_corpus
    from dflash.engines.vllm_launch import BATCH_TOKENS
    from dflash.planning.engines import MOST_SEQUENCES
    from dflash.planning.experiment import Experiment
    from dflash.planning.paths import RESULTS, SAVED
    from dflash.planning.records import GenerateRecord
    from dflash.tokens.sampling import from_json
    from dflash.tokens.shards import reply_bounds
    from dflash.tokens.template import Template

    parser = argparse.ArgumentParser(description="Time vLLM's offline engine beside generate.")
    parser.add_argument("name")
    parser.add_argument("--python", required=True, help="vLLM's")
    parser.add_argument("--cache-bytes", type=int, help="if generate's KV cache was given a size")
    parser.add_argument("--limit", type=int, default=256, help="the requests' max_tokens")
    options = parser.parse_args()
    experiment = Experiment.model_validate_json((RESULTS / options.name / SAVED).read_bytes())
    stops = Template.load(experiment.target_folder, experiment.config.target).stop_tokens
    common = {"max_tokens": options.limit, "stop_token_ids": sorted(stops)}
    requests = [
        (one.tokens[:start].tolist(), {"temperature": 0} | from_json(one.sampling) | common)
        for one in open_corpus(experiment.paths)
        for start, _ in reply_bounds(one)
    ]
    for _, settings in requests:
        settings.pop("seed", None)
    engine = {
        "model": str(experiment.target_folder),
        "max_num_seqs": MOST_SEQUENCES,
        "max_num_batched_tokens": BATCH_TOKENS,
    }
    if options.cache_bytes:
        engine |= {"kv_cache_memory_bytes": options.cache_bytes, "gpu_memory_utilization": 0.4}
    ours = GenerateRecord.read(experiment.paths).tokens_per_s
    job = json.dumps({"engine": engine, "requests": requests, "ours": ours})
    subprocess.run([options.python, Path(__file__), "--peer"], input=job, text=True, check=True)


if __name__ == "__main__":
    peer(json.load(sys.stdin)) if sys.argv[1:] == ["--peer"] else main()
