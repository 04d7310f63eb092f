"""Deleting what finished rounds left: their caches, expired text, and what does not fit."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dflash.catalog.stages import stages_with
from dflash.config import Config
from dflash.follow import service
from dflash.follow.state import Home, State
from dflash.planning.experiment import Experiment, saved_experiments
from dflash.planning.paths import RESULTS, SAVED
from dflash.planning.seals import cutoff
from dflash.system.files import PARTIAL, folder_bytes, remove, size_text

log = logging.getLogger("dflash")

CACHE = RESULTS / "cache"
LASTING = "warmup", "merged", "gguf"  # caches that the next round would make again


def tidy(home: Home, state: State, config: Config) -> None:
    """Delete what is not to be kept between rounds, and note that in `state`."""
    _clear_workbench(home, state)
    _expire(home, state, cutoff(config.data.since) or 0)
    limit = config.follow.keep_gib * 2**30
    for folder in _expendable(home, state):
        if _kept_bytes(home, state) <= limit:
            break
        remove(folder)
    state.texts = {number: one for number, one in state.texts.items() if home.text(number).exists()}
    stored = {f"ledger/{one.weights}" for one in state.rounds if home.round(one.number).exists()}
    _drop(home, state, {name for name in state.leftovers if name.startswith("ledger/")} - stored)
    for path in [*home.path.rglob(f"*{PARTIAL}"), *CACHE.glob(f"*{PARTIAL}/")]:
        remove(path)
    if (kept := _kept_bytes(home, state)) > limit:
        log.warning(
            "What must be kept takes %s, which is over follow.keep_gib. Raise that.",
            size_text(kept),
        )


def _clear_workbench(home: Home, state: State) -> None:
    """Remove the last round's experiment and its caches. Its logs go with its text."""
    if not (home.workbench.exists() and state.rounds):
        return
    number, lasting = state.rounds[-1].number, set[str]()
    with suppress(OSError, ValueError):
        paths = Experiment.model_validate_json((home.workbench / SAVED).read_bytes()).paths
        lasting = {name for stage, name in paths.caches.items() if stage in LASTING}
        (home.workbench / "logs").rename(home.text(number) / "logs")
    _drop(home, state, {name for name in state.leftovers if "/" not in name} - lasting)
    for path in home.text(number).glob("older-*"):  # it would outlive the text that it is from
        path.unlink()
    remove(home.workbench)


def _expire(home: Home, state: State, since: float) -> None:
    """Remove each round's text whose first call is from before `since`, and that of round 0."""
    for number, text in state.texts.items():
        if (text.oldest or since) < since:
            remove(home.text(number))
    with suppress(OSError, ValueError):
        adopted = Experiment.model_validate_json((home.round(0) / SAVED).read_bytes())
        if (adopted.since or 0) < since:
            caches = adopted.paths.caches
            _drop(home, state, {caches[s] for s in stages_with("holds_text") if s in caches})


def _expendable(home: Home, state: State) -> Iterator[Path]:
    """The folders that may go for room, in order: drafters, and then text, the oldest first."""
    rounds, current = home.stored_rounds(), service.in_service(home)
    kept = {
        service.first_round(home, state),
        current,
        current and service.replaced_by(home, current),
    }
    yield from (home.round(number) for number in rounds if number not in kept)
    yield from (home.text(number) for number in sorted(state.texts) if number < state.next_number)


def _kept_bytes(home: Home, state: State) -> int:
    ours = [CACHE / name for name in state.leftovers]
    return folder_bytes(home.path, *ours) + sum(p.stat().st_size for p in ours if p.is_file())


def _drop(home: Home, state: State, names: set[str]) -> None:
    """Remove these from the cache, unless another experiment uses them."""
    own = home.name, home.workbench.name
    others = (one for one in saved_experiments() if names and one.config.name not in own)
    for name in names.difference(*(one.paths.caches.values() for one in others)):
        remove(CACHE / name)
    state.leftovers = [name for name in state.leftovers if name not in names]
