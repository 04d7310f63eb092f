"""Drafts with the DFlash authors' package. Run as a script, with that package on the path."""

import json
import sys
import time
from pathlib import Path

import dflash.model as authors
import torch
from transformers import AutoModelForCausalLM


def draft(drafter_folder, target_folder, prompts, max_new_tokens, stop):
    target = AutoModelForCausalLM.from_pretrained(target_folder, dtype=torch.float32)
    (name,) = json.loads(Path(drafter_folder, "config.json").read_text())["architectures"]
    drafter, loading = getattr(authors, name).from_pretrained(
        drafter_folder, dtype=torch.float32, output_loading_info=True
    )
    blocks, results = [], []
    target.register_forward_pre_hook(lambda _, inputs: blocks.append(inputs[0][0].tolist()))
    for prompt in prompts:
        blocks.clear()
        result = authors.dflash_generate(
            drafter.eval(), target, torch.tensor([prompt]), max_new_tokens, stop, return_stats=True
        )
        tokens = result.output_ids[0, len(prompt) :].tolist()
        results.append(
            {"blocks": blocks[1:], "commits": result.acceptance_lengths, "tokens": tokens}
        )
    faults = [str(fault) for faults in loading.values() for fault in faults]
    return {"faults": faults, "results": results}


if __name__ == "__main__":
    authors._cuda_time = time.perf_counter
    task = json.load(sys.stdin)
    folders = task.pop("drafter_folders")
    print(json.dumps({name: draft(folder, **task) for name, folder in folders.items()}))
