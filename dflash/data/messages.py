"""Converting turns, as OpenAI, Anthropic and the usual data sets write them, to chat messages.

A message has `role` and `content`. The assistant's may also have `reasoning_content`, `tool_calls`,
`weight: 0` if it is context alone, and `cut_off` if it ran out of tokens.
"""

import json
from collections.abc import Mapping
from typing import Any

from dflash.data.columns import COLUMNS, TURN_KEYS, Cells, Columns
from dflash.data.tools import to_calls
from dflash.data.values import MAX_TURNS, Unusable, is_filled, plain_name, to_text, with_numbers

Message = dict[str, Any]

ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(
        ["assistant", "assistant_final", "gpt", "chatgpt", "model", "bot", "ai"], "assistant"
    ),
    **dict.fromkeys(["tool", "function", "observation", "ipython", "environment"], "tool"),
    **dict.fromkeys(["tool_response", "tool_result", "function_response"], "tool"),
    # Turns that are only a part of the assistant's.
    **dict.fromkeys(["function_call", "tool_call"], "call"),
    **dict.fromkeys(["assistant_analysis", "analysis", "reasoning", "thinking"], "reasoning"),
    "assistant_reasoning_effort": "effort",
}
ITEMS = ("reasoning", "function_call", "function_call_output")  # of the Responses API, with no role
THOUGHT_PARTS = ("thinking", "reasoning", "redacted_thinking")
NESTED = ("data", "kwargs", "additional_kwargs", "author")  # in the order in which they nest
PART = "part"  # marks a message that is to be joined with its neighbours of the same role


class MessageParser:
    def __init__(self, columns: Columns, roles: Mapping[str, str]) -> None:
        self.columns = columns
        self.roles = ROLES | {plain_name(name): role for name, role in roles.items()}

    def messages(self, turns: list[Any]) -> list[Message]:
        if len(turns) > MAX_TURNS:
            raise Unusable("too many turns", f"over {MAX_TURNS:,}")
        messages: list[Message] = []
        joinable = False
        for message in (message for turn in turns for message in self._turn(turn)):
            is_part = message.pop(PART, False)
            if messages and (is_part or joinable) and _continues(messages[-1], message):
                message = _joined(messages.pop(), message)
            messages.append(message)
            joinable = is_part
        return messages

    def _turn(self, raw: Any) -> list[Message]:
        if not isinstance(raw, dict):
            raise Unusable("a turn is not a JSON object")
        turn = _flattened(raw)
        name, content = self.columns.cell(turn, "role"), self.columns.cell(turn, "content")
        if name is None and turn.get("type") in ITEMS:
            return [_item(turn)]
        if name is None and plain_name(turn.get("type")) in self.roles:
            name = turn.get("type")
        if isinstance(content, dict) and isinstance(parts := content.get("parts"), list):
            content = [{"text": part} if isinstance(part, str) else part for part in parts]
        match role := self.roles.get(plain_name(name)):
            case None:
                advice = (
                    "map it in data.roles" if name else "name its key in data.columns, as `role`"
                )
                raise Unusable("unknown role", f"{str(name)[:50]!r}; {advice}")
            case "none":
                return []
            case "call":
                return [assistant("", None, to_calls(content)) | {PART: True}]
            case "reasoning":
                return [assistant("", to_text(content)) | {PART: True}]
        calls = turn.get("tool_calls") or turn.get("function_call") or turn.get("function_calls")
        if not calls and content is None and (others := self._strange_keys(turn)):
            advice = "name its key in data.columns, as `content`"
            raise Unusable("a turn has no content", f"found {', '.join(others)}; {advice}")
        if role == "assistant":
            return [self._reply(turn, content, calls)]
        if role == "tool":
            return [_result(content, turn.get("tool_call_id"), turn.get("name"))]
        results, content = _take(content, ("tool_result",))
        messages = [_result(part.get("content"), part.get("tool_use_id")) for part in results]
        said = [{"role": role, "content": to_text(content)}]
        return messages + (said if content or not results else [])

    def _reply(self, turn: Cells, content: Any, calls: Any) -> Message:
        thoughts, content = _take(content, THOUGHT_PARTS)
        uses, content = _take(content, ("tool_use",))
        reasoning = self.columns.cell(turn, "reasoning") or "\n".join(
            to_text(part.get("thinking") or part.get("text")) for part in thoughts
        )
        text = to_text(content) or to_text(turn.get("refusal"))
        if turn.get("channel") == "analysis" and not calls:
            return assistant("", text) | {PART: True}
        message = assistant(text, to_text(reasoning), to_calls(calls or uses))
        if str(turn.get("weight")) in ("0", "0.0") or turn.get("loss") is False:
            message["weight"] = 0
        return message

    def _strange_keys(self, turn: Cells) -> list[str]:
        """The keys that might hold a turn's text, if it has none of the known ones."""
        own = self.columns.own
        if turn.values.keys() & {*TURN_KEYS["content"], *COLUMNS["reasoning"], own.get("content")}:
            return []
        return sorted(turn.values.keys() - {*TURN_KEYS["role"], own.get("role")})


def assistant(content: str, reasoning: str | None = None, calls: Any = None) -> Message:
    message: Message = {"role": "assistant", "content": content}
    if reasoning and reasoning.strip():
        message["reasoning_content"] = reasoning
    return message | ({"tool_calls": calls} if calls else {})


def says_something(message: Message) -> bool:
    return bool(message["content"].strip() or message.keys() & {"tool_calls", "reasoning_content"})


def are_turns(cell: Any) -> bool:
    return isinstance(cell, list) and all(
        isinstance(turn, dict) and ("role" in map(plain_name, turn) or turn.get("type") in ITEMS)
        for turn in cell
    )


def _flattened(raw: dict[Any, Any]) -> Cells:
    """A turn's fields, with those that frameworks nest in it. Its own win, if they are filled."""
    turn = Cells.of(raw)
    for name in NESTED:
        if isinstance(inner := turn.values.get(name), dict):
            del turn.values[name]
            for key, value in Cells.of(inner).values.items():
                is_generic = key == "type" and turn.values.get(key) == "constructor"
                if is_generic or not is_filled(turn.values.get(key)):
                    turn.values[key] = value
    return turn


def _item(item: Cells) -> Message:
    if item.get("type") == "function_call_output":
        return _result(item.get("output"), item.get("call_id"))
    if item.get("type") == "function_call":
        return assistant("", None, to_calls(item.values)) | {PART: True}
    return assistant("", to_text(item.get("content") or item.get("summary"))) | {PART: True}


def _result(content: Any, call_id: Any, name: Any = None) -> Message:
    parts = isinstance(content, list) and all(isinstance(p, dict) and "type" in p for p in content)
    if isinstance(content, dict | list) and not parts:
        content = json.dumps(with_numbers(content), ensure_ascii=False)
    named = {key: to_text(one) for key, one in (("tool_call_id", call_id), ("name", name)) if one}
    return {"role": "tool", "content": to_text(content)} | named


def _take(content: Any, types: tuple[str, ...]) -> tuple[list[dict[str, Any]], Any]:
    """Split a message's content into its parts of these `types`, and the rest."""
    if not isinstance(content, list):
        return [], content
    taken = [isinstance(part, dict) and part.get("type") in types for part in content]
    pairs = list(zip(content, taken, strict=True))
    return [part for part, hit in pairs if hit], [part for part, hit in pairs if not hit]


def _continues(before: Message, message: Message) -> bool:
    """Whether `message` is a further part of the assistant's reply `before`.

    A reply is its reasoning, its answer and its calls, in that order.
    """
    if not before["role"] == message["role"] == "assistant":
        return False
    only_calls = not message["content"] and "reasoning_content" not in message
    return only_calls or not (before["content"] or "tool_calls" in before)


def _joined(before: Message, message: Message) -> Message:
    reasoning = "\n".join(filter(None, (m.get("reasoning_content") for m in (before, message))))
    calls = [*before.get("tool_calls", []), *message.get("tool_calls", [])]
    return before | message | assistant(before["content"] + message["content"], reasoning, calls)
