"""The sampling that a logged request asked for, under the names that the usual APIs give it."""

import json
import math
from contextlib import suppress
from typing import Any, TypedDict

from dflash.data.values import is_filled, maybe_unpacked, with_numbers
from dflash.data.wrappers import as_object


class Stated(TypedDict, total=False):
    """The sampling settings that a request, a model or a config states. Any may be missing."""

    temperature: float
    top_p: float
    top_k: int  # 0 is no limit
    max_new_tokens: int
    schema: str  # the JSON schema that the reply must follow, as text


NAMES = {
    "temperature": ("temperature",),
    "top_p": ("top_p",),
    "top_k": ("top_k",),
    "max_new_tokens": (
        "max_completion_tokens",
        "max_output_tokens",
        "max_tokens",
        "max_new_tokens",
    ),
}
HOLDERS = ("extra_body", "sampling_params", "parameters", "options")  # objects that nest them
ANY_OBJECT = {"type": "object"}


def stated_sampling(example: dict[str, Any], tools: list[Any]) -> Stated:
    """The sampling of a request, or of a generation config.

    A value that no server would take counts as not stated: it is some other column's.
    """
    fields: dict[str, Any] = {}
    for holder in (*map(example.get, HOLDERS), example):
        fields |= {k: v for k, v in as_object(holder).items() if is_filled(v)}

    found = {
        key: next(value for value in values if value is not None)
        for key, names in NAMES.items()
        if (values := [_number(fields.get(name)) for name in names]) != [None] * len(names)
    }
    stated = Stated()
    if 0 <= found.get("temperature", -1) <= 2:
        stated["temperature"] = found["temperature"]
    if 0 < found.get("top_p", 0) <= 1:
        stated["top_p"] = found["top_p"]
    if "top_k" in found:
        stated["top_k"] = max(0, int(found["top_k"]))
    if found.get("max_new_tokens", 0) >= 1:
        stated["max_new_tokens"] = int(found["max_new_tokens"])
    if schema := _of_forced_tool(fields, tools) or _of_format(fields):
        stated["schema"] = json.dumps(with_numbers(schema))
    return stated


def _of_format(fields: dict[str, Any]) -> dict[str, Any]:
    """The schema of `response_format`, of the Responses API's `text`, or of vLLM's own fields."""
    stated = _object(fields.get("response_format")) or _object(
        _object(fields.get("text")).get("format")
    )
    if stated.get("type") == "json_object":
        return ANY_OBJECT
    schema = (_object(stated.get("json_schema")) or stated).get("schema")
    own = _object(fields.get("structured_outputs")).get("json") or fields.get("guided_json")
    return _object(schema) or _object(own)


def _of_forced_tool(fields: dict[str, Any], tools: list[Any]) -> dict[str, Any]:
    """The schema to which vLLM holds a forced call: one tool's arguments, or a list of calls."""
    choice = maybe_unpacked(fields.get("tool_choice") or fields.get("function_call"))
    functions = (_object(_object(tool).get("function")) for tool in tools)
    arguments = {str(one.get("name")): _object(one.get("parameters")) for one in functions}
    named = (_object(_object(choice).get("function")) or _object(choice)).get("name")
    if isinstance(named, str) and named in arguments:
        return arguments[named] or ANY_OBJECT
    if not arguments or _object(choice).get("type", choice) not in ("required", "any"):
        return {}

    calls = [
        {
            "type": "object",
            "properties": {"name": {"enum": [name]}, "parameters": own or ANY_OBJECT},
            "required": ["name", "parameters"],
        }
        for name, own in arguments.items()
    ]
    shared = {k: v for own in arguments.values() for k, v in _object(own.get("$defs")).items()}
    definitions = {"$defs": shared} if shared else {}  # references start from the root
    return {"type": "array", "minItems": 1, "items": {"anyOf": calls}, **definitions}


def _number(cell: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(cell, bool) and math.isfinite(number := float(cell)):
            return number
    return None


def _object(cell: Any) -> dict[str, Any]:
    """The object in a cell. Unlike a request's, a schema's keys stay as they are."""
    return value if isinstance(value := maybe_unpacked(cell), dict) else {}
