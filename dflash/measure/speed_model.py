"""A server's speed at draft lengths that were not timed, from those that were."""

import math
import statistics
from collections.abc import Sequence
from functools import partial

import numpy as np

from dflash.engines.interface import Counters
from dflash.measure.servers import Tried
from dflash.measure.workload import CHOOSING

IDLE_COST = 1.01  # of a step without drafts, over a plain one: the drafter still keeps its context


class SpeedModel:
    """The seconds for each token at any draft length, from servers with two or more fixed ones.

    A step's cost is linear in the tokens that it computes, but never below a plain step's and the
    drafter's. One token of the drafter counts as `weight` of the target's. A step also computes its
    share of the `prompt` tokens that a call brings, which grows with what the step accepts.
    """

    def __init__(self, plain: Tried, fixed: Sequence[Tried], weight: float, prompt: float) -> None:
        self.plain, self.fixed, self.weight = plain, fixed, weight
        calls = [call for one in plain.measured.timings[CHOOSING].values() for call in one.calls]
        self.read_per_written = prompt / statistics.fmean(call.tokens for call in calls)
        longest = max(fixed, key=lambda one: one.deployment.draft_length)
        self.acceptance = np.cumsum([1, *slot_acceptance(longest)])  # by draft length

    def seconds(self, load: int, drafts: int, block: int) -> float:
        """The seconds for each token, if `drafts` of the `block` that are drafted are verified."""
        plain = self.plain.measured.timings[CHOOSING][load].seconds_per_token
        if not drafts:
            return IDLE_COST * plain
        lengths = [one.deployment.draft_length for one in self.fixed]
        steps = [one.measured.timings[CHOOSING][load].seconds_per_step for one in self.fixed]
        sizes = [self._size(length, length) for length in lengths]
        slope = max(0.0, np.polyfit(sizes, steps, 1)[0])
        step = np.mean(steps) + slope * (self._size(drafts, block) - np.mean(sizes))
        return float(max(step, min(*steps, (1 + self.weight) * plain)) / self.acceptance[drafts])

    def best_drafts(self, loads: Sequence[int], lengths: Sequence[int], by_load: bool) -> list[int]:
        """The best draft length at each load. They are all the same, unless they go `by_load`."""

        def within(block: int) -> list[int]:
            drafts = [block]
            for load in loads[1:]:  # a higher load never takes more
                allowed = [n for n in (0, *lengths) if n <= drafts[-1]] if by_load else [block]
                drafts.append(min(allowed, key=partial(self.seconds, load, block=block)))
            return drafts

        def cost(drafts: list[int]) -> float:
            return math.prod(
                self.seconds(*pair, drafts[0]) for pair in zip(loads, drafts, strict=True)
            )

        return min((within(n) for n in lengths if n < len(self.acceptance)), key=cost)

    def _size(self, drafts: int, block: int) -> float:
        read = self.read_per_written * float(self.acceptance[drafts])
        return drafts + 1 + self.weight * (block + 1) + read


def slot_acceptance(tried: Tried) -> np.ndarray:
    """The share of verify steps that accepted each slot, over all loads at which it is verified.

    Where a server counts only their sum, each slot is taken to be as likely as the one before.
    """
    timings, length = tried.measured.timings[CHOOSING], tried.deployment.draft_length
    total, slots = Counters.total(one.counters for one in timings.values()), np.arange(length)
    counted = np.array([one.accepted_by_slot[:length] for one in timings.values()])
    if counted.shape[1] == length:
        verified = np.array([slots < tried.deployment.drafts_at(load) for load in timings])
        steps = np.dot([one.counters.verify_steps for one in timings.values()], verified)
        return np.asarray((counted * verified).sum(0) / np.maximum(steps, 1))
    chances = np.linspace(0, 1, 201)
    lengths = 1 + (chances[:, None] ** (slots + 1)).sum(1)
    return np.asarray(np.interp(total.acceptance_length or 1, lengths, chances) ** (slots + 1))


def luck(tried: Tried, load: int) -> float | None:
    """Its acceptance length at a load, over what the replies at all loads give for those drafts.

    None if it drafts nothing there, or if its acceptance depends on the load.
    """
    own = tried.measured.timings[CHOOSING][load].counters.acceptance_length
    drafts = tried.deployment.drafts_at(load)
    if not (own and drafts) or tried.deployment.tuning.adaptive:
        return None
    return float(own / (1 + slot_acceptance(tried)[:drafts].sum()))
