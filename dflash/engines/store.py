"""The stored text and states of an experiment: opening them, and finding the missing shards."""

import logging
from pathlib import Path

import numpy as np

from dflash.data.shards import Corpus, Shard, Shards, shard_path
from dflash.errors import Damaged
from dflash.planning.paths import Paths
from dflash.planning.records import GenerateRecord
from dflash.system.files import read_json, write_json

log = logging.getLogger(__name__)

SHARD_BYTES = 400 * 2**20
MOST_DOCUMENTS = 256


def open_corpus(paths: Paths) -> Corpus:
    return Corpus(paths.folder("generate"), GenerateRecord.read(paths).shards)


def open_states(paths: Paths) -> Shards:
    folder = paths.folder("capture")
    starts = read_json(folder / "plan.json")["starts"]
    return Shards([shard_path(folder, number) for number in range(len(starts))], starts)


def write_plan(paths: Paths, token_bytes: int) -> None:
    """Divide the corpus into shards. Shards of another corpus, from before `-R generate`, go."""
    folder, digest = paths.folder("capture"), GenerateRecord.read(paths).digest
    if (folder / "plan.json").exists() and read_json(folder / "plan.json")["digest"] == digest:
        return
    for stale in folder.glob("shard-*"):
        stale.unlink()
    starts, size = [0], 0
    for index, length in enumerate(open_corpus(paths).lengths.tolist()):
        if size >= SHARD_BYTES or index - starts[-1] == MOST_DOCUMENTS:
            starts.append(index)
            size = 0
        size += length * token_bytes
    write_json(folder / "plan.json", {"version": 1, "digest": digest, "starts": starts})


def missing_shards(paths: Paths, thorough: bool = False) -> dict[int, int]:
    """The number and tokens of each shard to capture. `thorough` reads every byte of the others."""
    states, missing = open_states(paths), {}
    sizes = np.add.reduceat(open_corpus(paths).lengths, states.starts).tolist()
    for number, path in enumerate(states.paths):
        if not path.exists() or not _is_whole(path, thorough):
            missing[number] = sizes[number]
    return missing


def _is_whole(path: Path, thorough: bool) -> bool:
    try:
        shard = Shard(path)
        if thorough:
            list(shard)
    except Damaged as error:
        log.warning("%s It will be captured again.", error)
        path.unlink()
        return False
    return True
