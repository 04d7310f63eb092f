"""Stage prepare: read the data, apply the target's chat template, mark the validation split."""

import logging

from dflash.corpus.held_out import write_held_out
from dflash.data.conversations import ConversationParser
from dflash.data.reader import Tally, read_conversations
from dflash.errors import UserError
from dflash.planning.experiment import Experiment
from dflash.planning.records import TOKENIZATION_VERSION, PrepareRecord
from dflash.reporting.data import counted, prepare_warnings, unread_advice, write_data
from dflash.sources import Source
from dflash.stage import run_stage
from dflash.system.progress import Bar
from dflash.tokens.preparation import COPY, Preparation, check_dropped
from dflash.tokens.sampling import from_json
from dflash.tokens.shards import shard_path, write_shard
from dflash.tokens.survey import Survey
from dflash.tokens.template import Template

log = logging.getLogger("dflash")


def prepare(experiment: Experiment) -> PrepareRecord:
    """Tokenize the conversations of data.sources."""
    data, shards, schemas = experiment.data, 0, 0
    template = Template.load(experiment.target_folder, experiment.config.target)
    wanted, survey = experiment.config.evaluate.held_out, Survey(template.stop_tokens)
    preparation = Preparation(experiment.sources, data, template, wanted)
    if len(preparation.held_out) < wanted:
        log.warning("Only %d conversations are held out: half of them.", len(preparation.held_out))
    tally, parser = preparation.tally, preparation.parser
    with Bar("prepare", None, "example") as bar:
        for documents in preparation.shards():
            write_shard(shard_path(experiment.paths.folder("prepare"), shards), documents)
            shards += 1
            for document in documents:
                survey.add(document)
                schemas += "schema" in from_json(document.sampling)
            bar.show(tally.read)
    unread = dict(parser.columns.unread)
    _check_columns(parser, experiment.evaluation_sources)
    check_dropped(tally, data)
    if unread:
        raise UserError(f"A column was not read: {unread_advice(unread)}")
    if preparation.held_out:
        write_held_out(experiment, preparation.held_out.values())
    record = PrepareRecord(
        reading=TOKENIZATION_VERSION,
        rows_read=tally.read,
        rows_kept=tally.kept,
        dropped=dict(tally.dropped),
        digest=str(survey.digest),
        shards=shards,
        documents=survey.documents,
        tokens=survey.tokens,
        lengths=survey.lengths,
        cut_off_fraction=survey.cut_off_fraction,
        duplicates=preparation.duplicates + tally.dropped[COPY],
        left_out=dict(preparation.left_out),
        held_out=len(preparation.held_out),
        schemas=schemas if data.schemas and data.replies == "generate" else 0,
        unread_columns={},
    )
    if tally.read:
        log.info(
            "Kept %d of %d examples, as %d documents.", tally.kept, tally.read, survey.documents
        )
    if tally.dropped:
        log.info("The others: %s.", counted(tally.dropped))
    if record.left_out:
        log.info("Left out of those kept: %s.", counted(record.left_out))
    for heading, text in prepare_warnings(record):
        log.warning("%s: %s", heading, text)
    return record


def _check_columns(parser: ConversationParser, evaluation: list[Source]) -> None:
    """Refuse a name in data.columns that matches no column of the data or the evaluation's files.

    A name may be meant for the evaluation's files alone.
    """
    parser.keeps, unmatched = False, parser.columns.unmatched
    for path in (path for source in evaluation if unmatched for path in source.files()):
        any(read_conversations(path, lambda _: not unmatched, Tally(quiet=True), parser))
    if unmatched:
        raise UserError(f"{parser.columns.mismatch()}.")


def _publish(experiment: Experiment, record: PrepareRecord) -> None:
    write_data(experiment.config, experiment.paths, record)
    record.write(experiment.paths.home_marker("prepare"))


if __name__ == "__main__":
    run_stage(PrepareRecord, prepare, _publish)
