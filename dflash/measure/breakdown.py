"""Acceptance length by the length of the context, by temperature, and by the part of the reply."""

import bisect
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any, NamedTuple

from dflash.engines.interface import Reply, Request
from dflash.planning.records import Breakdown, Share
from dflash.tokens.template import Template

CONTEXTS = [256, 1024, 4096, 16384, 65536]  # tokens, below which a verify step is in each group
PARTS = ["reasoning", "tool call", "answer"]
IMAGES = ["without images", "with images"]


class Slice(NamedTuple):
    """A range of context lengths (an index into CONTEXTS), a rounded temperature, and images."""

    context: int
    temperature: float
    has_images: bool

    @classmethod
    def of(cls, request: Request) -> "Slice":
        context = _context(len(request.prompt))
        return cls(context, round(request.sampling.temperature, 1), request.has_images)

    @property
    def lengths(self) -> str:
        low, high = [0, *CONTEXTS][self.context], [*CONTEXTS, 0][self.context]
        return f"{low:,} to {high - 1:,}" if high else f"{low:,} or more"


def break_down(template: Template, decoded: Iterable[tuple[Request, Reply]]) -> Breakdown:
    """Break acceptance length down by context length, by temperature and by part of the reply.

    A verify step counts where it starts.
    """
    steps = []
    for request, reply in decoded:
        answer, call = _bounds(template, list(request.prompt), reply.tokens)
        start = Slice.of(request)
        for written, count in zip(accumulate([1, *reply.commits]), reply.commits, strict=False):
            part = 0 if written < answer else 1 if written >= call else 2
            context = _context(len(request.prompt) + written)
            steps.append((start._replace(context=context), part, count, 1))
    breakdown = by_slice((place, count, 1) for place, _, count, _ in steps)
    breakdown.part = _shares(PARTS.__getitem__, (step[1:] for step in steps))
    return breakdown


def by_slice(counted: Iterable[tuple[Slice, float, float]]) -> Breakdown:
    """Acceptance by context length, temperature and images, from slices' tokens and steps."""
    counted = list(counted)
    names = [*(f"under {limit:,}" for limit in CONTEXTS), f"from {CONTEXTS[-1]:,}"]
    images = _shares(IMAGES.__getitem__, ((one.has_images, *own) for one, *own in counted))
    return Breakdown(
        images=images if IMAGES[True] in images else {},
        context=_shares(names.__getitem__, ((one.context, *own) for one, *own in counted)),
        temperature=_shares("{:g}".format, ((one.temperature, *own) for one, *own in counted)),
    )


def _context(tokens: int) -> int:
    return bisect.bisect_right(CONTEXTS, tokens)


def _shares(name: Callable[[Any], str], counted: Iterable[tuple[Any, ...]]) -> dict[str, Share]:
    tokens, steps = Counter[Any](), Counter[Any]()
    for group, committed, checks in counted:
        tokens[group] += committed
        steps[group] += checks
    return {
        name(group): Share(acceptance_length=tokens[group] / steps[group], checks=steps[group])
        for group in sorted(+steps)
    }


def _bounds(template: Template, prompt: list[int], reply: list[int]) -> tuple[int, int]:
    """The token offsets in a reply where its reasoning ends and its first tool call begins."""

    def end_of(marker: str, start: int) -> int:
        """The offset just after `marker`, or one past the reply's end if it has none."""
        ends = range(start, len(reply) + 1)
        seen = bisect.bisect_left(
            ends, True, key=lambda n: marker in template.decode_raw(reply[start:n])
        )
        return start + seen

    thought, answer = template.thought, 0
    if thought and (
        thought.state(template.decode_raw(prompt[-64:])) == "open"
        or template.decode_raw(reply[:64]).lstrip().startswith(thought.start)
    ):
        answer = end_of(thought.end, 0)
    opening = template.call_opening
    return answer, end_of(opening, answer) if opening else len(reply) + 1
