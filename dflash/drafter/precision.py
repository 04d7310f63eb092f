"""Whether a drafter trains in FP8. docs/performance.md gives what that gains and costs."""

from dflash.config import Config
from dflash.drafter.recipe import choose_schedule
from dflash.drafter.spec import DrafterSpec

FP8_WIDTH = 2048  # a narrower drafter's matmuls are too small a part of its step


def suits_fp8(config: Config, spec: DrafterSpec) -> bool:
    """Whether FP8 takes this drafter's sizes, and does no known harm under this recipe."""
    return spec.has_sizes_for_fp8 and not choose_schedule(config).recipe.always_rounds_the_head


def trains_in_fp8(config: Config, spec: DrafterSpec, in_bf16_on_hopper: bool) -> bool:
    """train.fp8, resolved. `auto` keeps to new drafters and to Hopper, where it was measured."""
    if config.train.fp8 != "auto":
        return config.train.fp8
    pays = in_bf16_on_hopper and spec.hidden_size >= FP8_WIDTH
    return pays and suits_fp8(config, spec) and not config.drafter.init
