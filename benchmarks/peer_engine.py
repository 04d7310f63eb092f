"""vLLM's rates of prefill and of generation on the standard load, on one GPU.

    /path/to/engine/python peer_engine.py 8b|27b|30b-moe COUNT

Prefill stores no states and runs every layer. Prints one line of JSON for each rate.
"""

import json
import sys
import tempfile
import time

import shapes
from vllm import LLM, SamplingParams


def seconds(engine: LLM, load: list[tuple[list[int], int]]) -> float:
    start = time.perf_counter()
    engine.generate(
        [{"prompt_token_ids": prompt} for prompt, _ in load],
        [
            SamplingParams(temperature=0, max_tokens=n, ignore_eos=True, detokenize=False)
            for _, n in load
        ],
        use_tqdm=False,
    )
    return time.perf_counter() - start


def main(shape: str, count: int) -> None:
    start, folder = time.perf_counter(), tempfile.mkdtemp()
    shapes.config(shape).save_pretrained(folder)
    hybrid = (
        {"language_model_only": True, "gdn_prefill_backend": "triton"} if shape == "27b" else {}
    )
    most = {"8b": 512, "27b": 96, "30b-moe": 256}[shape]
    engine = LLM(
        folder,
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=3200,
        gpu_memory_utilization=0.93,
        max_num_seqs=most,
        enable_prefix_caching=False,
        compilation_config={
            "cudagraph_capture_sizes": [most * k // 16 for k in (1, 2, 4, 6, 8, 10, 12, 14, 16)]
        },
        **hybrid,
    )
    texts = [(tokens, 1) for tokens in shapes.conversations(192)]
    seconds(engine, [(tokens, 4) for tokens, _ in texts[:32]])
    print(json.dumps({"shape": shape, "start_s": round(time.perf_counter() - start)}), flush=True)
    # The first pass may compile a kernel for the size of its last batch.
    rate = sum(len(tokens) for tokens, _ in texts) / min(seconds(engine, texts) for _ in range(2))
    print(json.dumps({"shape": shape, "prefill_tokens_per_s": round(rate)}), flush=True)
    load = shapes.requests(count)
    rate = sum(n for _, n in load) / seconds(engine, load)
    print(
        json.dumps({"shape": shape, "requests": count, "generated_tokens_per_s": round(rate)}),
        flush=True,
    )


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
