"""Excerpts: the parts of documents that a drafter with a sliding window needs.

A slot attends to fewer than `window` positions before it. So of a long prompt, only the end is ever
read. The target must still read all of it, but only these states are stored and trained on:

    document   p p p p p p p p p R R R R p p R R R p p p p p p p R R R p
    excerpts               p p p R R R R p p R R R         p p p R R R       (a window of 4)

RoPE is relative, so an excerpt trains as its document would, wherever it lies in a row.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dflash.tokens.shards import Corpus, Document, reply_bounds

FULL_SHARE = 0.1  # of the anchors, which must have a whole `auto` window of context before them
WINDOW_STEP = 32  # tokens; an `auto` window is a multiple of it, as a server's blocks are


class Span(NamedTuple):
    """An excerpt's place in the corpus."""

    document: int
    start: int
    first: int  # tokens before it are context alone, even a reply's
    end: int


@dataclass(frozen=True)
class Excerpt:
    """A part of a document. The target reads `tokens`, and the states from `start` on are kept."""

    document: Document
    start: int
    first: int
    end: int

    @classmethod
    def whole(cls, document: Document) -> "Excerpt":
        return cls(document, 0, 0, len(document.tokens))

    @classmethod
    def of_tokens(cls, tokens: Sequence[int] | np.ndarray) -> "Excerpt":
        return cls.whole(Document(np.asarray(tokens, np.int32), np.ones(len(tokens), bool)))

    @classmethod
    def at(cls, corpus: Corpus, span: Span) -> "Excerpt":
        return cls(corpus[span.document], *span[1:])

    def __len__(self) -> int:
        return self.end - self.start

    @property
    def tokens(self) -> np.ndarray:
        return self.document.tokens[: self.end]

    def text(self) -> Document:
        """The excerpt as a document of its own, which names where it is from."""
        return self.document.part(self.start, self.first, self.end)


def excerpt_spans(corpus: Corpus, window: int, longest: int | None = None) -> np.ndarray:
    """The spans that a drafter with this window needs, in order, as [spans, 4].

    A window of 0 needs whole documents. A span of over `longest` tokens is split, and each
    piece repeats a window of the one before.
    """
    if not window:
        return _spans(np.arange(len(corpus.lengths)), 0, 0, corpus.lengths)

    document, start, end = corpus.replies[np.diff(corpus.replies[:, 1:])[:, 0] > 1].T
    start = np.maximum(start - window + 1, 0)
    opens = np.ones(len(document), bool)
    opens[1:] = (document[1:] != document[:-1]) | (start[1:] > end[:-1])
    document, start, end = document[opens], start[opens], end[np.roll(opens, -1)]
    if longest is None or (end - start <= longest).all():
        return _spans(document, start, start, end)

    stride = longest - window  # a piece's last token is the next one's first anchor
    counts = 1 + np.maximum(0, -(-(end - start - longest) // stride))
    piece = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    start = start.repeat(counts) + piece * stride
    first = start + (piece > 0) * (window - 1)
    return _spans(
        document.repeat(counts), start, first, np.minimum(start + longest, end.repeat(counts))
    )


def kept_tokens(document: Document, window: int) -> int:
    """The number of a document's tokens that its excerpts hold."""
    if not window:
        return len(document.tokens)
    bounds = [[0, 0], *reply_bounds(document)]
    return sum(
        end - max(start - window + 1, before) for (_, before), (start, end) in pairwise(bounds)
    )


def trained_window(corpus: Corpus, most: int) -> int:
    """The window for `auto`: up to `most`, and no longer than the contexts that training will fill.

    A drafter that meets more context than it was trained on collapses.
    """
    _, start, end = corpus.replies.T
    anchors = (end - start - 1).sum()

    def is_filled(window: int) -> bool:
        return (end - 1 - np.maximum(start, window)).clip(0).sum() >= FULL_SHARE * anchors

    windows = range(most // WINDOW_STEP * WINDOW_STEP, 0, -WINDOW_STEP)
    return next(filter(is_filled, windows), WINDOW_STEP)


def _spans(*columns: np.ndarray | int) -> np.ndarray:
    return np.column_stack(np.broadcast_arrays(*columns))
