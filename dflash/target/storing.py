"""Checking and storing captured hidden states, on any engine, while later ones are computed."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dflash.errors import UserError
from dflash.tokens.excerpts import Excerpt
from dflash.tokens.shards import write_shard

Destination = Path | Callable[[], Path]  # where a shard goes, or a function that waits for room


class PendingStates(NamedTuple):
    """The hidden states of a shard that the engine is still working on."""

    wait: Callable[[], object]  # until the engine has done its part
    fetch: Callable[[], np.ndarray]  # its states as stored bytes, once they are checked


class Capturing(ABC):
    writers = 4  # one thread cannot write as fast as a GPU captures

    def __init__(self, dtype: torch.dtype, fp8: bool) -> None:
        self.fp8 = fp8
        self.stored_as = "float8_e4m3fn" if fp8 else str(dtype).removeprefix("torch.")
        self.on_batch: Callable[[], None] = lambda: None
        self.waiting: Callable[[], AbstractContextManager] = nullcontext

    @abstractmethod
    def states(self, excerpts: Sequence[Excerpt]) -> Tensor:
        """The excerpts' states end to end: [tokens, taps * hidden]."""

    @abstractmethod
    def begin(self, excerpts: Sequence[Excerpt]) -> PendingStates: ...

    def compile_counts(self) -> dict[str, int]:
        """What this process has compiled for capture: see system/device.py."""
        return {}

    def write(self, shards: Iterable[tuple[Destination, Sequence[Excerpt]]]) -> Iterator[int]:
        """Capture each shard's states while earlier ones are written.

        Yields each one's token count.
        """
        writing: deque[tuple[PendingStates, Future[int]]] = deque()
        writers = ThreadPoolExecutor(self.writers)  # not joined on an error: some may wait for ever
        for destination, excerpts in shards:
            pending = self.begin(excerpts)
            writing.append((pending, writers.submit(self._store, pending, destination, excerpts)))
            while writing and (len(writing) > self.writers or writing[0][1].done()):
                yield self._finished(*writing.popleft())
        yield from (self._finished(*pair) for pair in writing)

    def _finished(self, pending: PendingStates, stored: Future[int]) -> int:
        if not stored.done():
            pending.wait()  # what follows is idle time
        with self.waiting():
            return stored.result()

    def _store(
        self, pending: PendingStates, destination: Destination, excerpts: Sequence[Excerpt]
    ) -> int:
        states = pending.fetch()
        path = destination if isinstance(destination, Path) else destination()
        write_shard(path, [excerpt.text() for excerpt in excerpts], states, self.stored_as)
        return len(states)


def are_sound(peaks: Tensor) -> Tensor:
    """Whether each tap's states are finite and mostly nonzero.

    `peaks` [tokens, taps] are the states' largest magnitudes. One zero state can be real: a padding
    token's embedding may be zero, and stay so.
    """
    return peaks.isfinite().all(0) & ((peaks > 0).float().mean(0) > 0.5)


def wrong_states(engine: str, fault: str) -> UserError:
    return UserError(
        f"{engine}'s hidden states are {fault}, so they were not stored. Check its settings under "
        "`engines` and the target's files, name another version of it there, or set "
        "`capture: {engine: builtin}`."
    )
