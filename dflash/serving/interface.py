"""What the workflow knows of an engine that it can start, and of what it is to serve."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from dflash.config import Config, EngineConfig
from dflash.drafter.spec import DrafterSpec
from dflash.planning.paths import Paths
from dflash.serving.client import Client
from dflash.serving.process import run
from dflash.sources import is_local
from dflash.system.files import user_path

LEAST_CONTEXT = 4096  # an engine's own default is the target's longest, which often does not fit


@dataclass(frozen=True)
class Deployment:
    model: str  # target.model, or the folder in which its adapter is merged
    revision: str | None  # its commit, if it is on the hub
    trusted: bool
    home: Path  # results/<name>/
    target_gguf: Path
    draft_length: int  # 0 serves the target alone
    context: int  # tokens of one request
    concurrency: int | None = None  # None leaves it to the engine
    method: Literal["dflash", "dspark", "ngram"] = "dflash"  # ngram needs no drafter
    tensor_parallel: int = 1

    @classmethod
    def of(
        cls,
        config: Config,
        revision: str,
        spec: DrafterSpec,
        paths: Paths,
        tensor_parallel: int = 1,
    ) -> "Deployment":
        target = config.target
        commit = None if is_local(target.model) else revision
        context = min(spec.max_positions, max(LEAST_CONTEXT, config.data.max_length))
        model = target.model if commit else str(user_path(target.model))
        if target.adapter:
            model, commit = str(paths.merged_target), None
        gguf = paths.target_gguf if "gguf" in paths.keys else Path("target.gguf")
        gguf = user_path(config.engines.llama_cpp.model or str(gguf))
        trusted, drafts = target.trust_remote_code, spec.block_size - 1
        method: Literal["dflash", "dspark"] = "dspark" if spec.markov_rank else "dflash"
        return cls(
            model, commit, trusted, paths.home, gguf, drafts, context, None, method, tensor_parallel
        )

    @property
    def hub_flags(self) -> list[str]:
        """vLLM and SGLang spell these alike."""
        pinned = ["--revision", self.revision] if self.revision else []
        return [*pinned, *["--trust-remote-code"] * self.trusted]


@dataclass(frozen=True)
class Program:
    """An engine that has been found, or installed."""

    command: list[str]
    version: str
    env: Mapping[str, str]


class Launcher(ABC):
    client: ClassVar[type[Client]]
    families: ClassVar[tuple[str, ...]]  # the model types that it can tap, by how they begin
    remedy: ClassVar[str]  # for a server that dies

    def __init__(self, settings: EngineConfig, gpus: int, logs: Path) -> None:
        self.settings, self.gpus, self.logs = settings, gpus, logs

    @property
    def name(self) -> str:
        return self.client.engine

    @abstractmethod
    def find(self, spec: DrafterSpec) -> Program:
        """The user's program, or ours. Raises if it cannot be had, or cannot serve this drafter."""

    @abstractmethod
    def arguments(self, deployment: Deployment) -> list[str]: ...

    @abstractmethod
    def prepare_target(self, folder: Path, dtype: str, gguf: Path | None) -> None:
        """Convert the target, if the engine needs that. With no `gguf`, only check that it can."""

    def ask_program(self, command: list[str], flag: str, env: Mapping[str, str]) -> str:
        remedy = f"Set engines.{self.name}.command to a working program, or leave it out."
        return run(
            f"Asking {self.name} for {flag}",
            [*command, flag],
            self.logs / f"{self.name}.log",
            remedy,
            env,
        )

    @property
    def own_command(self) -> list[str]:
        """engines.<name>.command, with ~ expanded."""
        return [
            str(user_path(word)) if word.startswith("~") else word for word in self.settings.command
        ]
