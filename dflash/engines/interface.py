"""The requests to the target and its replies, as they are on any engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    stop_tokens: frozenset[int] = frozenset()

    @classmethod
    def of(cls, stop_tokens: Iterable[int], temperature: float = 0.0) -> "Sampling":
        return cls(temperature, frozenset(stop_tokens))


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_new_tokens: int
    sampling: Sampling
    seed: tuple[int, ...] = (0,)  # a sampled reply follows from this, whatever its batch

    @property
    def server_seed(self) -> int:
        return int(np.random.default_rng(self.seed).integers(2**31))


@dataclass(frozen=True)
class Reply:
    tokens: list[int]  # with the stop token, if one came
    # The tokens that each verify step committed, after the prefill's one. Only our engine tells.
    commits: list[int] = field(default_factory=list)


Complete = Callable[[Sequence[Request]], list[Reply]]


class Counters(NamedTuple):
    """A server's own count of its speculative decoding."""

    verify_steps: float = 0.0
    drafted: float = 0.0
    accepted: float = 0.0

    @classmethod
    def total(cls, parts: Iterable["Counters"]) -> "Counters":
        return cls(*map(sum, zip(*parts, strict=True)))

    def since(self, earlier: "Counters") -> "Counters":
        return Counters(*(now - then for now, then in zip(self, earlier, strict=True)))

    @property
    def acceptance_length(self) -> float | None:
        return 1 + self.accepted / self.verify_steps if self.verify_steps else None


class Completer(ABC):
    """A running engine that answers requests: in this process, or over HTTP."""

    # A server wants so many threads to call `complete`, a request each. 0 wants batches.
    concurrency = 0

    @abstractmethod
    def complete(self, requests: Sequence[Request]) -> list[Reply]: ...

    def batch_size(self, length: int, sampling: Sampling) -> int:
        """How many requests of this length fill the engine, if it wants batches."""
        return 1

    def on_tokens(self, count: int) -> None:  # noqa: B027
        """Report tokens as they are written. A caller that shows progress replaces it."""

    def poll(self) -> None:  # noqa: B027
        """Look after a server, while threads wait for it. It is called twice a second."""
