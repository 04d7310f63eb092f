"""serve.yaml: the options with which `vllm serve --config` serves the drafter."""

from dataclasses import replace
from pathlib import Path

from dflash.catalog.engines import VLLM
from dflash.engines.deployment import Deployment
from dflash.engines.vllm import Vllm
from dflash.engines.vllm_options import as_file
from dflash.planning.experiment import Experiment
from dflash.planning.served import Served
from dflash.sources import is_local
from dflash.system.files import write_text
from dflash.system.secrets import shell_line


def write_serve_file(experiment: Experiment, deployment: Deployment, served: Served | None) -> str:
    """Write the settings that bench chose, or else the usual ones.

    Gives the command that serves them if they were measured, and otherwise nothing.
    """
    config, path = experiment.config, experiment.paths.serve_file
    engine = Vllm(VLLM, config.engines.named(VLLM), experiment.gpus, Path())
    is_measured = bool(served and config.bench.launcher == VLLM)
    about = "These settings were not measured. Set `bench: {engine: vllm}` to find the fastest."
    if served and is_measured:
        most = served.chosen.runs[-1].concurrency
        deployment = replace(deployment, tuning=served.chosen.tuning, concurrency=most)
        about = f"As measured on vLLM {served.version}, up to the load of max-num-seqs."

    options, rest = engine.options(replace(deployment, home=deployment.home.absolute()))
    if is_local(options["model"]):  # so that it starts from any folder
        options["model"] = str(Path(options["model"]).expanduser().absolute())
    command = shell_line(["vllm", "serve", "--config", str(deployment.home / path.name), *rest])
    keys = "It holds no secret: export VLLM_API_KEY and HF_TOKEN, if you need them."
    write_text(path, as_file(options, f"    {command}\n{about}\n{keys}"))
    return command * is_measured
