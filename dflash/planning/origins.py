"""Which caches can lend work to another: replies, states, or a checkpoint from before the decay.

A key cannot say, since it changes with any of its parts. So results/cache/origins.json holds, for
each cache, a hash of only what must be equal. It is filled in from the experiments that are saved
here, and so covers those of earlier releases. If it is lost, work is done again, and no more.
"""

import os
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from dflash.catalog.stages import stages_with
from dflash.errors import check_version
from dflash.planning.experiment import Experiment, saved_experiments
from dflash.planning.hashes import short_hash
from dflash.planning.keys import run_of_any_length
from dflash.planning.paths import ORIGINS
from dflash.system.files import read_json, user_path, write_text

VERSION = 1
SUPERSEDED = "superseded"  # an empty file in a cache


class Origin(BaseModel):
    identity: str
    # Only for generate:
    wrote_replies: bool = False  # to the prompts of data.sources
    own_identity: str = ""  # of the target's own prompts, with their replies
    own_prompts: int = 0


class Origins(BaseModel):
    version: int = VERSION
    caches: dict[str, Origin] = {}


def origin(experiment: Experiment, stage: str) -> Origin:
    config, data = experiment.config, experiment.config.data
    if stage == "train":
        return Origin(identity=run_of_any_length(experiment))
    if stage == "capture":
        stored = experiment.dtype, config.drafter.target_layers, config.capture.fp8
        return Origin(identity=short_hash(experiment.weights, stored))
    sampling = data.fixed_temperature, data.seed if data.fixed_temperature else None
    return Origin(
        identity=short_hash(experiment.weights, experiment.text_writer, sampling),
        wrote_replies=data.replies == "generate",
        own_identity=_own_identity(experiment),
        own_prompts=data.own_prompts,
    )


def earlier_own_identity(experiment: Experiment) -> str:
    """`own_identity` as 2a50516 stored it, with the limits that are now checked in each reply."""
    data = experiment.config.data
    return _own_identity(experiment, data.max_new_tokens, data.max_length)


def _own_identity(experiment: Experiment, *limits: int | str) -> str:
    target, data = experiment.config.target, experiment.config.data
    # A file stands for its content when the run was planned, since it may have been edited since.
    named = target.chat_template
    template = experiment.inputs.get("target", {}).get(str(user_path(named)), named)
    own = data.openers, data.self_prompt_tokens, data.seed, *limits
    return short_hash(own, target.variables, template)


def remember_origins(*experiments: Experiment) -> None:
    """Record the cache origins of these experiments and of the saved ones.

    Call it before these are saved over those that had their names.
    """
    known = _read()
    caches = {
        one.paths.folder(stage).name: origin(one, stage)
        for one in [*saved_experiments(), *experiments]
        for stage in stages_with("lends")
        if not one.unresolved
    }
    if (updated := known.caches | caches) != known.caches:
        write_text(ORIGINS, Origins(caches=updated).model_dump_json(), durable=False)


def reusable_caches(experiment: Experiment, stage: str) -> dict[Path, Origin]:
    """The other caches of this stage whose work holds here, newest first."""
    own, identity = experiment.paths.folder(stage), origin(experiment, stage).identity
    found = {
        folder: other
        for name, other in _read().caches.items()
        if name.startswith(stage) and other.identity == identity
        if (folder := own.with_name(name)) != own and os.access(folder, os.R_OK)
        if not (folder / SUPERSEDED).exists()
    }
    return {path: found[path] for path in sorted(found, key=lambda path: -path.stat().st_mtime)}


def supersede(experiment: Experiment, stage: str) -> None:
    """Bar this stage's other caches from reuse, now or later, since `-R` is redoing their work."""
    for folder in reusable_caches(experiment, stage):
        (folder / SUPERSEDED).touch()
    (experiment.paths.folder(stage) / SUPERSEDED).unlink(missing_ok=True)


def _read() -> Origins:
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = read_json(ORIGINS)
        check_version(ORIGINS, stored["version"], VERSION)
        return Origins.model_validate(stored)
    return Origins()
