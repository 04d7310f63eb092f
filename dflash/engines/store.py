"""The stored text and states of an experiment: opening them, and finding the missing shards."""

import logging
from itertools import pairwise
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from dflash.data.shards import Corpus, Document, Shard, Shards, prompt_hashes, shard_path
from dflash.errors import Damaged, check_version
from dflash.planning.paths import Paths
from dflash.planning.records import GenerateRecord
from dflash.system.files import atomic, read_json, write_json

log = logging.getLogger(__name__)

SHARD_BYTES = 400 * 2**20
MOST_DOCUMENTS = 256
PLAN_VERSION = 1


class Plan(BaseModel):
    version: int = PLAN_VERSION
    digest: str  # of the corpus
    starts: list[int]  # the number of each shard's first document


def open_corpus(paths: Paths, in_order: bool = False) -> Corpus:
    """If it will be read `in_order`, few shards need stay open."""
    folder, shards = paths.folder("generate"), GenerateRecord.read(paths).shards
    return Corpus(folder, shards, kept_open=2) if in_order else Corpus(folder, shards)


def share_written(paths: Paths, shards: list[int]) -> float:
    """Of these shards of text."""
    present = {path.name for path in paths.folder("generate").iterdir()}
    return sum(shard_path(Path(), number).name in present for number in shards) / len(shards)


def write_prompt_hashes(paths: Paths, shards: int, path: Path) -> int:
    """Of every prompt in the corpus, for evaluate to leave out. Gives their number."""
    corpus = Corpus(paths.folder("generate"), shards)
    hashes = np.fromiter((one for document in corpus for one in prompt_hashes(document)), "<u8")
    with atomic(path) as partial:
        partial.write_bytes(hashes.tobytes())
    return len(hashes)


def open_states(paths: Paths) -> Shards:
    folder = paths.folder("capture")
    if not (plan := _read_plan(folder)):
        raise Damaged(folder / "plan.json", "it is missing or cut short")
    return Shards([shard_path(folder, n) for n in range(len(plan.starts))], plan.starts)


def write_plan(paths: Paths, token_bytes: int) -> None:
    """Divide the corpus into shards. Of those already there, any with other documents go."""
    folder, digest = paths.folder("capture"), GenerateRecord.read(paths).digest
    if (plan := _read_plan(folder)) and plan.digest == digest:
        return
    corpus = open_corpus(paths, in_order=True)
    starts, size = [0], 0
    for index, length in enumerate(corpus.lengths.tolist()):
        if size >= SHARD_BYTES or index - starts[-1] == MOST_DOCUMENTS:
            starts.append(index)
            size = 0
        size += length * token_bytes
    bounds = enumerate(pairwise([*starts, len(corpus.lengths)]))
    wanted = {shard_path(folder, number): range(*pair) for number, pair in bounds}
    for path in folder.glob("shard-*"):
        if path not in wanted or not _holds(path, [corpus[index] for index in wanted[path]]):
            path.unlink()
    write_json(folder / "plan.json", Plan(digest=digest, starts=starts).model_dump())


def _read_plan(folder: Path) -> Plan | None:
    try:
        stored = read_json(folder / "plan.json")
        check_version(folder / "plan.json", stored["version"], PLAN_VERSION)
        return Plan.model_validate(stored)
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return None


def _holds(path: Path, documents: list[Document]) -> bool:
    try:
        return Shard(path).has_text_of(documents)
    except Damaged:
        return False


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
