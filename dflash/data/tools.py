"""Converting tools and their calls from each API's form to OpenAI's, which chat templates take."""

import ast
import json
import re
from typing import Any

from dflash.data.values import Unusable, literal, maybe_unpacked, to_text, unpacked, with_numbers

ARGUMENTS = ("arguments", "args", "input", "parameters", "kwargs")  # of a call
PYTHON_CALL = re.compile(r"\s*\[?[\w.]+\(")


def to_tools(cell: Any) -> list[Any]:
    tools = []
    for tool in _objects(cell):
        function = {
            "parameters" if key == "input_schema" else key: value
            for key, value in _function(tool).items()
            if key not in ("type", "cache_control")
        }
        if "parameters" in function:
            function["parameters"] = with_numbers(unpacked(function["parameters"]))
        tools.append({"type": "function", "function": function})
    return tools


def to_calls(cell: Any) -> list[dict[str, Any]]:
    if isinstance(cell, str) and PYTHON_CALL.match(cell):
        cell = _python_calls(cell)
    return [_call(call) for call in _objects(cell)]


def are_calls(cell: Any, tools: list[Any]) -> bool:
    """Whether a response is a list of calls to `tools`."""
    calls, names = maybe_unpacked(cell), [tool["function"]["name"] for tool in tools]
    return (
        isinstance(calls, list)
        and bool(calls)
        and all(
            isinstance(call, dict) and call.get("name") in names and "arguments" in call
            for call in calls
        )
    )


def with_call_ids(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Fill in, in place, the missing ids of tool calls and of their results.

    Some templates insist on ids of nine characters, and on results that name their call.
    """
    waiting: list[dict[str, Any]] = []
    for number, message in enumerate(messages):
        if "tool_calls" in message:
            waiting = list(message["tool_calls"])
            for index, call in enumerate(waiting):
                call["id"] = str(call["id"] or f"c{number:04d}{index:04d}")
        elif message["role"] == "tool" and waiting:
            message.setdefault("tool_call_id", waiting.pop(0)["id"])
    return messages


def is_padded(schema: Any) -> bool:
    """Whether a tool has a null that JSON Schema does not allow, as Arrow leaves them."""
    if isinstance(schema, dict):
        return any(is_padded(v) for k, v in schema.items() if k not in ("default", "const", "enum"))
    return any(map(is_padded, schema)) if isinstance(schema, list) else schema is None


def _call(call: dict[str, Any]) -> dict[str, Any]:
    function = _function(call)
    given = next((function[key] for key in ARGUMENTS if key in function), None)
    if given is None and (others := [k for k, one in function.items() if isinstance(one, dict)]):
        raise Unusable("a call's arguments cannot be found", f"rename {others[0]} to `arguments`")
    named = {"name": function["name"], "arguments": with_numbers(unpacked(given)) or {}}
    return {"id": call.get("call_id") or call.get("id"), "type": "function", "function": named}


def _python_calls(text: str) -> list[dict[str, Any]]:
    """Parse tool calls in Python syntax, as in `tide(port="Brest")`: one per line, or a list."""

    def read(module: Any) -> list[dict[str, Any]]:
        calls = [call for line in module.body for call in getattr(line.value, "elts", [line.value])]
        if any(call.args for call in calls):
            raise ValueError
        return [
            {
                "name": ast.unparse(call.func),
                "arguments": {word.arg: ast.literal_eval(word.value) for word in call.keywords},
            }
            for call in calls
        ]

    if (calls := literal(text, read, "exec")) is None:
        raise Unusable("a call cannot be read", "give it as JSON, with `name` and `arguments`")
    return calls


def _objects(cell: Any) -> list[dict[str, Any]]:
    """The tools or calls in a cell, as a list.

    It may hold one or many, each perhaps as JSON text.
    """
    if not (found := unpacked(cell)):
        return []
    objects = [with_numbers(unpacked(x)) for x in (found if isinstance(found, list) else [found])]
    if not all(isinstance(x, dict) and isinstance(_function(x).get("name"), str) for x in objects):
        raise Unusable("a tool or a call has no name")
    to_text(json.dumps(objects, ensure_ascii=False))
    return objects


def _function(wrapper: dict[str, Any]) -> dict[str, Any]:
    return wrapper["function"] if isinstance(wrapper.get("function"), dict) else wrapper
