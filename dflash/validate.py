"""Stage validate: check packages, devices, memory and disk against the config, before any work.

It lists all problems at once, and imports torch only when it has seen that work elsewhere.
"""

import logging
import platform
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

import psutil

from dflash.checks import devices, packages, target
from dflash.checks.devices import probe_torch
from dflash.data.conversations import Shapes
from dflash.data.reader import Tally, read_conversations
from dflash.data.template import Template
from dflash.engines import store
from dflash.errors import UserError
from dflash.planning.experiment import Experiment
from dflash.runtime.spool import spool_problem
from dflash.sources import config_file, model_folder
from dflash.stage import run_stage
from dflash.system import machine
from dflash.target.spec import TargetShape, read_config, shape_of

log = logging.getLogger("dflash")

RECORDED = ("dflash-workflow", "torch", "triton", "transformers", "pyarrow", "snakemake")


def validate(experiment: Experiment) -> dict[str, Any]:
    """Check the machine, the data and the target against the config, and download the target."""
    installed, cards, settings = packages.installed(), machine.cards(), experiment.config.target
    problems = [*packages.problems(installed), *experiment.unresolved.values()]
    problems += [*devices.busy_problems(experiment, cards), *devices.tool_problems(experiment)]
    problems += file_problems(experiment)
    with _noting(problems):
        torch = probe_torch(experiment.gpus)
        problems += devices.gpu_problems(experiment, torch, cards)
        config_folder = config_file(settings.model, experiment.revision).parent
        config = read_config(config_folder, settings.trust_remote_code)
        shape = shape_of(config)
        problems += target.family_problems(experiment, config, shape)
        problems += target.setting_problems(experiment, shape)
        problems += space_problems(experiment, shape)
        sizes = [card.bytes for card in cards[: experiment.gpus] if card.bytes]
        memory = min(sizes, default=psutil.virtual_memory().total)
        problems += target.fit_problems(experiment, config, memory)
    _refuse(problems)
    with _noting(problems):
        log.info("Fetching %s, unless it is here already.", settings.model)
        folder = model_folder(settings.model, experiment.revision)
        problems += target.weight_problems(folder)
        problems += target.weight_problems(experiment.start.folder) if experiment.start else []
        Template(folder, settings.thinking, settings.trust_remote_code)
    _refuse(problems)
    environment = {
        "host": socket.gethostname(),
        "system": platform.platform(),
        "cores": machine.cores(),
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "gpus": ", ".join(card.name for card in cards[: experiment.gpus]) or "none",
        **({"driver": cards[0].driver, "cuda": torch.cuda} if experiment.gpus and cards else {}),
        "python": platform.python_version(),
        **{name: installed[name].version for name in RECORDED if name in installed},
    }
    return {
        "target": asdict(shape),
        "target_folder": str(folder),
        "served": target.is_served(shape),
        "environment": environment,
    }


def file_problems(experiment: Experiment) -> list[str]:
    """Each source's first rows. An unreadable evaluation file must not show only after training."""
    data = experiment.config.data
    problems: list[str] = []
    read = partial(read_conversations, shapes=Shapes(data.columns, data.roles))
    for source in [*experiment.sources, *experiment.evaluation_sources]:
        with _noting(problems), closing(read(source.files()[0], id, Tally(quiet=True))) as rows:
            next(rows)
    return problems


def space_problems(experiment: Experiment, shape: TargetShape) -> list[str]:
    token_bytes = experiment.state_bytes(shape)
    if experiment.streams:
        problem = spool_problem(experiment.config, token_bytes)
    else:
        problem = store.foreseen_lack_of_space(experiment, token_bytes)
    return [problem] if problem else []


@contextmanager
def _noting(problems: list[str]) -> Iterator[None]:
    """A problem that leaves the rest of a block with nothing to check."""
    try:
        yield
    except UserError as error:
        problems.append(str(error))
    except (ImportError, OSError) as error:
        if getattr(error, "errno", None):
            raise
        problems.append(f"A package does not import ({error}). Run `pip check`.")


def _refuse(problems: list[str]) -> None:
    # Planning and validate may both have asked the hub, and been told the same.
    distinct = {problem.split(" (")[0]: problem for problem in problems}.values()
    if distinct:
        lines = (problem.replace("\n", "\n  ") for problem in distinct)
        raise UserError("This run cannot start." + "".join(f"\n  - {line}" for line in lines))


if __name__ == "__main__":
    run_stage("validate", validate)
