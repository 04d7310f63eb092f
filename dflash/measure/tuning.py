"""Finding a drafter's fastest settings in a few starts of the server.

Two draft lengths give each load's cost of a step, and each slot's acceptance. The best length for
each load follows from those. Other settings are then tried on the fastest so far, one at a time.
Every choice is made on one half of the traffic, and the report has the other's figures.
"""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise

import numpy as np

from dflash.config import BenchConfig
from dflash.drafter.spec import DrafterSpec
from dflash.engines.deployment import Deployment
from dflash.engines.interface import Counters
from dflash.measure.servers import Servers, Tried
from dflash.measure.workload import CHOOSING, CONFIRMING, Workload
from dflash.planning.served import Tuning
from dflash.target.spec import TargetShape

MARGIN = 1.01  # by which settings must beat simpler ones
SAMPLED_SHARE = 0.1  # of the calls, from which sampled drafts are tried
LAUNCH_FLOPS = 5e11  # that an H100 does in the 0.8 ms in which its host launches a layer's kernels
PREFILL_GRAPHS = 8192, 4096, 2048, 1024  # tokens; vLLM's own end at 512


@dataclass
class Search:
    servers: Servers
    spec: DrafterSpec
    target: TargetShape
    settings: BenchConfig
    tried: list[Tried] = field(default_factory=list)  # the first has answered every prompt

    @property
    def best(self) -> Tried:
        """The fastest over all loads, of those that were timed."""
        best, *others = (one for one in self.tried if one.measured.timings)
        for one in others:
            best = one if _speed(one) > MARGIN * _speed(best) else best
        return best

    def measure_lengths(self, deployment: Deployment) -> None:
        """Serve whole blocks as evaluate does, and then the other fixed lengths."""
        whole, given = self.spec.block_size - 1, self.settings.draft_lengths
        lengths = {whole, max(1, whole // 2)} if given == "auto" else {*given}
        first = replace(deployment, draft_length=whole)
        halves = (CHOOSING, CONFIRMING) if whole in lengths else ()
        for tuning in dict.fromkeys([self._reasoned(), Tuning()]):  # the second, if that fails
            if tried := self.servers.measure(first := replace(first, tuning=tuning), halves, True):
                self.tried.append(tried)
                break
        # Sampled drafts show in each slot's acceptance, so they need no start of their own.
        samples = given == "auto" and self._may_sample
        for length in sorted(lengths - {whole}, reverse=True):
            own = replace(first, draft_length=length).tuned(sampled_drafts=samples)
            self.tried += filter(None, [self.servers.measure(own, scored=not self.tried)])

    def improve(self, plain: Tried | None, spare: int) -> None:
        """Try other settings, the likeliest first, in at most `spare` starts."""
        last = self.servers.starts + spare
        for deployment in self._candidates(plain):
            is_new = all(deployment != one.deployment for one in self.tried)
            is_served = not self.servers.engine.unsupported_reason(deployment)
            if is_new and is_served and self.servers.starts < last:
                self.tried += filter(None, [self.servers.measure(deployment)])

    def with_our_graphs(self, baseline: Deployment) -> Deployment:
        ours = self.tried[0].deployment.tuning
        return baseline.tuned(all_graphs=ours.all_graphs, prefill_graphs=ours.prefill_graphs)

    def _candidates(self, plain: Tried | None) -> Iterator[Deployment]:
        abilities, fixed = (
            self.servers.abilities,
            [one for one in self.tried if one.measured.timings],
        )
        planned = self.best.deployment
        if plain and len(fixed) > 1:
            planned = self._by_the_model(plain, fixed).tuned(sampled_drafts=_sampling_pays(fixed))
        if "adaptive" in abilities:  # it needs a schedule only to stop drafting
            most, tiers = planned.draft_length, planned.tuning.schedule
            stops = next((low for low, _, drafts in tiers if not drafts), 0)
            schedule = ((1, stops - 1, most), (stops, tiers[-1][1], 0)) if stops else ()
            yield planned.tuned(adaptive=True, schedule=schedule)
        yield planned
        if self._may_sample and not any(one.deployment.tuning.sampled_drafts for one in self.tried):
            yield self.best.deployment.tuned(sampled_drafts=True)
        if "fp8" in abilities:
            yield self.best.deployment.tuned(fp8=True)

    def _by_the_model(self, plain: Tried, fixed: list[Tried]) -> Deployment:
        spec, given = self.spec, self.settings.draft_lengths
        weights = spec.parameters + spec.vocab_size * self.target.hidden_size  # with the head
        workload, weight = self.servers.workload, weights / self.target.active_parameters
        model = SpeedModel(plain, fixed, weight, workload.uncached_tokens)
        lengths = range(1, spec.block_size) if given == "auto" else given
        loads = workload.concurrency
        drafts = model.best_drafts(loads, lengths, "schedule" in self.servers.abilities)
        own = replace(fixed[0].deployment, draft_length=max(drafts))
        return own.tuned(schedule=_schedule(loads, drafts) if len(set(drafts)) > 1 else ())

    def _reasoned(self) -> Tuning:
        """The settings that need no trial."""
        abilities, workload = self.servers.abilities, self.servers.workload
        is_flat = "flat_cache" in abilities and _flat_is_smaller(self.spec, self.target, workload)
        return Tuning(
            all_graphs="all_graphs" in abilities,
            prefill_graphs=_launch_bound_tokens(self.target) * ("prefill_graphs" in abilities),
            quantized="quantized" in abilities,
            flat_cache=is_flat,
        )

    @property
    def _may_sample(self) -> bool:
        sampled = [call.sampling.temperature > 0 for call in self.servers.workload.calls]
        return (
            "sampled_drafts" in self.servers.abilities and np.mean(sampled).item() >= SAMPLED_SHARE
        )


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
        self.acceptance = np.cumsum([1, *_slots(longest)])  # by draft length

    def seconds(self, load: int, drafts: int, block: int) -> float:
        """The seconds for each token, if `drafts` of the `block` that are drafted are verified."""
        plain = self.plain.measured.timings[CHOOSING][load].seconds_per_token
        if not drafts:
            return MARGIN * plain
        lengths = [one.deployment.draft_length for one in self.fixed]
        timings = [one.measured.timings[CHOOSING][load] for one in self.fixed]
        steps = [one.seconds_per_token * (one.counters.acceptance_length or 1) for one in timings]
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


def _speed(tried: Tried) -> float:
    timings = tried.measured.timings[CHOOSING].values()
    return 1 / statistics.geometric_mean(timing.seconds_per_token for timing in timings)


def _slots(tried: Tried) -> np.ndarray:
    """The share of verify steps that accepted each slot.

    Where a server counts only their sum, each slot is taken to be as likely as the one before.
    """
    timings, length = tried.measured.timings[CHOOSING].values(), tried.deployment.draft_length
    total = Counters.total(timing.counters for timing in timings)
    counted = np.sum([timing.accepted_by_slot[:length] for timing in timings], 0)
    if len(counted) == length and total.verify_steps:
        return np.asarray(counted / total.verify_steps)
    curves = np.linspace(0, 1, 201)[:, None] ** np.arange(1, length + 1)
    return np.asarray(curves[abs(1 + curves.sum(1) - (total.acceptance_length or 1)).argmin()])


def _sampling_pays(fixed: Sequence[Tried]) -> bool:
    """Whether sampled drafts were accepted more often than greedy ones, in the slots both had."""
    greedy, other = fixed[0], fixed[-1]
    shared = other.deployment.draft_length
    gain = (1 + _slots(other).sum()) / (1 + _slots(greedy)[:shared].sum())
    return other.deployment.tuning.sampled_drafts and bool(gain > MARGIN)


def _schedule(loads: Sequence[int], drafts: Sequence[int]) -> tuple[tuple[int, int, int], ...]:
    """The ranges of batch sizes with their drafts. A range ends midway to the next load."""
    ends = [*(math.isqrt(low * high) for low, high in pairwise(loads)), loads[-1]]
    last = dict(zip(drafts, ends, strict=True))  # equal lengths are neighbours
    starts = [1, *(end + 1 for end in last.values())]
    return tuple((start, end, n) for start, (n, end) in zip(starts, last.items(), strict=False))


def _launch_bound_tokens(target: TargetShape) -> int:
    """The tokens up to which a step without a CUDA graph waits for the host. 0 if they are few.

    The drafter's graphs depend on it too. vLLM gives them no more tokens than the target's largest
    graph has, and under a schedule that is far less than a whole block for each request.
    """
    most = LAUNCH_FLOPS * target.layers / (2 * target.active_parameters)
    return next((tokens for tokens in PREFILL_GRAPHS if tokens <= most), 0)


def _flat_is_smaller(spec: DrafterSpec, target: TargetShape, workload: Workload) -> bool:
    """Whether the traffic takes less KV cache if the drafter's sliding layers keep every token.

    Otherwise they keep a window, but vLLM pads them to the target's number of layers.
    """
    if not (spec.sliding_layers and target.is_all_full_attention):
        return False
    lengths = np.array([len(one.prompt) + one.max_new_tokens / 2 for one in workload.calls])
    flat = lengths.sum() * spec.layers * 2 * spec.kv_heads * spec.head_dim
    return bool(flat < np.minimum(lengths, spec.sliding_window or 0).sum() * target.cache_values)
