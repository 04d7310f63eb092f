"""Stage prepare: read the data, apply the target's chat template, hold out a validation split."""

import itertools
import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

from dflash.config import DataConfig
from dflash.data.conversations import Shapes
from dflash.data.documents import to_documents
from dflash.data.reader import Tally, read_conversations
from dflash.data.shards import SHARD_DOCUMENTS, Digest, Document, shard_path, write_shard
from dflash.data.template import Template
from dflash.errors import UserError
from dflash.planning.experiment import Experiment
from dflash.stage import run_stage
from dflash.system.progress import Bar

log = logging.getLogger("dflash")

ROWS_TO_JUDGE = 100  # in fewer, a large share of dropped rows may be chance


def prepare(experiment: Experiment) -> dict[str, Any]:
    """Tokenize the conversations of data.sources."""
    tally, digest, shards, count, tokens = Tally(), Digest(), 0, 0, 0
    documents = _read(experiment, tally)
    with Bar("prepare", None, "row") as bar:
        while batch := list(itertools.islice(documents, SHARD_DOCUMENTS)):
            write_shard(shard_path(experiment.folder("prepare"), shards), batch)
            shards += 1
            for document in batch:
                digest.add(document)
                count, tokens = count + 1, tokens + len(document.tokens)
            bar.show(tally.read)
    check_losses(tally, experiment.config.data)
    if tally.read:
        log.info("Kept %d of %d rows.", tally.kept, tally.read)
    return {
        "rows_read": tally.read,
        "rows_kept": tally.kept,
        "dropped": dict(tally.dropped),
        "digest": str(digest),
        "shards": shards,
        "documents": count,
        "tokens": tokens,
    }


def check_losses(tally: Tally, data: DataConfig) -> None:
    if tally.read and not tally.kept:
        raise UserError(f"Every row of data.sources was dropped:{tally.explain()}")
    if (
        tally.read >= ROWS_TO_JUDGE
        and tally.dropped.total() > data.max_dropped_fraction * tally.read
    ):
        raise UserError(
            f"{tally.dropped.total()} of {tally.read} rows were dropped:{tally.explain()}\n"
            "Mend the data, or raise data.max_dropped_fraction to go on without them."
        )


def _read(experiment: Experiment, tally: Tally) -> Iterator[Document]:
    data = experiment.config.data
    convert = partial(to_documents, Template.of(experiment), data)
    for path in (path for source in experiment.sources for path in source.files()):
        for documents in read_conversations(path, convert, tally, Shapes(data.columns, data.roles)):
            yield from documents


if __name__ == "__main__":
    run_stage("prepare", prepare, copy_to="data.json")
