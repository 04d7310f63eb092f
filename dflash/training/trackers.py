"""Mirroring metrics.jsonl to Weights & Biases or MLflow. Each reads its own environment variables.

A thread of the stage follows the file, and no rank knows of it. So a tracker that fails or hangs
never holds up a step.
"""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from dflash.config import flat
from dflash.planning.experiment import Experiment
from dflash.training.metrics import read_metrics

log = logging.getLogger(__name__)

PROJECT = "dflash-workflow"
POLL_SECONDS, PATIENCE_SECONDS = 5.0, 60.0

Send = Callable[[dict[str, float], int], Any]  # figures, and their step


@contextmanager
def tracking(experiment: Experiment) -> Iterator[None]:
    if experiment.config.train.tracker == "none":
        yield
        return
    ended = threading.Event()
    thread = threading.Thread(target=_follow, args=(experiment, ended), daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(PATIENCE_SECONDS)


def _follow(experiment: Experiment, ended: threading.Event) -> None:
    """Send the lines of metrics.jsonl to the tracker as they appear, until `ended` is set.

    Each start of the stage is a run, with all the steps so far.
    """
    tracker, sent, is_last = experiment.config.train.tracker, 0, False
    try:
        with TRACKERS[tracker](experiment) as send:
            while not is_last:
                is_last = ended.wait(POLL_SECONDS)
                for line in read_metrics(experiment.paths.metrics):
                    if (step := line.pop("step")) > sent:
                        send({k: float(v) for k, v in line.items() if v is not None}, sent := step)
    except Exception as error:  # any of the library's own
        log.warning("%s failed (%s). Training goes on without it.", tracker, str(error)[:200])


@contextmanager
def _wandb(experiment: Experiment) -> Iterator[Send]:
    import wandb

    config, project = experiment.config, os.environ.get("WANDB_PROJECT", PROJECT)
    folder = experiment.paths.home
    with wandb.init(
        project=project, name=config.name, config=_settings(experiment), dir=folder
    ) as run:
        yield run.log


@contextmanager
def _mlflow(experiment: Experiment) -> Iterator[Send]:
    import mlflow

    if not {"MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID"} & os.environ.keys():
        mlflow.set_experiment(PROJECT)
    with mlflow.start_run(run_name=experiment.config.name):
        mlflow.log_params(_settings(experiment))
        yield mlflow.log_metrics


def _settings(experiment: Experiment) -> dict[str, Any]:
    """The settings to send to a tracker.

    Those that may hold a key or a prompt, such as a server's flags, are left out.
    """
    config = experiment.config
    settings = flat(config.model_dump(include={"drafter", "train"}))
    return settings | {"target.model": config.target.model, "seed": config.seed}


TRACKERS = {"wandb": _wandb, "mlflow": _mlflow}
