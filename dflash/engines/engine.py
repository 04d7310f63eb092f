"""The interface of an engine. Its row in catalog/engines.py says which parts it has."""

import argparse
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from dflash.config import EngineConfig
from dflash.drafter.spec import DrafterSpec
from dflash.engines.address import Address
from dflash.engines.deployment import Deployment
from dflash.engines.http import Server
from dflash.engines.interface import Completer
from dflash.engines.process import run, serving
from dflash.planning.experiment import Experiment
from dflash.runtime.rank import Rank
from dflash.system.files import user_path
from dflash.system.machine import Gpu
from dflash.system.secrets import reveal

if TYPE_CHECKING:
    from dflash.target.storing import Capturing


@dataclass(frozen=True)
class Placement:
    """Where one copy of the target runs: in a target rank, or in warmup."""

    experiment: Experiment
    stage: str
    gpus: Sequence[Gpu]  # its own; none on a CPU
    spool: Path  # a node-local folder, which is removed even if its rank is killed
    threads: int = 1
    sharers: int = 1  # the ranks on each of its GPUs, with this one
    number: int = 0  # among the target ranks of all nodes
    private_folder: Path = Path()  # for its copy of the compile cache
    tick: Callable[[], None] = lambda: None  # to be called whenever its work is seen to move

    @classmethod
    def of(cls, rank: Rank, stage: str) -> "Placement":
        sharers = rank.job.layout.sharers(rank.local_rank)
        own = rank.threads, sharers, rank.index, rank.private_folder, rank.tick
        return cls(rank.job.experiment, stage, rank.gpus, rank.spool, *own)


@dataclass(frozen=True)
class Program:
    """An engine's program, found or installed."""

    command: list[str]
    version: str
    env: Mapping[str, str]


class Engine:
    server: ClassVar[type[Server]]  # its API, if it serves
    remedy: ClassVar[str] = ""  # for a server that dies

    def __init__(self, name: str, settings: EngineConfig, gpus: int, logs: Path) -> None:
        self.name, self.settings, self.gpus, self.logs = name, settings, gpus, logs

    # If it writes, or captures:

    def open_writer(self, place: Placement) -> AbstractContextManager[Completer]:
        raise NotImplementedError

    def open_capturer(self, place: Placement) -> AbstractContextManager["Capturing"]:
        raise NotImplementedError

    # If it serves:

    @classmethod
    def commands(cls, deployment: Deployment) -> list[list[str]]:
        """The commands that a user types to serve the drafter."""
        raise NotImplementedError

    @classmethod
    def version_needed(cls, least: str, deployment: Deployment) -> str:
        """The version requirement after the engine's name on a model card.

        `least` is from the table of heads.
        """
        return f"{least} or later" if least else ""

    @classmethod
    def unsupported_reason(cls, deployment: Deployment) -> str:
        """Why this engine cannot rightly serve this deployment. Empty if it can."""
        return ""

    # If it is a program that the workflow starts:

    def find(self, spec: DrafterSpec | None, merged_type: str = "") -> Program:
        """Find the user's program for this engine, or ours.

        Raises if it cannot be had, or cannot serve the drafter. `merged_type` is the target's model
        type, if an adapter is merged into it.
        """
        raise NotImplementedError

    def address(self) -> AbstractContextManager[Address]:
        raise NotImplementedError

    def command(self, program: Program, deployment: Deployment) -> list[str]:
        """The command that serves a deployment, with the user's own flags."""
        raise NotImplementedError

    def abilities(self, program: Program) -> set[str]:
        """The baselines' methods and the fields of `Tuning` that this program has."""
        return set()

    def context(self, needed: int) -> int | None:
        """The context length to allocate for `needed` tokens a request. None is all that fit."""
        return None

    def prepare_target(self, folder: Path, dtype: str, gguf: Path | None) -> None:
        """Convert the target, if the engine needs that. With no `gguf`, only check that it can."""

    def prepare_drafter(self, deployment: Deployment) -> None:
        """Write any files beside the export that the engine's settings need."""

    @contextmanager
    def serve(self, program: Program, deployment: Deployment, log_file: Path) -> Iterator[Server]:
        """Run a server for as long as the block lasts."""
        command, env = self.command(program, deployment), dict(program.env)
        if self.gpus:  # Snakemake sets it, and vLLM would then keep that many threads spinning
            env.pop("OMP_NUM_THREADS", None)
        with (
            self.address() as address,
            serving(self.name, command, address, log_file, self.remedy, env),
        ):
            yield self.server(address.url, address.key)

    def ask_program(self, command: list[str], flag: str, env: Mapping[str, str]) -> str:
        remedy = f"Set engines.{self.name}.command to a working program, or leave it out."
        title, log_file = f"Asking {self.name} for {flag}", self.logs / f"{self.name}.log"
        return run(title, [*command, flag], log_file, remedy, env)

    @property
    def own_command(self) -> list[str]:
        """engines.<name>.command, with ~ expanded."""
        return [
            str(user_path(word)) if word.startswith("~") else word for word in self.settings.command
        ]

    @property
    def own_arguments(self) -> list[str]:
        """engines.<name>.args without secrets, which any user could read on a command line."""
        return _split_keys(self.settings.args)[1]

    @property
    def own_env(self) -> dict[str, str]:
        """The environment that carries the hub token given in engines.<name>.args.

        An API key is left out: see address.py.
        """
        token = _split_keys(self.settings.args)[0].hf_token
        return {"HF_TOKEN": reveal(token)} if token else {}


def _split_keys(words: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--api-key", "--api_key", "--api-key-file", nargs="*")
    parser.add_argument("--hf-token", "--hf_token", nargs="?")
    return parser.parse_known_args(words)
