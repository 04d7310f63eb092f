"""Stands in for `vllm serve` with a tiny target, to fail as a replica does.

Its states are transformers' own, and its replies follow from the prompt. In the working folder, the
file `fault` says how it is to fail, and it notes each start and each request for text.
"""

import argparse
import json
import os
import sys
import threading
import uuid
from pathlib import Path

from fake_vllm import FakeVllm
from mocks import serving

STOP = 257
FAULTS = {
    "zeros": lambda states: states * states.new_tensor([1] + [0] * (states.shape[1] - 1))[:, None],
    "nan": lambda states: states.index_fill(0, states.new_zeros(1).long(), float("nan")),
    "short": lambda states: states[1:],
    "noise": lambda states: states + 0.5 * states.roll(1, 2),
}


def reply(prompt, most):
    return [*(40 + (sum(prompt) + n) % 9 for n in range(5)), STOP][:most]


class FakeReplica:
    def __init__(self, options):
        self.options, self.requests, self.lock = options, 0, threading.Lock()
        if options.kv_transfer_config:
            import tiny  # whatever its files hold, since they may be quantized

            self.model = tiny.language_model().requires_grad_(False)

    def __call__(self, path, headers, body):
        if path != "/v1/completions":
            return 200, b"", {}
        with self.lock:
            self.requests += 1
            fault = Path("fault").read_text() if Path("fault").exists() else ""
            work = "states" if self.options.kv_transfer_config else "text"
            if self.requests == 150 and (doomed := Path(f"kill-{work}")).exists():
                doomed.unlink()
                os._exit(3)
            if fault == "die":
                print("RuntimeError: the engine core died", flush=True)
                os._exit(3)
            if work == "states":
                return 200, {"kv_transfer_params": self.extract(body["prompt"], fault)}, {}
        with Path("asked.jsonl").open("a") as file:
            print(json.dumps(body), file=file)
        tokens = reply(body["prompt"], body["max_tokens"])
        reason = "stop" if tokens[-1] == STOP else "length"
        return 200, {"choices": [{"token_ids": tokens, "finish_reason": reason}]}, {}

    def extract(self, prompt, fault):
        import torch
        from safetensors.torch import save_file

        options, tokens = self.options, torch.tensor(prompt)
        draft = options.speculative_config["draft_model_config"]["hf_config"]
        layers = [n - (fault == "shift") for n in draft["eagle_aux_hidden_state_layer_ids"]]
        hidden = self.model(tokens[None], output_hidden_states=True).hidden_states
        states = FAULTS.get(fault, torch.clone)(torch.stack([hidden[n][0] for n in layers], 1))
        folder = options.kv_transfer_config["kv_connector_extra_config"]["shared_storage_path"]
        path = f"{folder}/{uuid.uuid4().hex}.safetensors"
        Path(f"{path}.lock").touch()
        if fault != "unwritten":
            ids = tokens + (fault == "tokens")
            save_file({"hidden_states": states, "token_ids": ids}, path)
        return {"hidden_states_path": path}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--version", action="version", version="0.26.0")
    parser.add_argument("serve")
    parser.add_argument("model")
    parser.add_argument("--uds")
    parser.add_argument("--speculative-config", type=json.loads, default={})
    parser.add_argument("--kv-transfer-config", type=json.loads, default={})
    options, _ = parser.parse_known_args()
    with Path("starts.jsonl").open("a") as file:
        env = {
            name: os.getenv(name) for name in ("CUDA_VISIBLE_DEVICES", "RANK", "VLLM_CACHE_ROOT")
        }
        print(json.dumps({"words": sys.argv[1:], **env}), file=file)
    drafts = options.speculative_config.get("model") and options.speculative_config
    answer = FakeVllm(drafts["num_speculative_tokens"]) if drafts else FakeReplica(options)
    with serving(answer, options.uds):
        threading.Event().wait()
