"""dflash-workflow follow and rollback: learn from live logs in rounds, and take a round back."""

import logging
import signal
import time
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache, partial
from pathlib import Path

from dflash.commands.folder import experiments
from dflash.config import Config
from dflash.errors import STOPPED, UserError
from dflash.follow import service
from dflash.follow.intake import Intake
from dflash.follow.page import write_page
from dflash.follow.round import NotPromoted, RoundRun
from dflash.follow.state import Home, Round, State
from dflash.follow.tidy import tidy
from dflash.follow.workbench import Workbench
from dflash.planning.hashes import short_hash
from dflash.planning.overlays import read_config
from dflash.planning.paths import NEXT_ROUND, RESULTS, ROUNDS
from dflash.planning.resolve import plan_experiment
from dflash.sources import template_text
from dflash.system.files import try_lock
from dflash.system.progress import start_log

log = logging.getLogger("dflash")


def follow(overlays: list[Path], once: bool, cores: str) -> None:
    experiments()  # it says so if this is no working folder
    start_log("follow")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    config = _config(overlays)
    (home := Home(config.name)).path.mkdir(parents=True, exist_ok=True)
    if not (lock := try_lock(home.lock)):
        raise UserError(f"Another `follow` is alive for {home.name}. Stop it, or wait for it.")
    with lock:
        state, say = home.read(), lru_cache(2)(partial(log.info, "%s"))  # not at every look
        state.overlays = list(map(str, overlays))
        while True:
            if waiting := _seal(home, state, config):
                say(waiting)
            else:
                with suppress(*[NotPromoted] * (not once)):
                    _finish_round(home, state, config, cores)
            if once:
                return
            time.sleep(config.follow.poll_seconds * bool(waiting))
            try:
                config = _config(overlays).model_copy(update={"name": home.name})
            except UserError as error:
                say(f"The settings stay as they were. {error}")


def rollback(name: str, to: int | None) -> None:
    if name not in (followed := [path.parent.name for path in RESULTS.glob(f"*/{ROUNDS}")]):
        raise UserError(
            f"{name} is not followed here. Those that are: {', '.join(followed) or 'none'}."
        )
    state = (home := Home(name)).read()
    command = _config([*map(Path, state.overlays)]).follow.on_promote
    with service.changing(home):
        current = service.in_service(home)
        if to is None and (not current or (to := service.replaced_by(home, current)) is None):
            raise UserError(
                f"{name} had no drafter before this one, so there is none to go back to."
            )
        if to not in (stored := home.stored_rounds()):
            raise UserError(f"The drafter of round {to} is not kept. Those of these are: {stored}.")
        service.put_in_service(home, to, current, command)
        write_page(home, state)
    print(f"The drafter of round {to} is in service.")


def _config(overlays: list[Path]) -> Config:
    config = read_config([Path("config/config.yaml"), *overlays])
    if not any(isinstance(source, str) for source in config.data.sources):
        raise UserError("There is no log to follow. Name its files in data.sources.")
    if config.sweep or not config.train.steps:
        raise UserError("A round trains one drafter. Leave out `sweep`, and `train: {steps: 0}`.")
    return config


def _seal(home: Home, state: State, config: Config) -> str:
    """See that a round is pending, or else say what it waits for."""
    target = _target(config)
    if not state.pending:
        with service.changing(home):
            tidy(home, state, config)
        intake = Intake(home, state, config.data)
        intake.take()
        if intake.tally.dropped:
            log.warning("Passed over:%s", intake.tally.explain())
        calls, least = state.texts[state.next_number].calls, config.follow.min_calls
        has_changed = bool(state.rounds) and state.rounds[-1].target != target
        if calls >= least or (has_changed and any(one.calls for one in state.texts.values())):
            state.pending = Round(number=state.next_number, calls=calls)
            cause = ", since the target has changed" * has_changed
            log.info("Round %d begins, with %d new calls%s.", state.next_number, calls, cause)
        home.write(state)
        service.adopt(home)
        if not state.pending:
            return f"There are {calls:,} new calls, and a round needs {least:,} (follow.min_calls)."
    state.pending.target = target
    return ""


def _finish_round(home: Home, state: State, config: Config, cores: str) -> None:
    record = state.pending
    assert record
    start = time.monotonic() - record.seconds

    def save() -> None:
        record.seconds = time.monotonic() - start
        home.write(state)

    service.adopt(home)
    record.training = short_hash(config.model_dump(include={"train", "follow", "seed"}))
    record.serving = short_hash(
        record.target, config.model_dump(include={"bench", "engines", "target"})
    )
    failure = None
    try:
        while not RoundRun(Workbench(home, state, cores, save), config, record).run():
            log.info("A rollback came between, so the round starts again from that drafter.")
    except NotPromoted as error:
        failure = error
    except KeyboardInterrupt:
        save()
        log.info("%s", STOPPED)
        raise
    record.ended = datetime.now(UTC).isoformat(timespec="seconds")
    state.rounds, state.pending = [*state.rounds, record], None
    save()
    with service.changing(home):
        tidy(home, state, config)
        save()
        write_page(home, state)
    log.info(
        "Round %d is %s. %s Open %s/report.html.",
        record.number,
        record.outcome(service.in_service(home)),
        record.reason,
        home.path,
    )
    if failure:
        raise failure


def _target(config: Config) -> str:
    """A hash of the target as it is served: its weights, its template, and their variables."""
    no_data = {"sources": [], "self_prompts": 1}
    bare = config.changed(data=no_data, evaluate={"sources": []}, drafter={"init": ""})
    experiment = plan_experiment(bare.model_copy(update={"name": config.name + NEXT_ROUND}))
    if problem := experiment.unresolved.get("target"):
        raise UserError(problem)
    target = config.target
    return short_hash(experiment.weights, template_text(target.chat_template), target.variables)
