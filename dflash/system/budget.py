"""A semaphore whose holders each take an amount, such as the tokens of requests in flight."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Budget:
    def __init__(self, size: int) -> None:
        """A budget of `size`. With 0 there is no limit."""
        self.size, self._taken = size, 0
        self._turn, self._changed = threading.Lock(), threading.Condition()

    @contextmanager
    def holding(self, amount: int) -> Iterator[None]:
        """Wait until `amount` is free, and hold it. More than the whole budget is held alone."""
        amount = min(amount, self.size)
        with self._turn, self._changed:  # one waits at a time, so small ones do not pass it
            self._changed.wait_for(lambda: self._taken + amount <= self.size)
            self._taken += amount
        try:
            yield
        finally:
            with self._changed:
                self._taken -= amount
                self._changed.notify()
