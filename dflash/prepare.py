"""Stage prepare: read the data, apply the target's chat template, mark the validation split."""

import itertools
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dflash.corpus.held_out import history_of, write_held_out
from dflash.corpus.ledger import TRAINED, Trained, write_ledger
from dflash.data.conversations import ConversationParser
from dflash.data.reader import Tally, read_conversations
from dflash.errors import UserError
from dflash.planning.experiment import Experiment
from dflash.planning.keys import reading_of
from dflash.planning.paths import RESULTS
from dflash.planning.records import TOKENIZATION_VERSION, PrepareRecord
from dflash.planning.seals import as_they_are, sealed_files
from dflash.reporting.data import counted, prepare_warnings, unread_advice, write_data
from dflash.sources import Source
from dflash.stage import run_stage
from dflash.system.files import user_path
from dflash.system.progress import Bar
from dflash.tokens.earlier import EarlierCalls, write_calls
from dflash.tokens.preparation import COPY, HeldOut, Preparation, check_dropped
from dflash.tokens.sampling import from_json
from dflash.tokens.shards import SHARD_DOCUMENTS, Document, Shard, shard_path, write_shard
from dflash.tokens.survey import Survey
from dflash.tokens.template import Template

log = logging.getLogger("dflash")


def prepare(experiment: Experiment) -> PrepareRecord:
    """Tokenize the conversations of data.sources."""
    data, folder = experiment.data, experiment.paths.folder("prepare")
    template = Template.load(experiment.target_folder, experiment.config.target)
    reading = reading_of(experiment, template.source)
    history = replace(history_of(experiment), earlier=_earlier(experiment, reading))
    survey, shards, schemas = Survey(template.stop_tokens), 0, 0
    folder.mkdir(parents=True, exist_ok=True)
    with sealed_files(experiment.sources, folder) as found, Bar("prepare", None, "document") as bar:
        files = [file for own in found for file in own]
        preparation = Preparation(
            *(files, data, template, history, experiment.since),
            images=experiment.image_reader,
            image_folder=experiment.paths.images("prepare"),
        )
        held_out = _hold_out(experiment, preparation)
        for documents in itertools.chain(preparation.shards(), _finished(data.documents)):
            write_shard(shard_path(folder, shards), documents)
            shards += 1
            for document in documents:
                survey.add(document)
                schemas += "schema" in from_json(document.sampling)
            bar.show(survey.documents)

    tally, parser, index = preparation.tally, preparation.parser, preparation.index
    if history.earlier.calls.keys().isdisjoint(index.hashes):  # else that run has checked the names
        _check_columns(parser, experiment.evaluation_sources)
    check_dropped(tally, data)
    if unread := dict(parser.columns.unread):
        raise UserError(f"A column was not read: {unread_advice(unread)}")

    calls = zip(index.hashes, index.calls, strict=True)
    lasting = (pair for pair in calls if pair[0] not in index.with_images)
    write_calls(folder, reading, lasting, preparation.made)
    Trained(preparation.trained).write(folder / TRAINED)
    if held_out.sessions:
        write_held_out(experiment, held_out.judged)
        write_ledger(history.ledger)
    record = PrepareRecord(
        reading=TOKENIZATION_VERSION,
        rows_read=tally.read,
        rows_kept=tally.kept,
        joined=tally.kept - preparation.conversations,
        tokenized=preparation.tokenized,
        with_images=preparation.with_images,
        dropped=dict(tally.dropped),
        digest=str(survey.digest),
        shards=shards,
        documents=survey.documents,
        tokens=survey.tokens,
        lengths=survey.lengths,
        cut_off_fraction=survey.cut_off_fraction,
        duplicates=preparation.duplicates + tally.dropped[COPY],
        left_out=dict(preparation.left_out),
        held_out=held_out.sessions,
        schemas=schemas if data.schemas and data.replies == "generate" else 0,
        unread_columns={},
    )
    _tell(experiment, record, tally)
    return record


def _finished(name: str) -> Iterator[list[Document]]:
    """The documents of data.documents, which have their replies, as shards."""
    documents = iter(Shard(user_path(name)) if name else ())
    while shard := list(itertools.islice(documents, SHARD_DOCUMENTS)):
        yield shard


def _earlier(experiment: Experiment, reading: str) -> EarlierCalls:
    """The latest finished prepare that read examples as this one does, unless `-R` forbids it."""
    records = [] if "prepare" in experiment.forced else RESULTS.glob("cache/prepare-*/record.json")
    for path in sorted(records, key=lambda path: -path.stat().st_mtime):
        if EarlierCalls.reading(path.parent) == reading and (record := PrepareRecord.load(path)):
            return EarlierCalls(path.parent, record.shards)
    return EarlierCalls()


def _hold_out(experiment: Experiment, preparation: Preparation) -> HeldOut:
    if not (wanted := experiment.config.evaluate.held_out):
        return HeldOut()
    held_out = preparation.hold_out(wanted)
    why = (
        "At most half are, none that drafter.init was trained on, and none that was trained on "
        "while there are others."
    )
    if not (held_out.sessions or experiment.evaluation_sources) and preparation.chosen:
        raise UserError(f"No session can be held out. {why} Add data, or set evaluate.sources.")
    if held_out.sessions < wanted:
        log.warning("Only %d sessions are held out. %s", held_out.sessions, why)
    if held_out.were_trained_on:
        log.warning(
            "Earlier drafters here were trained on every session. Those now held out are new to "
            "this drafter alone, so its score does not compare with theirs."
        )
    return held_out


def _tell(experiment: Experiment, record: PrepareRecord, tally: Tally) -> None:
    for source in experiment.sources:
        with suppress(OSError):
            if source.seal and Path(source.paths[0]).stat().st_size > source.seal.size:
                log.info(
                    "%s has more lines by now, or half of one. A later run takes them.",
                    source.paths[0],
                )
    if tally.read:
        log.info(
            "Kept %d of %d examples, as %d documents.", tally.kept, tally.read, record.documents
        )
    if record.joined:
        log.info("%d are calls that another call of their session holds.", record.joined)
    if record.with_images:
        log.info("%d conversations have images.", record.with_images)
    if (reused := record.rows_kept - record.joined - (record.tokenized or 0)) > 0:
        log.info("%d conversations were tokenized before, and are reused.", reused)
    if tally.dropped:
        log.info("The others: %s.", counted(tally.dropped))
    if record.left_out:
        log.info("Left out of those kept: %s.", counted(record.left_out))
    for heading, text in prepare_warnings(record):
        log.warning("%s: %s", heading, text)


def _check_columns(parser: ConversationParser, evaluation: list[Source]) -> None:
    """Refuse a name in data.columns that matches no column of the data or the evaluation's files.

    A name may be meant for the evaluation's files alone.
    """
    parser.keeps, unmatched = False, parser.columns.unmatched
    for path, _ in as_they_are(evaluation) if unmatched else ():
        any(read_conversations(path, lambda _: not unmatched, Tally(quiet=True), parser))
    if unmatched:
        raise UserError(f"{parser.columns.mismatch()}.")


def _publish(experiment: Experiment, record: PrepareRecord) -> None:
    write_data(experiment.config, experiment.paths, record)
    record.write(experiment.paths.home_marker("prepare"))


if __name__ == "__main__":
    run_stage(PrepareRecord, prepare, _publish)
