"""Experiments that are planned and not run. They need the fixture `in_a_folder`."""

from dflash.planning.overlays import parse_config
from dflash.planning.resolve import plan_experiment


def config(**changes):
    base = {"name": "x", "dtype": "float32", "target": {"model": "model"}}
    base |= {"data": {"sources": ["a.jsonl"]}, "topology": {"gpus": 0}}
    for key, value in changes.items():
        base[key] = base.get(key, {}) | value if isinstance(value, dict) else value
    return parse_config(base)


def experiment(**changes):
    return plan_experiment(config(**changes))
