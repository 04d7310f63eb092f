"""Choosing the sessions to hold out, given what has become of them in earlier runs.

A session is known by the hashes of those of its exchanges that no other session has. So it is still
known when it has grown, or lost its first calls to a rotation, and not by a greeting.
"""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from dflash.data.calls import Call

LEAST_SHARE, MOST_SHARE = 0.01, 0.2  # of a growing log's new sessions, that are set aside


@dataclass
class Ledger:
    """The hashes of the exchanges that a working folder has seen, held out and trained on."""

    seen: set[int] = field(default_factory=set)
    held_out: list[int] = field(default_factory=list)  # the latest last
    trained: set[int] = field(default_factory=set)

    def hold_out(self, keys: Sequence[int]) -> None:
        self.held_out = list(dict.fromkeys([*self.held_out, *keys]))
        self.trained.difference_update(keys)

    def train_on(self, keys: set[int]) -> None:
        self.held_out = [key for key in self.held_out if key not in keys]
        self.trained |= keys


def distinctive_keys(calls: Mapping[int, Call], sessions: Sequence[int]) -> dict[int, list[int]]:
    """By session, the hashes of the exchanges that it alone has. One with none is left out."""
    owners: dict[int, int | None] = {}
    for index, call in calls.items():
        for key in filter(None, (h for one in call.exchanges for h in (one.said, one.asked))):
            is_own = owners.setdefault(key, sessions[index]) == sessions[index]
            owners[key] = owners[key] if is_own else None
    keys: dict[int, list[int]] = {}
    for key, session in owners.items():
        if session is not None:
            keys.setdefault(session, []).append(key)
    return keys


@dataclass(frozen=True)
class Choice:
    kept: list[int]  # sessions that were held out before, the latest first
    candidates: list[int]  # others that may be, in the order in which to take them
    wanted: int  # of those
    were_trained_on: bool = False


def choose_held_out(
    keys: Mapping[int, list[int]], ledger: Ledger, barred: set[int], size: int
) -> Choice:
    """Choose so that `size` sessions are held out, and a share of all that are new.

    A session that was trained on is taken only if there is no other at all, and never if it has a
    hash that is `barred`: the drafter that training starts from knows that one.
    """
    order = {key: position for position, key in enumerate(ledger.held_out)}
    free = {session: own for session, own in keys.items() if barred.isdisjoint(own)}
    untrained = [session for session, own in free.items() if ledger.trained.isdisjoint(own)]
    since = {
        session: min(positions)
        for session in untrained
        if (positions := [order[key] for key in free[session] if key in order])
    }
    others = sorted((one for one in untrained or free if one not in since), key=keys.__getitem__)
    others.sort(key=lambda session: not ledger.seen.isdisjoint(keys[session]))
    new = [session for session in others if ledger.seen.isdisjoint(keys[session])]

    wanted = min(size, len(keys) // 2) - len(since)
    if since:  # some of what is new must be trained on
        wanted = min(wanted, -(-len(others) // 2))
    if since and new:
        share = min(MOST_SHARE, max(LEAST_SHARE, size / len(keys)))
        wanted = max(wanted, int(share * len(new) + random.Random(keys[new[0]][0]).random()))
    return Choice(sorted(since, key=lambda one: -since[one]), others, max(0, wanted), not untrained)
