"""Reading config files, and saying what is wrong in them."""

import difflib
from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from dflash.config import Config
from dflash.errors import UserError
from dflash.planning.defaults import with_shipped_settings
from dflash.system.secrets import hide

MOST_VALUES = 100_000


def parse_config(settings: Mapping[str, Any]) -> Config:
    try:
        return Config.model_validate(hide(settings))
    except ValidationError as error:
        problems: dict[str, list[str]] = {}
        for problem in error.errors():
            key, advice = _explain(problem)
            problems.setdefault(key, []).append(advice)
        lines = [f"  {key}: {'; or '.join(advice)}" for key, advice in problems.items()]
        heading = "The config is not valid (config/README.md describes every key):"
        raise UserError("\n".join([heading, *lines])) from None


def read_config(paths: Sequence[Path]) -> Config:
    """Stack YAML files as Snakemake does: later ones win, key by key."""
    overlays = list(map(read_overlay, paths))
    config = parse_config(reduce(overlaid, overlays, {}))
    return with_shipped_settings(config, [*zip(paths, overlays, strict=True)])


def read_overlay(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:  # so that an error names it
            overlay = yaml.load(file, _NoRepeats) or {}
    except (OSError, ValueError, yaml.YAMLError, RecursionError) as error:
        raise UserError(f"Cannot read the config {path}: {error}") from None
    if not isinstance(overlay, dict):
        raise UserError(f"{path} must hold lines of `key: value`, as config/config.yaml does.")
    return overlay


class _NoRepeats(yaml.SafeLoader):
    """A YAML loader that refuses repeated keys.

    YAML readers let a second `train:` silently replace the first.
    """

    def construct_document(self, node: yaml.Node) -> Any:
        """Build the document, unless it expands to too many values.

        Aliases of aliases can make a few lines stand for a billion values.
        """
        waiting = [node]
        for _ in range(MOST_VALUES):
            if not waiting:
                return super().construct_document(node)
            if isinstance(inner := waiting.pop(), yaml.MappingNode):
                waiting += [value for _, value in inner.value]
            elif isinstance(inner, yaml.SequenceNode):
                waiting += inner.value
            if len(waiting) > MOST_VALUES:
                break
        raise yaml.YAMLError(f"it has over {MOST_VALUES:,} values. Use a pattern for many files.")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen:
                line = key.start_mark.line + 1
                raise yaml.YAMLError(f"{name} is set again on line {line}. Join the two.")
            seen.add(name)
        return super().construct_mapping(node, deep)


def overlaid(base: Any, overlay: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(overlay, dict)):
        return overlay
    return base | {key: overlaid(base.get(key), value) for key, value in overlay.items()}


def known_keys(section: Any = Config) -> list[str]:
    keys = []
    for own, field in section.model_fields.items():
        name, nested = field.alias or own, hasattr(field.annotation, "model_fields")
        keys += [f"{name}.{key}" for key in known_keys(field.annotation)] if nested else [name]
    return keys


def _explain(problem: Mapping[str, Any]) -> tuple[str, str]:
    """The dotted key of a validation problem, and what to do about it."""
    parts = [str(part) for part in problem["loc"]]
    prefixes = [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
    key = next((one for one in prefixes if one in known_keys()), ".".join(parts))
    if "HubData" in parts:
        return key, "a data set has the keys hub, and split, subset and revision if needed"
    if problem["type"] == "extra_forbidden":
        misplaced = [
            known for known in known_keys() if known.endswith(f".{parts[-1].strip().lower()}")
        ]
        sections = {known.rpartition(".")[0] for known in known_keys()}
        candidates = misplaced or [*known_keys(), *sections]
        nearest = difflib.get_close_matches(key.lower(), candidates, n=1, cutoff=0)[0]
        return key, f"unknown key; the nearest known one is {nearest}"
    if problem["type"] == "value_error":
        return key or "config", str(problem["ctx"]["error"])
    if problem["type"] == "missing":
        return key, "must be set"
    return key, f"{problem['msg'].replace('Input should', 'should')}, not {problem['input']!r}"
