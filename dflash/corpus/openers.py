"""The first words of the target's own prompts, and the turns that follow them."""

import random
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import yaml

from dflash.sources import BUNDLED

WIDE = "bundled"  # as an opener, it stands for all those of openers.yaml
LATER_SHARE = 0.5  # of those, that get a second turn


class Opener(NamedTuple):
    text: str
    later: str = ""  # what the user says after the first reply, if anything


def choose_opener(openers: Sequence[str], index: int) -> Opener:
    """That of the target's prompt with this number. The config's are used in turn."""
    if (text := openers[index % len(openers)]) != WIDE:
        return Opener(text)
    draws = random.Random(index)
    kind = draws.choice(_kinds())
    frame, subject, later = (draws.choice(kind[key]) for key in ("frames", "subjects", "later"))
    return Opener(frame.format(subject), later * (draws.random() < LATER_SHARE))


def replies_each(openers: Sequence[str]) -> float:
    """The mean number of replies in a conversation that these openers begin."""
    return 1 + LATER_SHARE * openers.count(WIDE) / len(openers)


@cache
def _kinds() -> list[dict[str, list[str]]]:
    return [*yaml.safe_load((BUNDLED / "openers.yaml").read_bytes()).values()]
