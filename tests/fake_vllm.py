"""Stands in for the program `vllm`, to fail as a server does. `--fault` says how.

With a drafter it accepts one draft in each verify step, and answers in half the time.
Without a model to draft, it is as slow as with no drafts.
"""

import argparse
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

from mocks import serving


class FakeVllm:
    def __init__(self, drafts, fault=""):
        self.drafts, self.fault, self.steps, self.lock = drafts, fault, 0, threading.Lock()

    def __call__(self, path, headers, body):
        if path == "/metrics":
            counts = {"drafts": 1, "draft_tokens": self.drafts, "accepted_tokens": 1}
            lines = (
                f'vllm:spec_decode_num_{name}_total{{engine="{engine}"}} {count * self.steps / 2}\n'
                for name, count in counts.items()
                for engine in (0, 1)
            )
            slots = (
                f'vllm:spec_decode_num_accepted_tokens_per_pos_total{{position="{slot}"}} '
                f"{self.steps * (slot == 0)}\n"
                for slot in range(self.drafts)
            )
            return 200, "".join([*lines, *slots]).encode(), {}
        if path != "/v1/completions":
            return 200, {"version": "0.26.0", "data": [{"owned_by": "vllm"}]}, {}
        if self.fault == "die":
            print("RuntimeError: the engine core died", flush=True)
            os._exit(3)
        time.sleep(999 if self.fault == "hang" else 0.02 if self.drafts else 0.04)
        with self.lock:
            self.steps += bool(self.drafts)
        if body.get("stream"):
            events = (
                {"choices": [{"text": "a"}]},
                {"usage": {"completion_tokens": body["max_tokens"]}},
            )
            lines = [*map(json.dumps, events), "[DONE]"]
            return 200, "".join(f"data: {line}\n\n" for line in lines).encode(), {}
        return 200, {"choices": [{"token_ids": [7] * body["max_tokens"]}]}, {}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--version", action="version", version=os.getenv("FAKE_VERSION", "0.26.0"))
    parser.add_argument("--uds")
    parser.add_argument("--fault", default="")
    parser.add_argument("--speculative-config", type=json.loads, default={})
    options, _ = parser.parse_known_args()
    print("Arguments:", sys.argv[1:], os.getenv("HF_TOKEN"), flush=True)  # vLLM logs its own
    print("Private:", not Path(options.uds).parent.stat().st_mode & 0o077, flush=True)
    print("Threads:", os.getenv("OMP_NUM_THREADS"), flush=True)
    subprocess.Popen(["sleep", "999"])  # as vLLM's engine core is a child
    if options.fault in ("start", options.speculative_config.get("method")):
        sys.exit("ValueError: No available memory for the cache blocks.")
    drafting = options.speculative_config
    drafts = drafting["num_speculative_tokens"] if "model" in drafting else 0
    with serving(FakeVllm(drafts, options.fault), options.uds):
        time.sleep(999)
