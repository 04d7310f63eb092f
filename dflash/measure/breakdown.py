"""Acceptance length by the length of the context, and by the part of the reply."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate
from statistics import fmean

from dflash.engines.interface import Reply
from dflash.planning.records import Breakdown, Share
from dflash.tokens.template import Template

CONTEXTS = [256, 1024, 4096, 16384, 65536]  # tokens, below which a verify step is in each group
PARTS = ["reasoning", "tool call", "answer"]


def break_down(template: Template, decoded: Iterable[tuple[Sequence[int], Reply]]) -> Breakdown:
    """Break acceptance length down by context length and by part of the reply.

    `decoded` holds prompts and their replies. A verify step counts where it starts.
    """
    contexts, parts = defaultdict(list), defaultdict(list)
    for prompt, reply in decoded:
        answer, call = _bounds(template, list(prompt), reply.tokens)
        for written, count in zip(accumulate([1, *reply.commits]), reply.commits, strict=False):
            contexts[bisect.bisect_right(CONTEXTS, len(prompt) + written)].append(count)
            parts[0 if written < answer else 1 if written >= call else 2].append(count)
    names = [*(f"under {limit:,}" for limit in CONTEXTS), f"from {CONTEXTS[-1]:,}"]
    return Breakdown(context=_shares(names, contexts), part=_shares(PARTS, parts))


def _shares(names: list[str], commits: dict[int, list[int]]) -> dict[str, Share]:
    return {
        names[group]: Share(acceptance_length=fmean(own), checks=len(own))
        for group, own in sorted(commits.items())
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
