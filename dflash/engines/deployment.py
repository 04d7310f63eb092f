"""What the workflow knows of an engine that it can start, and of what it is to serve."""

import argparse
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

from dflash.config import Config, EngineConfig
from dflash.drafter.spec import DrafterSpec
from dflash.engines.address import Address
from dflash.engines.http import Client
from dflash.engines.process import run
from dflash.planning.paths import TEMPLATE_FILE, Paths
from dflash.sources import is_local
from dflash.system.files import user_path
from dflash.system.secrets import reveal
from dflash.target.spec import TargetShape


@dataclass(frozen=True)
class Deployment:
    model: str  # target.model, or the folder in which its adapter is merged
    revision: str | None  # its commit, if it is on the hub
    trusted: bool
    home: Path  # results/<name>/
    target_gguf: Path
    draft_length: int  # 0 serves the target alone
    context: int | None = None  # tokens of one request; None is as many as fit
    concurrency: int | None = None  # None leaves it to the engine
    method: Literal["dflash", "dspark", "ngram"] = "dflash"  # ngram needs no drafter
    tensor_parallel: int = 1
    model_type: str = ""  # the target's
    has_template: bool = False  # other than the target's own; the export holds it
    variables: Mapping[str, Any] = field(default_factory=dict)  # of the template

    @classmethod
    def of(
        cls,
        config: Config,
        revision: str,
        spec: DrafterSpec,
        paths: Paths,
        target_shape: TargetShape | None = None,
        tensor_parallel: int = 1,
    ) -> "Deployment":
        target = config.target
        commit = None if is_local(target.model) else revision
        model = target.model if commit else str(user_path(target.model))
        if target.adapter:
            model, commit = str(paths.merged_target), None
        gguf = paths.target_gguf if "gguf" in paths.keys else Path("target.gguf")
        gguf = user_path(config.engines.llama_cpp.model or str(gguf))
        trusted, drafts = target.trust_remote_code, spec.block_size - 1
        method: Literal["dflash", "dspark"] = "dspark" if spec.markov_rank else "dflash"
        return cls(
            *(model, commit, trusted, paths.home, gguf, drafts),
            method=method,
            tensor_parallel=tensor_parallel,
            model_type=target_shape.model_type if target_shape else "",
            has_template=bool(target.chat_template),
            variables=target.variables,
        )

    def template_flags(self, file_flag: str, variables_flag: str) -> list[str]:
        """The flags with which a server renders prompts as training did."""
        file = [file_flag, str(self.home / "drafter" / TEMPLATE_FILE)] * self.has_template
        variables = json.dumps(self.variables, ensure_ascii=False)
        return [*file, *[variables_flag, variables] * bool(self.variables)]

    @property
    def hub_flags(self) -> list[str]:
        """vLLM and SGLang spell these alike."""
        pinned = ["--revision", self.revision] if self.revision else []
        return [*pinned, *["--trust-remote-code"] * self.trusted]


def merged_type(config: Config, target: TargetShape) -> str:
    """The target's model type if an adapter is merged into it, which saves its text part alone."""
    return target.model_type if config.target.adapter else ""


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
    def find(self, spec: DrafterSpec, merged: str = "") -> Program:
        """The user's program, or ours. Raises if it cannot be had, or cannot serve this drafter."""

    @abstractmethod
    def address(self) -> AbstractContextManager[Address]: ...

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

    @property
    def own_arguments(self) -> list[str]:
        """engines.<name>.args without keys, which any user could read on a command line."""
        return _split_keys(self.settings.args)[1]

    @property
    def own_env(self) -> dict[str, str]:
        """The hub's token of engines.<name>.args. An API key is left out: see address.py."""
        token = _split_keys(self.settings.args)[0].hf_token
        return {"HF_TOKEN": reveal(token)} if token else {}


def _split_keys(words: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--api-key", "--api_key", "--api-key-file", nargs="*")
    parser.add_argument("--hf-token", "--hf_token", nargs="?")
    return parser.parse_known_args(words)
