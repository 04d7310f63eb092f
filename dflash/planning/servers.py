"""Which model each of server.url runs, as far as its answers show.

Replies are keyed by their *writer*, and not by an address: a server that moves keeps its replies,
and a wrong one that is corrected does not. The pins hold each URL's writer, and each writer's
greedy answers to fixed prompts.
"""

from collections.abc import Iterator
from typing import Any

from dflash.errors import UserError
from dflash.planning.experiment import Experiment, saved_experiments
from dflash.planning.hashes import short_hash

FIRST = ""  # the writer of a target's first server, which adds nothing to a key
ALIKE = 0.5  # the share of answers that one model repeats, in spite of rounding


def writer(experiment: Experiment, pins: dict[str, Any]) -> str:
    """The identity of the model behind server.url. An address not yet asked counts as its own."""
    if not (urls := experiment.config.server.urls):
        return FIRST
    known = pins.get(_name(experiment), {}).get("urls") or dict(_used_before(experiment))
    found = sorted({known[url] for url in urls if url in known})
    return found[0] if found else short_hash(urls) if known else FIRST


def pin_writer(experiment: Experiment, pins: dict[str, Any], answers: dict[str, list[str]]) -> None:
    """Pin the identity of the model that gave these answers, which are by URL."""
    (first, own), *others = answers.items()
    if odd := [url for url, theirs in others if not _are_alike(own, theirs)]:
        raise UserError(
            f"{first} and {odd[0]} answer the same prompts differently, so they run different "
            "models. Keep only the target's servers in server.url."
        )
    pinned = pins.get(_name(experiment)) or {"urls": dict(_used_before(experiment)), "answers": {}}
    new = short_hash(own) if experiment.writer in pinned["answers"] else experiment.writer
    found = next((name for name, one in pinned["answers"].items() if _are_alike(own, one)), new)
    pins[_name(experiment)] = {
        "urls": pinned["urls"] | dict.fromkeys(answers, found),
        "answers": {found: own} | pinned["answers"],
    }


def _name(experiment: Experiment) -> str:
    return f"servers {experiment.weights} {experiment.config.server.model}"


def _are_alike(one: list[str], other: list[str]) -> bool:
    return sum(a == b for a, b in zip(one, other, strict=False)) >= ALIKE * len(one)


def _used_before(experiment: Experiment) -> Iterator[tuple[str, str]]:
    """The URLs and writers of the saved experiments that have text of this target's."""
    for saved in saved_experiments():
        if _name(saved) == _name(experiment) and any(saved.paths.folder("generate").glob("*")):
            yield from ((url, saved.writer) for url in saved.config.server.urls)
