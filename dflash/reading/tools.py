"""Tools and calls, from the forms that data sets use to the one that templates expect."""

import json
from typing import Any

from dflash.reading.conversations import Message
from dflash.reading.values import Unusable, to_text, unpacked, with_numbers


def to_tools(cell: Any) -> list[Any]:
    functions = [dict(_function(tool)) for tool in _objects(cell)]
    for function in functions:
        function.pop("type", None)
        if "parameters" in function:
            function["parameters"] = with_numbers(unpacked(function["parameters"]))
    return [{"type": "function", "function": function} for function in functions]


def to_calls(cell: Any) -> list[dict[str, Any]]:
    return [_call(call) for call in _objects(cell)]


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Some templates insist on ids of nine characters, and on results that name their call."""
    waiting: list[dict[str, Any]] = []
    for number, message in enumerate(messages):
        if "tool_calls" in message:
            waiting = list(message["tool_calls"])
            for index, call in enumerate(waiting):
                call["id"] = str(call["id"] or f"c{number:04d}{index:04d}")
        elif message["role"] == "tool" and waiting:
            message.setdefault("tool_call_id", waiting.pop(0)["id"])
    return messages


def _call(call: dict[str, Any]) -> dict[str, Any]:
    function = _function(call)
    arguments = with_numbers(unpacked(function.get("arguments"))) or {}
    named = {"name": function["name"], "arguments": arguments}
    return {"id": call.get("id"), "type": "function", "function": named}


def _objects(cell: Any) -> list[dict[str, Any]]:
    """Tools or calls: one or many, each perhaps as JSON text."""
    found = unpacked(cell) or []
    objects = [with_numbers(unpacked(x)) for x in (found if isinstance(found, list) else [found])]
    if not all(isinstance(x, dict) and isinstance(_function(x).get("name"), str) for x in objects):
        raise Unusable("a tool or a call has no name")
    to_text(json.dumps(objects, ensure_ascii=False))
    return objects


def _function(wrapper: dict[str, Any]) -> dict[str, Any]:
    return wrapper["function"] if isinstance(wrapper.get("function"), dict) else wrapper
