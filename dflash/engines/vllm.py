"""vLLM: its installation, its command line and its API."""

import json
import os
import re
import shlex
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.version import Version

from dflash.catalog.families import family
from dflash.catalog.gpus import BLACKWELL, GPUS, gpu_named
from dflash.drafter.spec import DrafterSpec
from dflash.engines import install
from dflash.engines.address import Address, private_socket
from dflash.engines.deployment import NGRAM, Deployment
from dflash.engines.engine import Engine, Placement, Program
from dflash.engines.http import Server
from dflash.engines.interface import Completer, Request
from dflash.engines.vllm_launch import Launch, release
from dflash.engines.vllm_replica import Replica, ReplicaPool
from dflash.errors import UserError
from dflash.planning.hashes import short_hash
from dflash.system import machine

if TYPE_CHECKING:
    from dflash.engines.vllm_states import Extractor

PINNED, CUDA = "0.36.0", "13"  # that its wheel is built for
LOCK = Path(__file__).with_name("vllm.lock")
OLDEST = "0.26"
SEQUENCES, PROMPT_TOKENS = 256, 8192  # at once, unless a load is given; and of prompts, in a step


def attention_flags(model_type: str) -> list[str]:
    """The flags that spare Blackwell a compile or a download of FlashInfer's kernels."""
    names = filter(None, (gpu_named(gpu.name) for gpu in machine.visible_gpus()))
    is_blackwell = any(GPUS[name].capability == BLACKWELL for name in names)
    backend = "TRITON_ATTN" if family(model_type).unusual_attention else "FLASH_ATTN"
    return ["--attention-backend", backend] * is_blackwell


def arguments(deployment: Deployment) -> list[str]:
    d, sequences = deployment, deployment.concurrency or SEQUENCES
    words = ["serve", d.model, *d.hub_flags, "--dtype", "bfloat16"]
    words += ["--host", "127.0.0.1"]  # or anyone on the network could use it, with no key
    words += d.template_flags("--chat-template", "--default-chat-template-kwargs")
    # A step verifies a block for each sequence, and vLLM 0.26 sets as much again aside to draft.
    budget = 2 * sequences * (d.draft_length + 1) + PROMPT_TOKENS
    words += ["--max-model-len", str(d.context or "auto"), "--max-num-seqs", str(sequences)]
    words += ["--max-num-batched-tokens", str(budget)]
    if d.tensor_parallel > 1:
        words += ["--tensor-parallel-size", str(d.tensor_parallel)]
    if d.draft_length:
        source = (
            {"prompt_lookup_max": 4} if d.method == NGRAM else {"model": str(d.home / "drafter")}
        )
        drafting = {"method": d.method, **source, "num_speculative_tokens": d.draft_length}
        words += ["--speculative-config", json.dumps(drafting, ensure_ascii=False)]
    return words


class VllmServer(Server):
    def tokens(self, request: Request) -> list[int]:
        salt = {"cache_salt": uuid.uuid4().hex}  # prompts repeat here, as real ones would not
        body = request.openai_fields | request.vllm_fields | salt
        return self.ask(
            "/v1/completions", lambda r: list(r.json()["choices"][0]["token_ids"]), body
        )

    def version(self) -> str:
        return self.ask("/version", lambda r: r.json()["version"])

    def kv_cache_tokens(self) -> int | None:
        sizes = (sample.labels.get("kv_cache_size_tokens", "") for sample in self.metrics())
        return next(map(int, filter(str.isdecimal, sizes)), None)


class Vllm(Engine):
    server = VllmServer
    remedy = (
        "If memory ran out, lower bench.concurrency, raise target.tensor_parallel, or add "
        "--gpu-memory-utilization to engines.vllm.args. For another vLLM, set engines.vllm.command."
    )

    @contextmanager
    def open_writer(self, place: Placement) -> Iterator[Completer]:
        launch = self.launch(place)
        with (
            closing(Replica(launch, launch.for_text())) as replica,
            closing(ReplicaPool(replica)) as pool,
        ):
            yield pool

    def open_capturer(self, place: Placement) -> AbstractContextManager["Extractor"]:
        from dflash.engines.vllm_states import extracting  # it imports torch

        return extracting(self.launch(place))

    def launch(self, place: Placement) -> Launch:
        advised = attention_flags(place.experiment.target_shape.model_type)
        program = self.program(place.experiment.engines.vllm_version)
        return Launch(place, program, [*advised, *self.own_arguments], self.server)

    @classmethod
    def commands(cls, deployment: Deployment) -> list[list[str]]:
        return [["vllm", *arguments(deployment)]]

    @classmethod
    def version_needed(cls, least: str, deployment: Deployment) -> str:
        merged = family(deployment.model_type * deployment.has_adapter).merged_from_vllm
        return f"{max(least, merged, key=Version)} or later"

    def find(self, spec: DrafterSpec | None, merged_type: str = "") -> Program:
        version = self._own_version() if self.own_command else PINNED
        if spec:
            _check_version(version, spec.kind.title, spec.kind.least_versions.get(self.name))
        _check_version(version, "this workflow", OLDEST)
        least = family(merged_type).merged_from_vllm
        _check_version(version, f"{merged_type} with an adapter", least)
        return self.program(version)

    def program(self, version: str) -> Program:
        """The program that `find` found, without the ten seconds of asking for its version."""
        if command := self.own_command:
            env = dict(os.environ)
        else:
            venv = self._install()
            command, env = [str(venv / "bin/vllm")], install.isolated(venv)
        env.pop("VLLM_API_KEY", None)
        if release(version) >= Version("0.36"):  # it has one runner, and refuses another
            env.pop("VLLM_USE_V2_MODEL_RUNNER", None)
        # That sampler is compiled with nvcc at the start. vLLM has another.
        env.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")
        # Or each command line would tune a hybrid target's kernels anew, for over a minute.
        env.setdefault("TRITON_CACHE_DIR", str(install.home("vllm-compiled") / "triton"))
        # Its inner sockets would otherwise listen on the network.
        inner = {
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
        }
        return Program(command, version, env | inner | self.own_env | {"VLLM_NO_USAGE_STATS": "1"})

    def address(self) -> AbstractContextManager[Address]:
        return private_socket()

    def _own_version(self) -> str:
        said = self.ask_program(self.own_command, "--version", os.environ)
        if not (versions := re.findall(r"(?m)^(?:vllm )?(\d+\.\d+\S*)$", said)):
            raise UserError(
                f"`{shlex.join(self.own_command)} --version` prints no version. Set "
                "engines.vllm.command to the program `vllm`, without `serve`."
            )
        return str(versions[-1])

    def arguments(self, deployment: Deployment) -> list[str]:
        if self.settings.model:
            deployment = replace(deployment, model=self.settings.model, revision=None)
        return [*arguments(deployment), *attention_flags(deployment.model_type)]

    def _install(self) -> Path:
        if not self.gpus:
            raise UserError(
                "vLLM's wheel needs a GPU, and this run has none. Name a CPU build in "
                "engines.vllm.command, or another engine: llama.cpp for bench.engine, and builtin "
                "for target.engine and capture.engine."
            )
        for gpu in machine.visible_gpus()[:1]:
            if gpu.is_too_old_for(CUDA):
                least = machine.LEAST_DRIVER[CUDA]
                raise UserError(
                    f"The NVIDIA driver is {gpu.driver}, and vLLM's wheel needs {least}. "
                    "Upgrade it, or name a vLLM built for your CUDA in engines.vllm.command."
                )
        return install_pinned()


def install_pinned() -> Path:
    def fill(folder: Path) -> None:
        install.pip(folder / "venv", "vllm", "install", "--only-binary", "vllm", "-r", LOCK)

    name = f"vllm-{PINNED}-{short_hash(LOCK.read_text())}"
    return install.once(install.home(name), fill) / "venv"


def _check_version(version: str, kind: str, least: str | None) -> None:
    if least is None:
        raise UserError(f"vLLM cannot serve {kind}. Set another drafter.architecture.")
    if release(version) < Version(least):
        raise UserError(
            f"vLLM {version} cannot serve {kind}, which needs {least} or later. Install one "
            "in an environment of its own, and name it in engines.vllm.command."
        )
