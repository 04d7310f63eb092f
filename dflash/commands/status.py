"""dflash-workflow status: how far a run has come, or how it ended."""

import time
from collections.abc import Iterator
from contextlib import suppress

from huggingface_hub.utils import disable_progress_bars

from dflash.commands.estimate import find_device, remaining
from dflash.commands.folder import experiments, find_export, state
from dflash.commands.guess import guess_text
from dflash.commands.live import check_server
from dflash.errors import UserError
from dflash.follow.service import describe
from dflash.follow.state import Home
from dflash.planning.cost import Model
from dflash.planning.experiment import Experiment
from dflash.planning.paths import PROGRESS, RANKS, RESULTS, ROUNDS, SAVED
from dflash.planning.records import ValidateRecord, WarmupRecord
from dflash.reporting.sweeps import read_sweeps
from dflash.runtime.job import Status, sides
from dflash.system.progress import Progress, duration, last_error
from dflash.training.metrics import read_metrics


def status(name: str | None, server: str | None = None) -> None:
    disable_progress_bars()
    if server:
        print(check_server(find_export(name).parents[1], server))
        return
    followed = [Home(path.parent.name) for path in sorted(RESULTS.glob(f"{name or '*'}/{ROUNDS}"))]
    for one in followed:
        print(describe(one))
    if name and followed:
        name = followed[0].workbench.name
    homes = {home.name: home for home in experiments() if (home / SAVED).exists()}
    homes = {key: home for key, home in homes.items() if not (home / ROUNDS).exists()}
    if not homes or (name and name not in homes):
        if followed:
            return
        raise UserError(
            f"There has been no such run here. Those that there were: {', '.join(homes) or 'none'}."
        )
    home = (
        homes[name] if name else max(homes.values(), key=lambda one: (one / SAVED).stat().st_mtime)
    )
    said = state(home)
    print(f"{home.name}: {said}")
    experiment = Experiment.model_validate_json((home / SAVED).read_bytes())
    lines = list(_progress(experiment)) if said.startswith("running") else []
    if said.startswith("failed") and (error := last_error(home / "logs", home / SAVED)):
        lines.append(error[1])
    scored = [m for m in read_metrics(experiment.paths.metrics) if m.get("val_acceptance_length")]
    if scored:
        score, step = scored[-1]["val_acceptance_length"], scored[-1]["step"]
        lines.append(f"Validation acceptance length {score:.2f}, at step {step:,}.")
    if experiment.points:
        sweep = read_sweeps(RESULTS).get(home.name)
        done, count = len(sweep.points) if sweep else 0, len(experiment.points)
        lines += [
            f"{done} of {count} experiments are finished.",
            *([sweep.verdict] if sweep else []),
        ]
    for line in lines:
        print(f"  {line}")


def _progress(experiment: Experiment) -> Iterator[str]:
    if not (progress := Progress.read(PROGRESS)):
        return
    if progress.unit:
        yield f"{progress}."
    if experiment.points:
        return
    with suppress(UserError):  # it has not been validated yet
        warmup = WarmupRecord.load(experiment.paths.record("warmup"))
        shape, device = (
            ValidateRecord.read(experiment.paths).target,
            find_device(experiment, None)[1],
        )
        text = guess_text(experiment, shape.max_positions).text
        model = Model(experiment, shape, device, text, warmup.rates if warmup else None)
        left = {stage: 3600 * cost.hours for stage, cost in remaining(model).items()}
        yield time_left(progress, left)
    ranks = [rank for path in RANKS.glob("*/*.status") if (rank := Status.read(path))]
    for role, side in sides(ranks).items() if progress.stage == "train" else []:
        if total := side.busy_seconds + side.waiting_seconds:
            awaited = "rows" if role == "drafter" else "room in the spool"
            yield f"The {role}s wait for {awaited} {side.waiting_seconds / total:.0%} of the time."


def time_left(progress: Progress, modelled: dict[str, float]) -> str:
    """Say how long the run has left.

    The running stage goes by its own pace if it has one, and otherwise by the cost model.
    """
    after = sum(seconds for stage, seconds in modelled.items() if stage != progress.stage)
    paced, spent = progress.seconds_left, time.time() - progress.began
    own = modelled.get(progress.stage, 0) - spent if paced is None else paced
    if own < 0:
        return (
            f"This stage has run for {duration(spent)}, which is longer than estimated. "
            f"Those after it take about {duration(after)}."
        )
    return f"About {duration(own + after)} left for the whole run."
