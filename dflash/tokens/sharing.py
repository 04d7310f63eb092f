"""Finding the prefixes that token sequences share, so that the target reads each only once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

LEAST_SHARED = 128  # tokens; a shorter prefix saves less than its mask costs


class Branch(NamedTuple):
    """A sequence in a packed batch, without the prefix that it shares with one packed before it."""

    tokens: np.ndarray
    trunk: int  # where in the batch that one begins
    shared: int


def by_prefix(sequences: Sequence[np.ndarray]) -> list[int]:
    """An order of the sequences in which those that begin alike are neighbours."""
    return sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())


def shared_length(one: np.ndarray, other: np.ndarray) -> int:
    """The number of tokens with which two sequences both begin."""
    length = min(len(one), len(other))
    differs = np.flatnonzero(one[:length] != other[:length])
    return int(differs[0]) if len(differs) else length


def unshared_tokens(sequences: Sequence[np.ndarray]) -> int:
    """The tokens of the sequences, if each prefix that they share counts once."""
    ordered = [sequences[index] for index in by_prefix(sequences)]
    return sum(map(len, ordered)) - sum(map(shared_length, ordered, ordered[1:]))


def readings(sequences: Sequence[np.ndarray]) -> list[list[int]]:
    """Group the sequences that one reading serves, in the order of `by_prefix`.

    A group's last sequence is the one to read. The others are prefixes of it.
    """
    groups: list[list[int]] = []
    for index in by_prefix(sequences):
        last = sequences[groups[-1][-1]] if groups else None
        if last is None or shared_length(last, sequences[index]) < len(last):
            groups.append([])
        groups[-1].append(index)
    return groups


def branches(sequences: Sequence[np.ndarray], budget: int) -> Iterator[list[Branch]]:
    """Pack the sequences of `readings` into batches of about `budget` tokens, sharing prefixes.

    Our kernel attends to two ranges of keys, so a prefix must be that of a sequence packed whole.
    One is packed whole if the next gains more by that than it would itself by sharing.
    """
    batch: list[Branch] = []
    trunk, start, size = np.zeros(0, np.int32), 0, 0
    for index, tokens in enumerate(sequences):
        shared = shared_length(trunk, tokens[:-1])
        ahead = sum(shared_length(tokens, one) for one in sequences[index + 1 : index + 2])
        if shared < LEAST_SHARED or ahead > 2 * shared:
            trunk, start, shared = tokens, size, 0
        batch.append(Branch(tokens[shared:], start, shared))
        size += len(tokens) - shared
        # A long prefix is worth a larger batch: the next one would have to read it again.
        if size >= budget + max(shared, ahead) or index == len(sequences) - 1:
            yield batch
            batch, trunk, size = [], trunk[:0], 0
