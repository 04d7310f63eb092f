"""Which engine a config asks for, and whether it can be had."""

import time
from pathlib import Path

from dflash.config import Config
from dflash.drafter.spec import DrafterSpec
from dflash.engines.deployment import Deployment, Launcher, Program, merged_type
from dflash.engines.http import Client, ask
from dflash.engines.interface import api_key, base_url, open_session
from dflash.engines.llamacpp import LlamaCpp, LlamaCppClient
from dflash.engines.process import serving
from dflash.engines.sglang import SglangClient
from dflash.engines.vllm import Vllm, VllmClient
from dflash.errors import UserError
from dflash.measure.load import Measurement, Workload, measure
from dflash.system.secrets import shell_line
from dflash.target.spec import TargetShape

LAUNCHERS: dict[str, type[Launcher]] = {"vllm": Vllm, "llama.cpp": LlamaCpp}
CLIENTS: dict[str, type[Client]] = {  # by the `owned_by` of their models
    "vllm": VllmClient,
    "llamacpp": LlamaCppClient,
    "sglang": SglangClient,
}


def find_engine(
    config: Config, gpus: int, target: TargetShape, spec: DrafterSpec, logs: Path
) -> tuple[Launcher, Program]:
    """Installs it if need be."""
    name = config.bench.launcher
    launcher = LAUNCHERS[name](config.engines.named(name), gpus, logs)
    if not (target.model_type.startswith(launcher.families) or config.target.allow_unserved):
        raise UserError(
            f"{name} is not known to tap a {target.model_type} model for DFlash. Set another "
            "bench.engine or, to try all the same, `target: {allow_unserved: true}`."
        )
    return launcher, launcher.find(spec, merged_type(config, target))


def measure_server(
    launcher: Launcher,
    program: Program,
    deployment: Deployment,
    workload: Workload,
    log_file: Path,
    timed: bool = True,
    scored: bool = False,
) -> Measurement:
    """Start one, put it under load, and end it."""
    command = [*program.command, *launcher.arguments(deployment), *launcher.own_arguments]
    start = time.perf_counter()
    with (
        launcher.address() as address,
        serving(launcher.name, command, address, log_file, launcher.remedy, program.env),
    ):
        measured = measure(launcher.client(address.url, address.key), workload, timed, scored)
    measured.command, measured.seconds = shell_line(command), time.perf_counter() - start
    return measured


def connect(url: str, engine: str) -> Client:
    """To a server that the user started. If `engine` names no kind, the server is asked."""
    key, kind = api_key(), next((c for c in CLIENTS.values() if c.engine == engine), None)
    if kind is None:
        with open_session(url, key) as session:
            owner = ask(
                session, base_url(url), "/v1/models", lambda r: str(r.json()["data"][0]["owned_by"])
            )
        if not (kind := CLIENTS.get(owner)):
            raise UserError(
                f"{url} calls itself {owner[:40]}. Set bench.engine to its kind: vllm, "
                "llama.cpp or sglang."
            )
    return kind(url, key)
