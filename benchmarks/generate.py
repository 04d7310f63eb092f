"""Time the generate stage's engine beside batched transformers `generate`, on the same prompts.

Both answer greedily in the device's fastest dtype, prefill included, and tokens after a stop do not
count. transformers is timed on one batch of each size: the prompts nearest the median length, so
few need padding. Prints one line of JSON.

    python benchmarks/generate.py PROMPTS.jsonl --batches 64 128 256 [--count 512]
"""

import argparse
import itertools
from pathlib import Path
from typing import Any

import torch
import workload
from transformers import AutoModelForCausalLM
from workload import DEVICE

from dflash.data.reader import Tally, read_conversations
from dflash.engines.decoder import SpeculativeDecoder
from dflash.engines.interface import Request
from dflash.sources import model_folder
from dflash.system.machine import fastest_dtype
from dflash.target.model import Target
from dflash.tokens.sampling import Sampling
from dflash.tokens.template import Template


def transformers_rate(model: Any, template: Template, prompts: list[list[int]], new: int) -> float:
    batch = template.tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
    stops, written = list(template.stop_tokens), []

    def generate() -> None:
        output = model.generate(
            **batch.to(DEVICE), max_new_tokens=new, do_sample=False, eos_token_id=stops
        )
        stopped = torch.isin(
            output[:, batch["input_ids"].shape[1] :], output.new_tensor(stops)
        ).int()
        written.append(int((stopped.cumsum(1) - stopped == 0).sum()))

    seconds = workload.seconds(generate)
    return written[0] / seconds


def our_rate(model: Any, template: Template, prompts: list[list[int]], new: int) -> float:
    engine, replies = SpeculativeDecoder(Target(model)), []
    seconds = workload.seconds(
        lambda: replies.extend(
            engine.decode([Request(p, new, Sampling.of(template.stop_tokens)) for p in prompts])
        )
    )
    return sum(len(reply.tokens) for reply in replies) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description="Time generation beside transformers'.")
    parser.add_argument("prompts", type=Path, help="a JSONL file, as in data.sources")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batches", type=int, nargs="+", required=True, help="for transformers")
    parser.add_argument("--count", type=int, default=512, help="prompts that we answer")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    options = parser.parse_args()
    folder, new = model_folder(options.model, "main"), options.max_new_tokens
    template = Template(folder, thinking=False)
    asked = read_conversations(options.prompts, lambda c: c.before(c.reply_turns()[0]), Tally())
    prompts = [template.prompt(question) for question in itertools.islice(asked, options.count)]
    dtype = fastest_dtype(workload.GPU)
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
    model.to(DEVICE)
    transformers_rate(model, template, prompts[:4], 4)  # the first call is slow
    ordered, theirs = sorted(prompts, key=len), {}
    for size in options.batches:
        middle = max(0, (len(ordered) - size) // 2)
        theirs[size] = round(
            transformers_rate(model, template, ordered[middle : middle + size], new)
        )
    ours = our_rate(model, template, prompts, new)
    workload.show(
        dtype=dtype,
        tokens_per_s=round(ours),
        transformers_tokens_per_s=theirs,
        ratio=round(ours / max(theirs.values()), 2),
    )


if __name__ == "__main__":
    main()
