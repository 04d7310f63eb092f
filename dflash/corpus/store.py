"""The stored text of an experiment."""

from pathlib import Path

import numpy as np

from dflash.planning.paths import Paths
from dflash.planning.records import GenerateRecord
from dflash.system.files import atomic
from dflash.tokens.shards import Corpus, prompt_hashes, shard_path


def open_corpus(paths: Paths, in_order: bool = False) -> Corpus:
    """Open the stored text. If it will be read `in_order`, few shards need stay open."""
    folder, shards = paths.folder("generate"), GenerateRecord.read(paths).shards
    return Corpus(folder, shards, kept_open=2) if in_order else Corpus(folder, shards)


def share_written(paths: Paths, shards: list[int]) -> float:
    """The fraction of these shards of text that have been written."""
    present = {path.name for path in paths.folder("generate").iterdir()}
    return sum(shard_path(Path(), number).name in present for number in shards) / len(shards)


def write_prompt_hashes(paths: Paths, shards: int, path: Path) -> int:
    """Write a hash of each prompt in the corpus, for evaluate to leave out. Returns their count."""
    corpus = Corpus(paths.folder("generate"), shards)
    hashes = np.fromiter((one for document in corpus for one in prompt_hashes(document)), "<u8")
    with atomic(path) as partial:
        partial.write_bytes(hashes.tobytes())
    return len(hashes)
