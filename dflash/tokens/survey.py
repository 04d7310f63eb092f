"""Statistics of a set of documents: how long they are, and how many replies are cut off."""

from collections import Counter
from collections.abc import Collection

import numpy as np
from pydantic import BaseModel

from dflash.tokens.shards import Digest, Document


class Lengths(BaseModel):
    """The distribution of documents' lengths, in tokens."""

    min: int
    median: int
    p95: int
    max: int


class Survey:
    def __init__(self, stop_tokens: Collection[int]) -> None:
        self.stop_tokens, self.digest, self._lengths = stop_tokens, Digest(), Counter[int]()
        self.documents = self.tokens = self._replies = self._cut_off = 0

    def add(self, document: Document) -> None:
        self.digest.add(document)
        tokens, supervised = document.tokens, document.supervised
        self._lengths[len(tokens)] += 1
        self.documents, self.tokens = self.documents + 1, self.tokens + len(tokens)
        ends = tokens[:-1][supervised[:-1] > supervised[1:]].tolist()
        ends += tokens[-1:].tolist() if supervised[-1] else []
        self._replies += len(ends)
        self._cut_off += sum(token not in self.stop_tokens for token in ends)

    @property
    def cut_off_fraction(self) -> float | None:
        """The share of replies that end without a stop token."""
        return self._cut_off / self._replies if self._replies else None

    @property
    def lengths(self) -> Lengths | None:
        if not self.documents:
            return None
        values, counts = list(self._lengths), list(self._lengths.values())
        shares = [0, 0.5, 0.95, 1]
        least, median, p95, most = np.quantile(
            values, shares, method="inverted_cdf", weights=counts
        )
        return Lengths(min=least, median=median, p95=p95, max=most)
