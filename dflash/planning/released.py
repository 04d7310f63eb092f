"""Work that the first release began keeps two settings that today's overlays and `auto` changed."""

import sys
from typing import Any

from dflash.drafter.recipe import RECIPES, choose_schedule
from dflash.planning import migrate as upgrade
from dflash.planning.experiment import Experiment
from dflash.planning.hashes import HashCache
from dflash.planning.keys import cache_keys
from dflash.planning.paths import Paths
from dflash.planning.records import newest_state

# The production overlays hold out so many conversations. They held out none, and set this rate.
OVERLAYS_HELD_OUT, OVERLAYS_RATE = 256, 1e-3


def with_its_first_rate(experiment: Experiment, hashes: HashCache) -> Experiment:
    """`auto` was the recipe's rate, at any batch."""
    config = experiment.config
    if config.train.lr != "auto":
        return experiment
    is_overlay, now = config.evaluate.held_out == OVERLAYS_HELD_OUT, choose_schedule(config).recipe
    rates = [OVERLAYS_RATE] * is_overlay
    rates += [] if config.drafter.init else [RECIPES[config.train.recipe].lr]
    for lr in (rate for rate in rates if rate != now.lr):
        earlier = _changed(experiment, train={"lr": lr})
        whole = _changed(earlier, evaluate={"held_out": 0}) if is_overlay else earlier
        if (state := newest_state(_paths(whole, hashes))) and state.design == 1:
            print(
                f"The learning rate stays {lr:g}, at which an earlier release began this run. To "
                f"train again at today's, set train.lr to {now.lr:g}.",
                file=sys.stderr,
            )
            return earlier
    return experiment


def with_what_can_be_held_out(experiment: Experiment, hashes: HashCache) -> Experiment:
    config, whole = experiment.config, _changed(experiment, evaluate={"held_out": 0})
    if not config.data.sources:
        return whole
    is_overlay = config.evaluate.held_out == OVERLAYS_HELD_OUT
    if is_overlay and upgrade.is_of_earlier_reading(_paths(whole, hashes)):
        print(
            "Nothing is held out, since an earlier release began on all of this data. To hold some "
            f"out and train again, set evaluate.held_out to any number but {OVERLAYS_HELD_OUT}.",
            file=sys.stderr,
        )
        return whole
    return experiment


def _changed(experiment: Experiment, **sections: dict[str, Any]) -> Experiment:
    return experiment.model_copy(update={"config": experiment.config.changed(**sections)})


def _paths(experiment: Experiment, hashes: HashCache) -> Paths:
    return Paths("", cache_keys(experiment, hashes), False)
