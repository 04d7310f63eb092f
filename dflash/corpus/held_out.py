"""The sessions that prepare holds out of data.sources, for evaluate and bench."""

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dflash.corpus.ledger import read_ledger, trained_before, unnoted_openings
from dflash.data.conversations import Conversation
from dflash.errors import check_version
from dflash.planning import migrate
from dflash.planning.experiment import Experiment
from dflash.planning.seals import sealed_files
from dflash.system.files import read_json, write_text
from dflash.tokens.images import store_images
from dflash.tokens.preparation import History, Preparation
from dflash.tokens.template import Template

VERSION = 2


def history_of(experiment: Experiment) -> History:
    """What earlier runs say about which sessions may be held out."""
    if not experiment.config.evaluate.held_out:
        return History()
    before = trained_before(experiment)
    return History(read_ledger(), before.exchanges, unnoted_openings(), before.openings)


def write_held_out(experiment: Experiment, sessions: Collection[list[Conversation]]) -> None:
    for conversation in (one for own in sessions for one in own):
        store_images(experiment.paths.images("prepare"), conversation.images)
    texts = [[vars(replace(one, images={})) for one in own] for own in sessions]
    write_text(_path(experiment), json.dumps({"version": VERSION, "sessions": texts}))


def read_held_out(experiment: Experiment, template: Template) -> Collection[list[Conversation]]:
    """Read the sessions to judge. If they are not stored, the ledger gives them again."""
    with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
        stored = read_json(_path(experiment))
        check_version(_path(experiment), stored["version"], VERSION)
        return [[Conversation(**one) for one in own] for own in migrate.held_out(stored)]
    with sealed_files(experiment.sources, experiment.paths.folder("evaluate")) as found:
        files, history = [file for own in found for file in own], history_of(experiment)
        given = files, experiment.data, template, history, experiment.since
        again = Preparation(*given, quiet=True, images=experiment.image_reader)
        return again.hold_out(experiment.config.evaluate.held_out).judged


def _path(experiment: Experiment) -> Path:
    return experiment.paths.folder("prepare") / "held_out.json"
