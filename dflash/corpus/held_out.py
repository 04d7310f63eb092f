"""The conversations that prepare holds out of data.sources, for evaluate and bench."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from dflash.data.conversations import Conversation
from dflash.errors import check_version
from dflash.planning.experiment import Experiment
from dflash.planning.resolve import check_inputs
from dflash.system.files import read_json, write_text
from dflash.tokens.preparation import Preparation
from dflash.tokens.template import Template

VERSION = 1


def write_held_out(experiment: Experiment, conversations: Iterable[Conversation]) -> None:
    stored = {"version": VERSION, "conversations": list(map(vars, conversations))}
    write_text(_path(experiment), json.dumps(stored))


def read_held_out(experiment: Experiment, template: Template) -> list[Conversation]:
    """Read the held-out conversations.

    If they are not stored, the same hash chooses them from the sources again.
    """
    with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
        stored = read_json(_path(experiment))
        check_version(_path(experiment), stored["version"], VERSION)
        return [Conversation(**one) for one in stored["conversations"]]
    config = experiment.config
    chosen = Preparation(experiment.sources, experiment.data, template, config.evaluate.held_out)
    check_inputs(experiment, "data")
    return list(chosen.held_out.values())


def _path(experiment: Experiment) -> Path:
    return experiment.paths.folder("prepare") / "held_out.json"
