"""A round's scores, and its two decisions: whether to train, and whether to promote."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from dflash.follow.state import Round
from dflash.formats.provenance import CLEARLY
from dflash.measure.intervals import interval, speedup

ASKED = "held_out.json"  # in a round's folder of text
OWN_SURPRISE = 0.15  # nats a token, up to which the logged replies are the target's
GROWTH = 0.5  # of the calls so far: so many more may gain, even if the last round did not

Samples = list[tuple[float, float]]  # each session's committed tokens and verify steps


class Job(BaseModel):
    """What judge.py is to do."""

    experiment: Path
    text: Path  # this round's folder
    older: list[Path]  # those of earlier rounds
    drafters: dict[str, Path]  # by a hash of their weights
    result: Path


class Judged(BaseModel):
    """What it has found so far."""

    surprise: float | None
    sessions: int  # that are new and held out
    new: dict[str, Samples] = {}  # by drafter
    older: dict[str, Samples] = {}

    @property
    def are_own_replies(self) -> bool:
        return self.surprise is not None and self.surprise <= OWN_SURPRISE

    @property
    def of_replies(self) -> str:
        """What becomes of the logged replies, and why."""
        if self.are_own_replies:
            return "This target wrote the logged replies, so they are kept."
        if self.surprise is None:
            return "The target writes the replies: too many are not logged, or only vLLM holds it."
        return (
            f"The target writes the replies anew: those logged surprise it by {self.surprise:.2f} "
            f"nats a token, and its own by at most {OWN_SURPRISE}. Another model wrote them, or "
            "the server has sampling defaults that the requests do not state."
        )

    @classmethod
    def read(cls, path: Path) -> "Judged | None":
        with suppress(OSError, ValueError):
            return cls.model_validate_json(path.read_bytes())
        return None


class Change(NamedTuple):
    """One drafter's acceptance length over another's, paired over the same sessions."""

    ratio: float = 1.0
    low: float = 0.0
    high: float = np.inf

    @classmethod
    def between(cls, before: Samples | None, after: Samples) -> "Change":
        """With no drafter `before`, a step commits one token."""
        pairs = zip(before or [(1, 1)] * len(after), after, strict=True)
        paired = np.array([(*one, *other) for one, other in pairs]).reshape(-1, 4)
        if not len(paired := paired[paired.all(1)]):
            return cls()
        return cls(float(speedup(*paired.sum(0))), *interval(paired, speedup) or ())

    @property
    def is_better(self) -> bool:
        return self.low > 1

    @property
    def is_worse(self) -> bool:
        return self.high < 1 and self.ratio < CLEARLY

    def __str__(self) -> str:
        bounds = f" (95%: {self.low - 1:+.1%} to {self.high - 1:+.1%})" * bool(self.low)
        return f"{self.ratio - 1:+.1%}{bounds}"


def acceptance_length(samples: Samples | None) -> float | None:
    steps = sum(count for _, count in samples or [])
    return sum(tokens for tokens, _ in samples or []) / steps if steps else None


def why_not_train(rounds: Sequence[Round], now: Round, samples: Samples, waiting: int) -> str:
    """Why nothing is to be gained. Empty if something may be.

    That is so if the last training made no difference, the traffic scores as it did then, and the
    `waiting` calls add little to those before.
    """
    last = next((one for one in reversed(rounds) if one.replies), None)
    if not (last and last.is_flat and last.before and now.before):
        return ""
    low, high = interval(np.array([one for one in samples if all(one)]), np.divide) or (0, np.inf)
    is_near = CLEARLY < now.before / last.before < 1 / CLEARLY
    has_moved = not (is_near or low <= last.before <= high)
    has_grown = waiting >= GROWTH * sum(one.calls for one in rounds[: last.number])
    if has_moved or has_grown or (last.training, last.target) != (now.training, now.target):
        return ""
    return (
        f"Nothing is to be gained: the drafter scores as in round {last.number}, when training "
        "made no clear difference."
    )


def compare(new: Change, older: Change) -> tuple[bool, str]:
    """Whether to promote, and why."""
    if not new.is_better:
        word = "clearly worse" if new.is_worse else "not clearly better"
        return False, f"It is {word} on the new calls: {new}."
    if older.is_worse:
        return (
            False,
            f"It gains {new} on the new calls, but is clearly worse on older ones: {older}.",
        )
    return (
        True,
        f"It gains {new} on the new calls{f', and {older} on older ones' * bool(older.low)}.",
    )
