"""A sweep: an experiment for each combination of the values that `sweep` lists."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

from dflash.config import Config
from dflash.errors import UserError
from dflash.planning.experiment import Experiment, Point
from dflash.planning.hashes import short_hash
from dflash.planning.overlays import known_keys, overlaid, parse_config
from dflash.planning.resolve import plan_experiment

MOST_POINTS = 256


def plan_sweep(config: Config, like: Experiment | None = None) -> list[Experiment]:
    """The experiments of a config's sweep, all on the sealed data of the one `like` them."""
    if not (axes := dict(_axes(config.sweep))):
        return []
    if (count := math.prod(map(len, axes.values()))) > MOST_POINTS:
        raise UserError(
            f"The sweep has {count:,} combinations. List values for {MOST_POINTS} at most."
        )
    base, points = config.model_dump(exclude_unset=True, exclude={"sweep"}), {}
    for chosen in itertools.product(*axes.values()):
        point = Point(sweep=config.name, values=dict(zip(axes, chosen, strict=True)))
        changes = [*map(_nested, point.values.items()), {"name": (name := _name(point))}]
        points[name] = plan_experiment(parse_config(reduce(overlaid, changes, base)), point, like)
    return list(points.values())


def _axes(listed: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    """Each setting that a sweep varies, with its values. Keys may be dotted or nested."""
    for name, values in listed.items():
        if isinstance(values, dict):
            yield from _axes(values, f"{prefix}{name}.")
        elif (key := prefix + name) not in set(known_keys()) - {"name", "sweep"}:
            raise UserError(
                f"sweep: {key} is no setting to vary. Write as in `train.lr: [1e-3, auto]`."
            )
        elif not (isinstance(values, list) and values):
            raise UserError(f"sweep: give {key} a list of values, in square brackets.")
        else:
            yield key, values


def _nested(setting: tuple[str, Any]) -> dict[str, Any]:
    key, value = setting
    for part in reversed(re.split(r"(?<!llama)\.", key)):
        value = {part: value}
    return value


def _name(point: Point) -> str:
    """The experiment name of a sweep's point.

    It does not depend on the other points, so adding a value renames nothing.
    """
    text = "-".join(f"{key.rpartition('.')[2]}-{value}" for key, value in point.values.items())
    is_plain = re.fullmatch(r"[\w.-]{1,80}", text, re.ASCII)
    return f"{point.sweep}-{text if is_plain else short_hash(point.values)}"
