"""Stage prepare: read the data, apply the target's chat template, hold out a validation split."""

import itertools
import logging
from collections.abc import Iterator
from functools import partial

from dflash.config import DataConfig
from dflash.data.conversations import ConversationParser
from dflash.data.documents import to_documents
from dflash.data.reader import Tally, read_conversations
from dflash.data.shards import SHARD_DOCUMENTS, Digest, Document, shard_path, write_shard
from dflash.data.template import Template
from dflash.errors import UserError
from dflash.planning.experiment import Experiment
from dflash.planning.records import PrepareRecord
from dflash.sources import Source
from dflash.stage import run_stage
from dflash.system.progress import Bar

log = logging.getLogger("dflash")

EXAMPLES_TO_JUDGE = 100  # in fewer, a large share of dropped examples may be chance


def prepare(experiment: Experiment) -> PrepareRecord:
    """Tokenize the conversations of data.sources."""
    tally, digest, shards, count, tokens = Tally(), Digest(), 0, 0, 0
    template = Template.load(experiment.target_folder, experiment.config.target)
    documents = _read(experiment.sources, experiment.config.data, template, tally)
    with Bar("prepare", None, "example") as bar:
        while batch := list(itertools.islice(documents, SHARD_DOCUMENTS)):
            write_shard(shard_path(experiment.paths.folder("prepare"), shards), batch)
            shards += 1
            for document in batch:
                digest.add(document)
                count, tokens = count + 1, tokens + len(document.tokens)
            bar.show(tally.read)
    check_dropped(tally, experiment.config.data)
    if tally.read:
        log.info("Kept %d of %d examples.", tally.kept, tally.read)
    return PrepareRecord(
        rows_read=tally.read,
        rows_kept=tally.kept,
        dropped=dict(tally.dropped),
        digest=str(digest),
        shards=shards,
        documents=count,
        tokens=tokens,
    )


def check_dropped(tally: Tally, data: DataConfig) -> None:
    if tally.read and not tally.kept:
        raise UserError(f"Every example of data.sources was dropped:{tally.explain()}")
    if (
        tally.read >= EXAMPLES_TO_JUDGE
        and tally.dropped.total() > data.max_dropped_fraction * tally.read
    ):
        raise UserError(
            f"{tally.dropped.total()} of {tally.read} examples were dropped:{tally.explain()}\n"
            "Mend the data, or raise data.max_dropped_fraction to go on without them."
        )


def _read(
    sources: list[Source], data: DataConfig, template: Template, tally: Tally
) -> Iterator[Document]:
    parser = ConversationParser(data.columns, data.roles)
    convert = partial(to_documents, template, data)
    for path in (path for source in sources for path in source.files()):
        for documents in read_conversations(path, convert, tally, parser):
            yield from documents


if __name__ == "__main__":
    run_stage(PrepareRecord, prepare, copy_to="data.json")
