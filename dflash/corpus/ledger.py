"""What has been trained on and held out: in the working folder, and by each drafter.

These files hold hashes of the user's exchanges and prompts. They lie in results/cache/ledger/,
which `clean` leaves alone, and never in an export, which gets published.
"""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from dflash.data.holding import Ledger
from dflash.errors import UserError, check_version
from dflash.planning.experiment import Experiment
from dflash.planning.hashes import HashCache, short_hash
from dflash.planning.paths import HASHES, LEDGER, RESULTS
from dflash.planning.privacy import is_private
from dflash.sources import weight_files
from dflash.system.files import atomic, read_json

VERSION = 1
SESSIONS, TRAINED = LEDGER / "sessions.safetensors", "trained.safetensors"


@dataclass
class Trained:
    """What a drafter, and all that it started from, were trained on."""

    exchanges: set[int] = field(default_factory=set)  # see data/calls.py
    prompts: set[int] = field(default_factory=set)  # the `prompt_hash` of each
    openings: set[int] = field(default_factory=set)  # those of runs that noted no exchanges
    is_whole: bool = True  # false if one of those drafters left no record

    def __or__(self, other: "Trained") -> "Trained":
        sets = {name: getattr(self, name) | getattr(other, name) for name in SETS}
        return Trained(**sets, is_whole=self.is_whole and other.is_whole)

    def write(self, path: Path, private: bool = False) -> None:
        sets = {name: getattr(self, name) for name in SETS}
        _write(path, sets | {"is_whole": [self.is_whole]}, private)

    @classmethod
    def read(cls, path: Path) -> "Trained | None":
        if (stored := _read(path)) is None:
            return None
        return cls(**{name: set(stored[name]) for name in SETS}, is_whole=all(stored["is_whole"]))


SETS = "exchanges", "prompts", "openings"


def read_ledger() -> Ledger:
    if (stored := _read(SESSIONS)) is not None:
        return Ledger(set(stored["seen"]), stored["held_out"], set(stored["trained"]))
    if SESSIONS.exists():
        raise UserError(
            f"{SESSIONS} is damaged, so the sessions that were held out are not known. Put it "
            "back from a copy, or delete it to choose them anew."
        )
    return Ledger()


def write_ledger(ledger: Ledger) -> None:
    _write(SESSIONS, vars(ledger))


def note_training(experiment: Experiment) -> None:
    """Record what a run is about to train on, beside its checkpoints and in the ledger."""
    own, path = _own(experiment), experiment.paths.folder("train") / TRAINED
    (own | trained_before(experiment)).write(path, is_private(experiment))
    if own.exchanges:
        LEDGER.mkdir(exist_ok=True)
        with FileLock(LEDGER / "lock"):  # a sweep trains side by side
            (ledger := read_ledger()).train_on(own.exchanges)
            write_ledger(ledger)


def note_export(experiment: Experiment, drafter: Path) -> None:
    """Record what an export was trained on, under a hash of its weights."""
    trained_in(experiment).write(LEDGER / record_name(drafter))


def trained_in(experiment: Experiment) -> Trained:
    """What an experiment's drafter is trained on, here and before."""
    if stored := Trained.read(experiment.paths.folder("train") / TRAINED):
        return stored
    return _own(experiment) | trained_before(experiment)


def trained_before(experiment: Experiment) -> Trained:
    """What the drafter of drafter.init was trained on."""
    return trained_by(experiment.init_folder) if experiment.init_folder else Trained()


def trained_by(drafter: Path) -> Trained:
    """What an export was trained on, by the records here or in the results that it lies in."""
    home = drafter.resolve().parent
    for ledger in (LEDGER, home.parent / LEDGER.relative_to(RESULTS)):
        if stored := Trained.read(ledger / record_name(drafter)):
            return stored
    with suppress(OSError, ValueError, LookupError, TypeError):  # an earlier release made it
        summary = read_json(home / "summary.json")
        prompts = _prompts(home.parent / "cache" / summary["caches"]["train"])
        if drafter.resolve().name == "drafter" and prompts:
            return Trained(set(), prompts, prompts, not summary["config"]["drafter"]["init"])
    return Trained(is_whole=False)


def unnoted_openings() -> set[int]:
    """The prompts that were trained on in this folder by runs that noted no exchanges."""
    folders = (one for one in RESULTS.glob("cache/train-*") if not (one / TRAINED).exists())
    noted = filter(None, map(Trained.read, RESULTS.glob(f"cache/train-*/{TRAINED}")))
    return set().union(*map(_prompts, folders), *(one.openings for one in noted))


def _own(experiment: Experiment) -> Trained:
    paths = experiment.paths
    if not experiment.config.train.steps:
        return Trained()
    prepared, prompts = (
        Trained.read(paths.folder("prepare") / TRAINED),
        _prompts(paths.folder("train")),
    )
    return Trained(
        prepared.exchanges if prepared else set(), prompts, set() if prepared else prompts
    )


def _prompts(train: Path) -> set[int]:
    path = train / "prompts.u64"
    return set(np.fromfile(path, "<u8").tolist()) if path.exists() else set()


def record_name(drafter: Path) -> str:
    """The name of an export's file in the ledger: a hash of its weights."""
    return f"{short_hash(*map(HashCache(HASHES).content, weight_files(drafter)))}.safetensors"


def _write(path: Path, sets: dict[str, Collection[int]], private: bool = False) -> None:
    arrays = {name: np.fromiter(keys, np.uint64, len(keys)) for name, keys in sets.items()}
    with atomic(path) as partial:
        partial.touch(0o600 if private else 0o666)
        partial.write_bytes(save(arrays, {"version": str(VERSION)}))


def _read(path: Path) -> dict[str, list[int]] | None:
    with suppress(OSError, SafetensorError, LookupError, TypeError), safe_open(path, "np") as file:
        check_version(path, int(file.metadata()["version"]), VERSION)
        return {name: file.get_tensor(name).tolist() for name in file.offset_keys()}
    return None
