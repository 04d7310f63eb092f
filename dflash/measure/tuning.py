"""Finding a drafter's fastest settings in a few starts of the server.

Two draft lengths give each load's cost of a step, and each slot's acceptance. The best length for
each load follows from those. Other settings are then tried on the fastest so far, one at a time.
Every choice is made on one half of the traffic, and the report has the other's figures.
"""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from dflash.config import BenchConfig
from dflash.drafter.spec import DrafterSpec
from dflash.engines.deployment import Deployment
from dflash.measure.servers import Servers, Tried
from dflash.measure.speed_model import SpeedModel, luck, slot_acceptance
from dflash.measure.workload import CHOOSING, CONFIRMING, Workload
from dflash.planning.served import Tuning
from dflash.target.spec import TargetShape

MARGIN = 1.01  # by which settings must beat simpler ones
LOSING, LOSS_WEIGHT = 0.98, 3  # of plain speed; and the times that such a loss counts in a choice
SAMPLED_SHARE = 0.1  # of the calls, from which sampled drafts are tried
LAUNCH_FLOPS = 5e11  # that an H100 does in the 0.8 ms in which its host launches a layer's kernels
PREFILL_GRAPHS = 8192, 4096, 2048, 1024  # tokens; vLLM's own end at 512
HOST_BOUND = 2048  # launch-bound tokens, from which a step waits for the host and not for weights


@dataclass
class Search:
    servers: Servers
    spec: DrafterSpec
    target: TargetShape
    settings: BenchConfig
    tried: list[Tried] = field(default_factory=list)  # the first has answered every prompt
    plain: Tried | None = None  # once it is measured

    @property
    def timed(self) -> list[Tried]:
        return [one for one in self.tried if one.measured.timings]

    @property
    def best(self) -> Tried:
        """The fastest over all loads, of those that were timed. Slowing a load weighs heavily."""
        best, *others = self.timed
        for one in others:
            best = one if self._merit(one) > MARGIN * self._merit(best) else best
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
        self.plain, last = plain, self.servers.starts + spare
        for deployment in self._candidates():
            is_new = all(deployment != one.deployment for one in self.tried)
            is_served = not self.servers.engine.unsupported_reason(deployment)
            if is_new and is_served and self.servers.starts < last:
                self.tried += filter(None, [self.servers.measure(deployment)])

    def with_our_graphs(self, baseline: Deployment) -> Deployment:
        ours = self.tried[0].deployment.tuning
        return baseline.tuned(all_graphs=ours.all_graphs, prefill_graphs=ours.prefill_graphs)

    def _candidates(self) -> Iterator[Deployment]:
        abilities, planned = self.servers.abilities, self.best.deployment
        if self.plain and len(fixed := self.timed) > 1:
            planned = self._by_the_model(self.plain, fixed)
            planned = planned.tuned(sampled_drafts=_sampling_pays(fixed))
        if "adaptive" in abilities:  # it needs a schedule only to stop drafting
            most, tiers = planned.draft_length, planned.tuning.schedule
            stops = next((low for low, _, drafts in tiers if not drafts), 0)
            schedule = ((1, stops - 1, most), (stops, tiers[-1][1], 0)) if stops else ()
            yield planned.tuned(adaptive=True, schedule=schedule)
        yield planned
        if self._may_sample and not any(one.deployment.tuning.sampled_drafts for one in self.tried):
            yield self._best_without_losses.tuned(sampled_drafts=True)
        if "fp8" in abilities and _launch_bound_tokens(self.target) < HOST_BOUND:
            yield self._best_without_losses.tuned(fp8=True)
        yield self._best_without_losses

    def _speeds(self, tried: Tried) -> dict[int, float]:
        """A request's tokens a second at each load, without the luck of its sampled replies.

        A low load has few replies, and they differ between servers. Luck that all servers share
        is that of the prompts, and stays.
        """
        speeds = {}
        for load, timing in tried.measured.timings[CHOOSING].items():
            speeds[load] = 1 / timing.seconds_per_token
            if own := luck(tried, load):
                shared = filter(None, (luck(one, load) for one in self.timed))
                speeds[load] *= statistics.geometric_mean(shared) / own
        return speeds

    def _losses(self, tried: Tried) -> dict[int, float]:
        """Its share of plain decoding's speed, at each load that it slows."""
        own, plain = self._speeds(tried), self._speeds(self.plain or tried)
        shares = {load: own[load] / plain[load] for load in own}
        return {load: share for load, share in shares.items() if share < LOSING}

    def _merit(self, tried: Tried) -> float:
        speeds, losses = self._speeds(tried).items(), self._losses(tried)
        return statistics.geometric_mean(
            speed * losses.get(load, 1) ** (LOSS_WEIGHT - 1) for load, speed in speeds
        )

    @property
    def _best_without_losses(self) -> Deployment:
        """The best so far, with no drafts from the first load on that it was measured to slow."""
        best, loads = self.best, self.servers.workload.concurrency
        own, first = best.deployment, min(self._losses(best), default=loads[0])
        if first == loads[0] or "schedule" not in self.servers.abilities:
            return own
        drafts = [own.drafts_at(load) * (load < first) for load in loads]
        return own.tuned(schedule=_schedule(loads, drafts))

    def _by_the_model(self, plain: Tried, fixed: list[Tried]) -> Deployment:
        spec, given = self.spec, self.settings.draft_lengths
        weights = spec.parameters + spec.vocab_size * self.target.hidden_size  # with the head
        workload, weight = self.servers.workload, weights / self.target.active_parameters
        model = SpeedModel(plain, fixed, weight, workload.uncached_tokens)
        lengths = range(1, spec.block_size) if given == "auto" else given
        loads = workload.concurrency
        drafts = model.best_drafts(loads, lengths, "schedule" in self.servers.abilities)
        own = replace(fixed[0].deployment, draft_length=max(drafts))
        return own.tuned(schedule=_schedule(loads, drafts))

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


def _sampling_pays(fixed: Sequence[Tried]) -> bool:
    """Whether sampled drafts were accepted more often than greedy ones, in the slots both had."""
    greedy, other = fixed[0], fixed[-1]
    shared = other.deployment.draft_length
    gain = (1 + slot_acceptance(other).sum()) / (1 + slot_acceptance(greedy)[:shared].sum())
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
