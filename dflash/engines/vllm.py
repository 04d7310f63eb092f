"""vLLM: its installation, its command line and its API."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from packaging.version import Version

from dflash.catalog.families import family
from dflash.catalog.gpus import BLACKWELL, FP8_FROM, GPUS, HOPPER, gpu_named
from dflash.drafter.spec import DrafterSpec
from dflash.engines import install
from dflash.engines.address import Address, private_socket
from dflash.engines.deployment import Deployment
from dflash.engines.engine import Engine, Placement, Program
from dflash.engines.http import Server, Streamed
from dflash.engines.interface import Completer, Request
from dflash.engines.vllm_launch import FOR_HYBRIDS, OWN_SAMPLER, TOKENS_WITH_IMAGES, Launch, release
from dflash.engines.vllm_options import DRAFTING, Options, as_words, serving_options, with_flags
from dflash.engines.vllm_replica import Replica, ReplicaPool
from dflash.errors import UserError
from dflash.planning.hashes import short_hash
from dflash.planning.served import MTP, NGRAM, SUFFIX
from dflash.system import machine

if TYPE_CHECKING:
    from dflash.engines.vllm_states import Extractor

PINNED, CUDA = "0.36.0", "13"  # that its wheel is built for
LOCK = Path(__file__).with_name("vllm.lock")
OLDEST = "0.26"
WITH_GRAPHS = "adaptive", "all_graphs", "prefill_graphs"  # which an eager server lacks
# The first release of those that we know with each method and each field of `Tuning`.
SINCE = dict.fromkeys([NGRAM, MTP, "schedule", "sampled_drafts"], OLDEST)
SINCE |= dict.fromkeys([SUFFIX, "fp8", "flat_cache", *WITH_GRAPHS], "0.36")


def attention_flags(model_type: str, adaptive: bool = False) -> list[str]:
    """The flags that spare Blackwell a compile or a download of FlashInfer's kernels.

    Before Hopper, `adaptive` verification cannot use vLLM's default.
    """
    capability = _capability()
    if adaptive and capability and capability < HOPPER:
        return ["--attention-backend", "TRITON_ATTN"]
    backend = "TRITON_ATTN" if family(model_type).unusual_attention else "FLASH_ATTN"
    return ["--attention-backend", backend] * (capability == BLACKWELL)


def _capability() -> tuple[int, int] | None:
    names = filter(None, (gpu_named(gpu.name) for gpu in machine.visible_gpus()))
    return max((GPUS[name].capability for name in names), default=None)


class VllmServer(Server):
    takes_images = True

    def tokens(self, request: Request, repeat: int) -> list[int]:
        path, body = request.for_vllm()
        body["cache_salt"] = self.salt(repeat)
        return self.ask(path, lambda r: list(r.json()["choices"][0]["token_ids"]), body)

    def streamed(self, request: Request, repeat: int) -> Streamed:
        # Only the first token and the last are sent. Under load this process could otherwise set
        # the pace, and most of all for plain decoding, which has an event for every token.
        most = request.max_new_tokens
        path, body = request.for_vllm(return_token_ids=False, stream_interval=most)
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        body["cache_salt"] = self.salt(repeat)
        return self.stream(path, lambda last: last["usage"]["completion_tokens"], body)

    def version(self) -> str:
        return self.ask("/version", lambda r: r.json()["version"])

    def kv_cache_tokens(self) -> int | None:
        sizes = (sample.labels.get("kv_cache_size_tokens", "") for sample in self.metrics())
        return next(map(int, filter(str.isdecimal, sizes)), None)


class Vllm(Engine):
    _said: ClassVar[dict[str, str]] = {}  # to `--version`, which takes ten seconds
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
        return [["vllm", *as_words(serving_options(deployment))]]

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
        if is_recent := release(version) >= Version("0.36"):  # it refuses any other runner
            env.pop("VLLM_USE_V2_MODEL_RUNNER", None)
        if not (is_recent and self.own_command):  # that one is to sample as it does in service
            env = OWN_SAMPLER | env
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
        if (asked := short_hash(self.own_command, dict(os.environ))) not in self._said:
            self._said[asked] = self.ask_program(self.own_command, "--version", os.environ)
        if not (versions := re.findall(r"(?m)^(?:vllm )?(\d+\.\d+\S*)$", self._said[asked])):
            raise UserError(
                f"`{shlex.join(self.own_command)} --version` prints no version. Set "
                "engines.vllm.command to the program `vllm`, without `serve`."
            )
        return str(versions[-1])

    def abilities(self, program: Program) -> set[str]:
        found = {
            name for name, since in SINCE.items() if release(program.version) >= Version(since)
        }
        if "enforce-eager" in with_flags({}, self.own_arguments)[0]:
            found -= {*WITH_GRAPHS}
        if not self.gpus or (_capability() or FP8_FROM) < FP8_FROM:
            found.discard("fp8")
        return found

    def options(self, deployment: Deployment) -> tuple[Options, list[str]]:
        """The options with the user's own, and those of their flags that no file can hold."""
        if self.settings.model:
            deployment = replace(deployment, model=self.settings.model, revision=None)
        advised = attention_flags(deployment.model_type, deployment.tuning.adaptive)
        advised += FOR_HYBRIDS * deployment.is_hybrid
        ours = serving_options(deployment)
        options, rest = with_flags(ours, [*advised, *self.own_arguments])
        # Theirs may add to our drafter's settings. One with a method is for writing text.
        theirs = with_flags({}, self.own_arguments)[0].get(DRAFTING, {})
        if deployment.baseline is not None or "method" in theirs or "model" in theirs:
            options.pop(DRAFTING, None)
            options |= {DRAFTING: ours[DRAFTING]} if DRAFTING in ours else {}
        return options, rest

    def command(self, program: Program, deployment: Deployment) -> list[str]:
        options, rest = self.options(deployment)
        return [
            *program.command,
            *as_words(options),
            *rest,
            *[TOKENS_WITH_IMAGES] * deployment.images,
        ]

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
