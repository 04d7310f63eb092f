"""What n-gram drafting would accept of a reply, worked out without a server."""

from collections.abc import Iterable, Sequence
from itertools import takewhile
from operator import eq

from dflash.engines.deployment import NGRAMS
from dflash.tokens.images import Collapsed


def ngram_acceptance(
    replies: Iterable[tuple[Sequence[int], Sequence[int]]], drafts: int
) -> float | None:
    """The acceptance length over these prompts and replies. A step without a match counts too."""
    committed = steps = 0
    for prompt, reply in replies:
        prompt = Collapsed.of(prompt).tokens
        text, end = "".join(map(chr, [*prompt, *reply])), len(prompt) + 1  # the prefill gives one
        committed += max(0, len(text) - end)
        while end < len(text):
            right = map(eq, _after_match(text, end), text[end : end + drafts])
            end += 1 + sum(takewhile(bool, right))
            steps += 1
    return committed / steps if steps else None


def _after_match(text: str, end: int) -> str:
    """What followed the latest earlier copy of the longest n-gram that ends at `end`."""
    for length in reversed(NGRAMS):
        if length < end and (at := text.rfind(text[end - length : end], 0, end - 1)) >= 0:
            return text[at + length : end]
    return ""
