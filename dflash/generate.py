"""Stage generate: the target writes the replies, and prompts too where asked.

Token ids are kept as generated. Decoding and encoding them again would not give the same ids.
"""

import logging
import math
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np

from dflash.corpus import on_ranks, writing
from dflash.corpus.journal import clear_journals
from dflash.corpus.openers import WIDE
from dflash.corpus.store import write_prompt_hashes
from dflash.errors import Damaged, UserError
from dflash.planning.estimate import foreseen_lack_of_space
from dflash.planning.experiment import Experiment
from dflash.planning.records import TOKENIZATION_VERSION, GenerateRecord, PrepareRecord, Throughput
from dflash.reporting.data import counted, generate_warnings, write_data
from dflash.stage import run_stage
from dflash.tokens.sampling import from_json
from dflash.tokens.shards import (
    SHARD_DOCUMENTS,
    Corpus,
    Document,
    Shard,
    prompt_hash,
    shard_path,
    write_shard,
)
from dflash.tokens.survey import Survey
from dflash.tokens.template import Template

log = logging.getLogger("dflash")

REPEATS = "repeats among the target's own prompts"


def generate(experiment: Experiment) -> GenerateRecord:
    """Write the shards of text that are missing."""
    config, paths = experiment.config, experiment.paths
    prepared, folder = PrepareRecord.read(paths), paths.folder("generate")
    count = prepared.shards + math.ceil(config.data.own_prompts / SHARD_DOCUMENTS)
    sizes = experiment.token_bytes, experiment.checkpoint_bytes
    if problem := foreseen_lack_of_space(config, paths, *sizes, prepared):
        raise UserError(problem)
    for number in range(prepared.shards):
        shard = Shard(shard_path(paths.folder("prepare"), number))
        if len(shard.replies()):  # they were kept, or are those of data.documents
            write_shard(shard_path(folder, number), list(shard))
    speed = Throughput()
    if missing := [number for number in range(count) if not shard_path(folder, number).exists()]:
        log.info("Writing %d of %d shards.", len(missing), count)
        write = writing.on_users_servers if config.server.url else on_ranks.generate
        speed = write(experiment, missing)
    clear_journals(folder)
    if WIDE in config.data.openers:
        _drop_repeats([shard_path(folder, number) for number in range(prepared.shards, count)])

    corpus, template = Corpus(folder, count), Template.load(experiment.target_folder, config.target)
    survey = Survey(template.stop_tokens)
    used = _survey(corpus, survey, experiment.target_shape.vocab_size, experiment.engines.images)
    enforced = (sum(map(_has_schema, Shard(path))) for path in corpus.paths if prepared.schemas)
    own = (one for path in corpus.paths[prepared.shards :] for one in Shard(path))
    asked = Counter(prompt_hash(one.first_prompt) for one in own)
    record = GenerateRecord(
        reading=TOKENIZATION_VERSION,
        shards=count,
        conversations=survey.documents,
        own_prompts=survey.documents - [*corpus.starts, survey.documents][prepared.shards],
        repeated_own_prompts=asked.total() - len(asked),
        prompts=write_prompt_hashes(paths, count, folder / "prompts.u64"),
        tokens=survey.tokens,
        lengths=survey.lengths,
        cut_off_fraction=survey.cut_off_fraction,
        digest=str(survey.digest),
        spare_token=_spare_token(experiment, template, used),
        left_out=sum((Shard(path).left_out for path in corpus.paths), Counter[str]()),
        unenforced_schemas=prepared.schemas - sum(enforced),
        **speed.model_dump(exclude_unset=True),
    )
    if record.left_out:
        log.info("Left out: %s.", counted(record.left_out))
    for heading, text in generate_warnings(record):
        log.warning("%s: %s", heading, text)
    return record


def _drop_repeats(paths: list[Path]) -> None:
    """Leave each document out of its shard if its first prompt has come before."""
    seen = set[int]()
    for path in paths:
        shard, kept = Shard(path), []
        for document in shard:
            if (prompt := prompt_hash(document.first_prompt)) not in seen:
                seen.add(prompt)
                kept.append(document)
        if dropped := len(shard) - len(kept):
            write_shard(path, kept, left_out=shard.left_out + Counter({REPEATS: dropped}))


def _has_schema(document: Document) -> bool:
    return "schema" in from_json(document.sampling)


def _spare_token(experiment: Experiment, template: Template, used: np.ndarray) -> int | None:
    """Choose a token for the mask that the corpus does not use and whose embedding is not blank.

    The drafter shares the target's embedding, and cannot learn the mask's.
    """
    from dflash.target.head import blank_tokens  # it imports torch

    return template.spare_token(
        used | blank_tokens(experiment.target_folder, experiment.target_shape.tied_head)
    )


def _survey(corpus: Corpus, survey: Survey, vocabulary: int, images: bool) -> np.ndarray:
    """Check each document and add it to `survey`, and return a mask of the tokens in use."""
    used, labels = np.zeros(vocabulary, bool), 0
    for path in corpus.paths:
        for document in Shard(path):
            text = document.tokens[(document.tokens >= 0) | (not images)]
            if text.min() < 0 or text.max() >= vocabulary:
                raise Damaged(path, "it has a token outside the target's vocabulary")
            used[text] = True
            survey.add(document)
            labels += int((document.supervised[1:] & document.supervised[:-1]).sum())
    if not labels:
        raise UserError(
            "There is nothing to train on: no reply has two tokens. Raise data.max_length, and "
            "check that the target's chat template opens a reply."
        )
    return used


def _publish(experiment: Experiment, record: GenerateRecord) -> None:
    with suppress(UserError):  # its cache was deleted, and report will write the file
        write_data(
            experiment.config, experiment.paths, PrepareRecord.read(experiment.paths), record
        )


if __name__ == "__main__":
    run_stage(GenerateRecord, generate, _publish)
