"""Spending a budget of GPU-hours best: on text or on passes, in which precision, on which GPUs.

Acceptance grows with the tokens that are trained on, and a token counts for less at each pass. So
the best plan is the one with the most effective tokens, whatever the target makes of those.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from dflash.config import MOST_PROMPTS
from dflash.errors import UserError
from dflash.planning.cost import Cost, Model, Text, step_tokens
from dflash.planning.topology import streaming_splits

FADING = 8.0  # passes, over which the worth of another falls by a factor of e
USEFUL_PASSES = 4  # after which a long run gains nothing from another
MOST_PASSES = 10  # if there is no more text: a run of few steps gains from those too
SHARES = np.geomspace(1e-3, 1, 73)  # of the user's data, a tenth apart
OWN_PROMPTS = np.geomspace(100, MOST_PROMPTS, 146)
MANY_STEPS = 10**5  # over which a step is priced, with its share of the checkpoints

Overlay = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Supply:
    """The text that can be had."""

    sources: Text  # all of them
    own_prompt: Text  # each of the target's own; empty if the config wants none

    def amounts(self) -> Iterator[tuple[dict[str, Any], Text]]:
        """Ever more text, with its `data` settings. The user's own comes first."""
        for share in map(_rounded, SHARES if self.sources.kept else []):
            yield {"share": share, "self_prompts": 0}, self.sources.scaled(share)
        for count in map(_rounded, OWN_PROMPTS if self.own_prompt.kept else []):
            text = self.sources + self.own_prompt.scaled(count)
            yield {"share": 1.0, "self_prompts": int(count)}, text


class Plan(NamedTuple):
    overlay: Overlay
    model: Model  # with that overlay

    @property
    def passes(self) -> float:
        train = self.model.experiment.config.train
        return train.steps * step_tokens(train) / self.model.text.kept


def effective_tokens(text: float, passes: float, fading: float = FADING) -> float:
    """The fresh tokens that these passes over a text are worth (arXiv 2305.16264)."""
    repeats = max(min(passes, USEFUL_PASSES) - 1, 0)
    return text * (min(passes, 1) - fading * math.expm1(-repeats / fading))


def plans_within(gpu_hours: float, model: Model, supply: Supply) -> list[Plan]:
    """A plan for each amount of text that the budget can pay for, the best first."""
    plans = []
    typical = replace(model, text=supply.sources + supply.own_prompt.scaled(1000))
    quickest = cache(partial(_quickest, replace(typical, disk=math.inf)))
    for data, text in supply.amounts():
        own = replace(model, text=text)
        plan = _planned(own, {"data": data, **quickest(own.streams)}, steps=1)
        if (left := gpu_hours - (least := _gpu_hours(plan.model))) < 0:
            break
        steps = 1 + min(left / _gpu_hours_a_step(plan.model), MOST_PASSES / plan.passes - 1)
        plans.append(_planned(plan.model, plan.overlay, max(1, int(steps))))
    if not plans:
        raise UserError(
            f"{gpu_hours:g} GPU-hours are too few: starting the stages and measuring the drafter "
            f"take {least:.2g}. Give more, lower topology.gpus, or set `bench: {{engine: none}}`."
        )
    return sorted(plans, key=lambda plan: -effective_tokens(plan.model.text.kept, plan.passes))


def _quickest(model: Model, streams: bool) -> Overlay:
    """The precision and the split of the GPUs with which a step costs least."""
    splits = streaming_splits(model.experiment.gpus, model.gpus_of_a_target)
    streamed = [{"mode": "streaming", "targets": one, "drafters": other} for one, other in splits]
    choices = (
        {"train": {"fp8": fp8}, "topology": topology}
        for fp8 in {False, model.suits_fp8}
        for topology in (streamed if streams else [{"targets": "auto", "drafters": "auto"}])
    )
    return min(choices, key=lambda one: _gpu_hours_a_step(_planned(model, one, 1).model))


def _planned(model: Model, overlay: Overlay, steps: int) -> Plan:
    overlay = overlay | {"train": overlay["train"] | {"steps": steps, "epochs": None}}
    return Plan(overlay, replace(model, experiment=model.experiment.changed(**overlay)))


def _gpu_hours(model: Model) -> float:
    return Cost.total(model.costs()).gpu_hours


def _gpu_hours_a_step(model: Model) -> float:
    """`model` is of one step."""
    longer = replace(model, experiment=model.experiment.changed(train={"steps": 1 + MANY_STEPS}))
    return (_gpu_hours(longer) - _gpu_hours(model)) / MANY_STEPS


def _rounded(number: float) -> float:
    return float(f"{number:.2g}")
