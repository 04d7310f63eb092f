"""The command line and the environment of one vLLM replica."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.version import Version

from dflash.drafter.spec import choose_taps
from dflash.engines import install
from dflash.engines.engine import Placement, Program
from dflash.engines.http import Server
from dflash.planning.engines import (
    FEWEST_SEQUENCES,
    GIB,
    VLLM_USABLE,
    vllm_cache_bytes,
    vllm_sequences,
)
from dflash.planning.experiment import Experiment
from dflash.planning.records import GenerateRecord, PrepareRecord
from dflash.target.spec import read_config

MODEL = "target"  # its name on a replica
SHARED_CACHE = 8 * GIB  # the largest KV cache on a GPU that other ranks use too
BATCH_TOKENS = 16384
TOKENS_WITH_IMAGES = "--enable-scale-out"  # it opens the route that takes both
OWN_SAMPLER = {"VLLM_USE_FLASHINFER_SAMPLER": "0"}  # FlashInfer's is compiled, and needs nvcc
FOR_HYBRIDS = ["--gdn-prefill-backend", "triton"]  # Hopper's default needs FlashInfer and nvcc
# By default a step that reads a prompt has no CUDA graph. Below so many parameters, it then takes
# longer to launch than to run, so prompts wait for every sixteenth step. A larger one loses by it.
LAUNCH_BOUND, PREFILL_INTERVAL = 10**9, 16
OPENER_TOKENS = 1024  # room for what comes before a prompt that the target writes
# With torchrun's variables, vLLM would look for that job's store.
OF_TORCHRUN = ("TORCHELASTIC_", "MASTER_", "LOCAL_", "GROUP_", "ROLE_", "RANK", "WORLD_SIZE")


def release(version: str) -> Version:
    """The first two numbers of a vLLM's version."""
    return Version(".".join(re.findall(r"\d+", version)[:2]) or "0")


@dataclass(frozen=True)
class Launch:
    place: Placement
    program: Program
    own_arguments: list[str]  # the user's, and others that win over our advice
    server: type[Server]

    @property
    def experiment(self) -> Experiment:
        return self.place.experiment

    @property
    def logs(self) -> Path:
        return self.experiment.paths.home / "logs"

    @property
    def env(self) -> dict[str, str]:
        env = {k: v for k, v in self.program.env.items() if not k.startswith(OF_TORCHRUN)}
        env = OWN_SAMPLER | env
        env["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"  # for the one token that capture must ask for
        if self.place.gpus:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.id for gpu in self.place.gpus)
        if self.place.number:  # they start together, and a compile cache takes one writer
            root = env.get("VLLM_CACHE_ROOT") or install.home("vllm-compiled")
            env["VLLM_CACHE_ROOT"] = str(Path(root, f"replica-{self.place.number}"))
        return env

    @property
    def sequences(self) -> int:
        if not self.place.gpus:
            return FEWEST_SEQUENCES
        return vllm_sequences(
            self.experiment.target_shape, self._cache_bytes * len(self.place.gpus)
        )

    @property
    def caches_states(self) -> bool:
        """Whether extraction gives the right states for a prompt that hits the prefix cache.

        Warmup checks that it does. Sliding and recurrent layers cache only a prefix's end.
        """
        return self.experiment.target_shape.is_all_full_attention and self._is_recent

    def for_text(self) -> list[str]:
        experiment, most = self.experiment, self.experiment.target_shape.max_positions
        data, model = experiment.data, self._model.get_text_config()
        context = max(data.longest, min(most, OPENER_TOKENS + data.self_prompt_tokens))
        # All of the target's context may not fit the KV cache, and vLLM can find how much does.
        fitted = ["--max-model-len", "auto"] * (context == model.max_position_embeddings)
        prepared = PrepareRecord.load(experiment.paths.record("prepare"))
        needs_tokenizer = experiment.engines.images or (prepared and prepared.schemas)
        advised = ["--skip-tokenizer-init"] * (not needs_tokenizer)
        if self._is_recent and experiment.target_shape.parameters < LAUNCH_BOUND:
            advised += ["--prefill-schedule-interval", str(PREFILL_INTERVAL)]
        return self._command(context, advised, fitted)

    def for_states(self, folder: Path) -> list[str]:
        """The command of a replica that writes each request's hidden states to `folder`."""
        config = self.experiment.config
        taps = choose_taps(config.drafter, self.experiment.target_shape.layers)
        layers = {"eagle_aux_hidden_state_layer_ids": [tap + 1 for tap in taps]}  # by their input
        extraction = {
            "method": "extract_hidden_states",
            "num_speculative_tokens": 1,
            "draft_model_config": {"hf_config": layers},
        }
        connector = {
            "kv_connector": "ExampleHiddenStatesConnector",
            "kv_role": "kv_producer",
            "kv_connector_extra_config": {"shared_storage_path": str(folder.resolve())},
        }
        generated = GenerateRecord.load(self.experiment.paths.record("generate"))
        longest = generated.lengths.max if generated and generated.lengths else 0
        never_decodes = ["--compilation-config", json.dumps({"cudagraph_mode": "NONE"})]
        return self._command(
            max(longest, self.experiment.row_document) + 2,
            ["--skip-tokenizer-init"] * (not self.experiment.engines.images) + never_decodes,
            [
                *["--speculative-config", json.dumps(extraction)],
                *["--kv-transfer-config", json.dumps(connector)],
                "--enable-prefix-caching" if self.caches_states else "--no-enable-prefix-caching",
            ],
        )

    def _command(self, context: int, advised: list[str], required: list[str]) -> list[str]:
        """Build the `vllm serve` command.

        A later flag wins. So the user's come after the `advised` ones, and before the `required`.
        """
        experiment, config = self.experiment, self.experiment.config
        folder, trusted = experiment.target_folder, config.target.trust_remote_code
        batch = min(BATCH_TOKENS, self.sequences * context)
        is_hybrid = (shape := experiment.target_shape).recurrent_layers > 0
        return [
            *self.program.command,
            *["serve", str(folder), "--max-num-seqs", str(self.sequences)],
            *["--max-num-batched-tokens", str(batch)] * bool(self.place.gpus),
            *["--trust-remote-code"] * trusted,
            *["--model-impl", shape.model_impl] * bool(shape.model_impl),
            *self._image_flags,
            *FOR_HYBRIDS * is_hybrid,
            "--disable-uvicorn-access-log",
            *self._memory_flags,
            *advised,
            *self.own_arguments,
            *["--served-model-name", MODEL, "--dtype", experiment.dtype],
            *["--max-model-len", str(context), "--generation-config", "vllm"],
            *["--tensor-parallel-size", str(experiment.engines.tensor_parallel)],
            *required,
        ]

    @property
    def _is_recent(self) -> bool:
        return release(self.program.version) >= Version("0.36")

    @property
    def _model(self) -> Any:
        trusted = self.experiment.config.target.trust_remote_code
        return read_config(self.experiment.target_folder, trusted)

    @property
    def _image_flags(self) -> list[str]:
        if not self.experiment.engines.images:
            return ["--language-model-only"] * (
                (model := self._model).get_text_config() is not model
            )
        options = json.dumps(self.experiment.config.target.mm_processor_kwargs)
        return [TOKENS_WITH_IMAGES, "--mm-processor-kwargs", options]

    @property
    def _memory_flags(self) -> list[str]:
        """The flags that set vLLM's GPU memory, with a fixed KV cache on a shared GPU.

        vLLM sizes its cache by watching the GPU's free memory, which others would upset.
        """
        if (
            self.place.sharers == 1 or not self._gpu_bytes
        ):  # or it takes all, and extraction needs some
            return ["--gpu-memory-utilization", str(VLLM_USABLE)] * bool(self.place.gpus)
        share = (self._weight_bytes + self._cache_bytes) / self._gpu_bytes
        return [
            *["--gpu-memory-utilization", f"{min(VLLM_USABLE, share + 0.01):.2f}"],
            *["--kv-cache-memory-bytes", str(self._cache_bytes)],
        ]

    @property
    def _cache_bytes(self) -> int:
        """The bytes of the replica's KV cache on each GPU."""
        free = vllm_cache_bytes(self._gpu_bytes / self.place.sharers, self._weight_bytes)
        return free if self.place.sharers == 1 else min(free, SHARED_CACHE)

    @property
    def _weight_bytes(self) -> int:
        return self.experiment.engines.weight_bytes // len(self.place.gpus)

    @property
    def _gpu_bytes(self) -> int:
        return min((gpu.bytes for gpu in self.place.gpus), default=0)
