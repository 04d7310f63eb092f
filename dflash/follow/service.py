"""The drafter in service. One link names it, so it changes in one step or not at all."""

import ctypes
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from dflash.errors import UserError
from dflash.follow.state import Home, State, Text
from dflash.planning.paths import QUANTIZED_GGUF
from dflash.system.files import PARTIAL, is_locked, read_json, remove, write_json

SERVED = "drafter", "drafter.gguf", QUANTIZED_GGUF, "serve.yaml"
LINKED = *SERVED, "summary.json", "data.json", "tables", "stages"
STORED = *LINKED, "report.html", "tensorboard"
REPLACED = "replaced.json"  # in a round's folder
AT_FDCWD, RENAME_EXCHANGE = -100, 2


def in_service(home: Home) -> int | None:
    return int(home.current.readlink().name) if home.current.is_symlink() else None


def describe(home: Home) -> str:
    """Where a followed name stands, for `status`."""
    state, current = home.read(), in_service(home)
    alive = "followed" if is_locked(home.lock) else "followed, but no `follow` is alive"
    lines = [f"{home.name}: {alive}"]
    lines += ["No drafter is in service." if current is None else f"Round {current} is in service."]
    lines += [
        f"Round {one.number} was {one.outcome(current)}. {one.reason}" for one in state.rounds[-1:]
    ]
    calls = state.texts.get(state.next_number, Text()).calls
    stands = "has begun with" if state.pending else "has"
    lines += [f"Round {state.next_number} {stands} {calls:,} new calls."]
    return "\n  ".join(lines)


def first_round(home: Home, state: State) -> int | None:
    """The first round whose drafter was in service."""
    served = {0, in_service(home), *(one.number for one in state.rounds if one.promoted)}
    return next((number for number in home.stored_rounds() if number in served), None)


def replaced_by(home: Home, number: int) -> int | None:
    """The round whose drafter was in service before this round's."""
    return read_json(home.round(number) / REPLACED)["round"]


def store(home: Home, number: int, results: Path, replaced: int | None) -> None:
    """Keep an experiment's results as a round's, whole or not at all."""
    staged = home.round(number).with_suffix(PARTIAL)
    remove(staged)
    staged.mkdir(parents=True)
    for path in filter(Path.exists, map(results.joinpath, STORED)):
        (shutil.copytree if path.is_dir() else shutil.copy2)(path, staged / path.name)
    write_json(staged / REPLACED, {"version": 1, "round": replaced})
    for path in filter(Path.is_file, staged.rglob("*")):  # or a power cut could leave half
        with path.open("rb") as file:
            os.fsync(file.fileno())
    staged.rename(home.round(number))


def adopt(home: Home) -> None:
    """Make a drafter that the workflow left under this name the one in service, as round 0."""
    if not home.stored_rounds() and (home.path / "drafter/model.safetensors").exists():
        store(home, 0, home.path, None)
    if home.stored_rounds() == [0]:
        _point(home.current, Path("rounds/0"))
        _link_entries(home)


@contextmanager
def changing(home: Home) -> Iterator[None]:
    """Keep a rollback apart from a promotion, and from the deleting of drafters."""
    with FileLock(home.path / "rounds" / "lock"):
        yield


def put_in_service(home: Home, number: int, otherwise: int | None, command: str) -> None:
    """Switch to a round's drafter and run the user's command. If that fails, switch `otherwise`."""
    _link_entries(home)
    _switch(home, number)
    places = {"DFLASH_DRAFTER": "drafter", "DFLASH_SERVE_CONFIG": "serve.yaml"}
    env = os.environ | {name: str(home.path.absolute() / own) for name, own in places.items()}
    if command and (
        status := subprocess.call(command, shell=True, env=env, stdin=subprocess.DEVNULL)
    ):
        _switch(home, otherwise)
        now = (
            "No drafter is in place"
            if otherwise is None
            else "The earlier drafter is back in place"
        )
        raise UserError(
            f"follow.on_promote failed, with exit status {status}. {now}; restart any server that "
            "the command had already reached."
        )


def _switch(home: Home, number: int | None) -> None:
    if number is None:
        home.current.unlink(missing_ok=True)
    else:
        _point(home.current, home.round(number).relative_to(home.path))


def _link_entries(home: Home) -> None:
    rounds = list(map(home.round, home.stored_rounds()))
    for name in LINKED:
        if any((folder / name).exists() for folder in rounds):
            _point(home.path / name, Path(home.current.name, name))


def _point(path: Path, target: Path) -> None:
    """Make `path` a link to `target` in one step, even if it is a folder."""
    staged = path.with_name(path.name + PARTIAL)
    remove(staged)
    if path.is_symlink() and path.readlink() == target:
        return
    staged.symlink_to(target)
    if path.is_symlink() or not path.is_dir():
        staged.replace(path)
    elif ctypes.CDLL(None).renameat2(
        AT_FDCWD, bytes(staged), AT_FDCWD, bytes(path), RENAME_EXCHANGE
    ):
        old = path.rename(path.with_name(f"{path.name}.old{PARTIAL}"))  # NFS cannot exchange
        staged.replace(path)
        remove(old)
    remove(staged)
