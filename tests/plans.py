"""Experiments that are planned and not run. They need the fixture `in_a_folder`."""

from dflash.planning.engines import Engines
from dflash.planning.overlays import parse_config
from dflash.planning.resolve import plan_experiment
from dflash.target.spec import read_config, shape_of

# The defaults of 2a50516, which a name that it began keeps.
RELEASED = {
    "data": {"max_length": 3072, "max_new_tokens": 256, "schemas": False, "join_calls": False}
    | {"temperature": 0, "top_p": 1, "top_k": 0},
    "drafter": {"sliding_window": 0},
    "train": {"fp8": False},
}


def config(**changes):
    base = {"name": "x", "dtype": "float32", "target": {"model": "model"}}
    base |= {"data": {"sources": ["a.jsonl"]}, "topology": {"gpus": 0}}
    for key, value in changes.items():
        base[key] = base.get(key, {}) | value if isinstance(value, dict) else value
    return parse_config(base)


def experiment(**changes):
    return plan_experiment(config(**changes))


def as_if_validated(experiment, target_folder):
    shape = shape_of(read_config(target_folder))
    vars(experiment).update(target_folder=target_folder, target_shape=shape, engines=Engines())
    return experiment
