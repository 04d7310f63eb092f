"""Stage prepare: read the data, apply the target's chat template, hold out a validation split."""

import itertools
import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from dflash.config import DataConfig
from dflash.data.conversations import Message, Unusable
from dflash.data.corpus import SHARD_DOCUMENTS, Digest, held_out
from dflash.data.readers import Tally, read_conversations
from dflash.data.shards import Document, shard_path, write_shard
from dflash.data.sources import training_files
from dflash.data.template import Template
from dflash.errors import UserError
from dflash.experiment import Experiment
from dflash.runtime.progress import Bar
from dflash.runtime.stage import run_stage

log = logging.getLogger("dflash")

ROWS_TO_JUDGE = 100  # in fewer, a large share of dropped rows may be chance


def prepare(experiment: Experiment) -> dict[str, Any]:
    """Tokenize the conversations of data.sources."""
    tally, digest, shards = Tally(), Digest(), 0
    documents = _read(experiment, tally)
    with Bar("prepare", None, "row") as bar:
        while batch := list(itertools.islice(documents, SHARD_DOCUMENTS)):
            write_shard(shard_path(experiment.folder("prepare"), shards), batch)
            shards += 1
            for document in batch:
                digest.add(document)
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
    }


def to_document(template: Template, data: DataConfig, messages: list[Message]) -> Document:
    """A prompt for the target to answer or, if replies are kept, the whole conversation."""
    if data.replies == "generate":
        tokens = np.array(template.prompt(messages), np.int32)
        supervised, prompt_length = np.zeros(len(tokens), bool), len(tokens)
    elif any(m["role"] == "assistant" and m["content"].strip() for m in messages):
        tokens, supervised = template.transcript(messages)
        prompt_length = int(supervised.argmax())
    else:
        raise Unusable("no reply", "to have the target write one, set data.replies to generate")
    if prompt_length + 2 > data.max_length:  # a block needs an anchor and a label
        raise Unusable("too long", f"its prompt has {prompt_length} tokens; raise data.max_length")
    validation = held_out(tokens[:prompt_length], data.validation_fraction, data.seed)
    return Document(tokens[: data.max_length], supervised[: data.max_length], validation)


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
    config = experiment.config
    template = Template(experiment.target_folder, config.target.thinking)
    for path in training_files(config):
        yield from read_conversations(path, partial(to_document, template, config.data), tally)


if __name__ == "__main__":
    run_stage("prepare", prepare, copy_to="data.json")
