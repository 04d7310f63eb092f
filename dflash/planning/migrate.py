"""Work that an earlier reading of the data left behind: reused if that reading was right.

Keys hold no code, so they cannot tell. So planning reads such data again, once, and compares.
"""

import sys
from collections import deque
from contextlib import suppress

import numpy as np

from dflash.errors import Damaged, HubFailure, UserError
from dflash.planning.experiment import Experiment
from dflash.planning.paths import Paths
from dflash.planning.records import TOKENIZATION_VERSION, GenerateRecord, PrepareRecord, TrainRecord
from dflash.sources import model_folder
from dflash.tokens.dialogue import Dialogue
from dflash.tokens.preparation import Preparation
from dflash.tokens.shards import Digest, Document, Shard, reply_bounds, shard_path
from dflash.tokens.template import Template


def is_of_earlier_reading(paths: Paths) -> bool:
    with suppress(UserError):
        if GenerateRecord.read(paths).reading < TOKENIZATION_VERSION:
            return True
    return _earlier_digest(paths) is not None


def was_read_rightly(experiment: Experiment, paths: Paths) -> bool:
    """Whether today's code gives the same documents, and the same prompt for each reply."""
    print(
        "Reading the data again, once, to see if an earlier release's work holds.", file=sys.stderr
    )
    try:
        same = _is_the_same(experiment, paths)
    except HubFailure:
        raise
    except UserError:  # prepare will say what it is
        same = False
    if not same:
        print(
            "This release reads the data differently, so it starts from prepare. The earlier "
            "work stays in results/cache/.",
            file=sys.stderr,
        )
    return same


def _is_the_same(experiment: Experiment, paths: Paths) -> bool:
    settings, data = experiment.config.target, experiment.config.data
    template = Template.load(
        model_folder(settings.model, experiment.revision, weights=False), settings
    )
    digest, shards = Digest(), 0
    for prepared in Preparation(experiment.sources, data, template).shards():
        for document in prepared:
            digest.add(document)
        if stored := _written(paths, shards):
            if data.replies == "keep":
                if [d.checksum() for d in stored] != [d.checksum() for d in prepared]:
                    return False
            elif not _replays(template, prepared, stored, data.max_length):
                return False
        shards += 1
    for document in _written(paths, shards)[:1] if data.self_prompts else []:
        if not template.frames(document.tokens[~document.supervised]):
            return False
    return _earlier_digest(paths) in (None, str(digest))


def _replays(
    template: Template, openings: list[Document], stored: list[Document], most: int
) -> bool:
    """Each stored reply must follow the prompt that it would be given today."""
    turns = deque(
        (document.tokens[:start], document.tokens[start:end].tolist())
        for document in stored
        for start, end in reply_bounds(document)
    )
    for opening in openings:
        dialogue = Dialogue(template, opening, most)
        while turns and dialogue.open and np.array_equal(turns[0][0], dialogue.document.tokens):
            dialogue.answer(turns.popleft()[1])
    return not turns


def _written(paths: Paths, number: int) -> list[Document]:
    try:
        return list(Shard(shard_path(paths.folder("generate"), number)))
    except Damaged:  # it is missing, or will be written anew
        return []


def _earlier_digest(paths: Paths) -> str | None:
    for read in (
        lambda: TrainRecord.read(paths).upstream.prepare,
        lambda: PrepareRecord.read(paths),
    ):
        with suppress(UserError):
            if (record := read()).reading < TOKENIZATION_VERSION:
                return record.digest
    return None
