"""From an example, in any of the usual layouts, to the conversation that chat templates expect."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from dflash.data.values import MAX_TURNS, Unusable, plain_name, to_text, unpacked, with_numbers

Message = dict[str, Any]


COLUMNS = {  # what a column holds, and the names that it goes by
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "question", "instruction"),
    "input": ("input", "context"),
    "response": ("response", "answer", "output", "completion"),
    "reasoning": ("reasoning_content", "reasoning", "thinking"),
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "text": ("text",),
    "turns": ("turns",),
    "history": ("history",),
}
TURN_KEYS = {"role": ("role", "from"), "content": ("content", "value", "text")}
ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython"], "tool"),
}
MEDIA = ("image", "images", "video", "videos", "audio", "audios")
MAP_ADVICE = "name yours in data.columns, as in `columns: {prompt: NAME, response: NAME}`"


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # at least one is the user's
    tools: list[Any] = field(default_factory=list)
    plain: bool = False  # running text, held as one message of the user's

    def before(self, turn: int) -> "Conversation":
        return replace(self, messages=self.messages[:turn])

    def reply_turns(self) -> list[int]:
        """The indices of the messages where the assistant speaks, or is about to."""
        turns = [(i, m["role"]) for i, m in enumerate(self.messages) if m["role"] != "system"]
        pairs = pairwise([*turns, (len(self.messages), "assistant")])
        return [i for (_, before), (i, role) in pairs if role == "assistant" != before]


def says_something(message: Message) -> bool:
    return bool(message["content"].strip() or message.keys() & {"tool_calls", "reasoning_content"})


class ConversationParser:
    """Knows the usual names of columns and roles, and the user's own."""

    def __init__(self, columns: Mapping[Any, str], roles: Mapping[str, str]) -> None:
        self.own = {kind: plain_name(name) for kind, name in columns.items()}
        self.roles = ROLES | {plain_name(name): role for name, role in roles.items()}
        self.names = {name for names in COLUMNS.values() for name in names} | {*self.own.values()}
        taken = {name for kind, name in self.own.items() if kind in COLUMNS}
        free = {kind: [name for name in COLUMNS[kind] if name not in taken] for kind in COLUMNS}
        self.usual = free | {kind: list(names) for kind, names in TURN_KEYS.items()}

    def conversation(self, example: Any) -> Conversation:
        if isinstance(example, str):  # a prompt alone, or an example that was encoded twice
            example = (
                unpacked(example) if example.lstrip().startswith('{"') else {"prompt": example}
            )
        example = {"messages": example} if isinstance(example, list) else example
        if not isinstance(example, dict):
            raise Unusable("not a JSON object")
        example = _by_plain_names(example)
        if any(_filled(example.get(name)) and example[name] != "[]" for name in MEDIA):
            raise Unusable("image or other media")
        turns, plain = self._turns(example)
        if len(turns) > MAX_TURNS:
            raise Unusable("too many turns", f"over {MAX_TURNS:,}")
        messages = [self._message(turn) for turn in turns]
        first = next((i for i, turn in enumerate(messages) if turn["role"] == "user"), None)
        if first is None or not messages[first]["content"].strip():
            raise Unusable("empty")
        # A greeting before the user has spoken is not a reply, and many templates refuse it.
        opening = [m for m in messages[:first] if m["role"] == "system" and says_something(m)]
        if not opening and (system := to_text(self._cell(example, "system"))).strip():
            opening = [{"role": "system", "content": system}]
        messages = with_call_ids(opening + messages[first:])
        return Conversation(messages, to_tools(self._cell(example, "tools")), plain)

    def _cell(self, example: dict[str, Any], kind: str) -> Any:
        if self.own.get(kind) in example:
            return example[self.own[kind]]
        names = [name for name in self.usual[kind] if _filled(example.get(name))]
        if len(names) > 1 and any(example[name] != example[names[0]] for name in names):
            choice = f"choose one with `columns: {{{kind}: {names[0]}}}` under data"
            raise Unusable("ambiguous columns", f"{' and '.join(names)} differ; {choice}")
        return example[names[0]] if names else None

    def _turns(self, example: dict[str, Any]) -> tuple[list[Any], bool]:
        """The turns, and whether they are plain text. Columns that the user named come first."""
        chosen = [kind for kind in ("messages", "prompt", "text") if self.own.get(kind) in example]
        for kind in chosen or ("messages", "turns", "prompt", "input", "text"):
            if not _filled(cell := self._cell(example, kind)):
                continue
            if kind == "text":
                return [{"role": "user", "content": cell}], True
            if kind in ("messages", "turns"):
                return _listed(unpacked(cell), questions=kind == "turns"), False
            extra = None if kind == "input" else self._cell(example, "input")
            return _earlier(self._cell(example, "history")) + self._exchange(
                example, cell, extra
            ), False
        kinds = ("messages", "turns", "prompt", "text")
        if chosen or example.keys() & {name for kind in kinds for name in self.usual[kind]}:
            raise Unusable("empty")
        raise Unusable(
            "no known column", f"found {', '.join(example)[:300] or 'none'}; {MAP_ADVICE}"
        )

    def _exchange(self, example: dict[str, Any], prompt: Any, extra: Any) -> list[Any]:
        """A prompt and a response, each of which may itself be a list of messages."""
        if _filled(extra):  # Alpaca's
            prompt = f"{to_text(prompt)}\n\n{to_text(extra)}"
        turns = _as_messages(prompt) or [{"role": "user", "content": prompt}]
        response, reasoning = self._cell(example, "response"), self._cell(example, "reasoning")
        if _filled(response):
            reply = {"role": "assistant", "content": response, "reasoning": reasoning}
            turns += _as_messages(response) or [reply]
        return turns

    def _message(self, turn: Any) -> Message:
        if not isinstance(turn, dict):
            raise Unusable("a turn is not a JSON object")
        turn = _by_plain_names(turn)
        name, content = self._cell(turn, "role"), self._cell(turn, "content")
        if (role := self.roles.get(plain_name(name))) is None:
            advice = "map it in data.roles" if name else "name its key in data.columns, as `role`"
            raise Unusable("unknown role", f"{str(name)[:50]!r}; {advice}")
        calls = turn.get("tool_calls") or turn.get("function_call")
        if plain_name(name) == "function_call":  # ShareGPT's
            calls, content = content, ""
        if not calls and (others := self._strange_keys(turn)):
            advice = "name its key in data.columns, as `content`"
            raise Unusable("a turn has no content", f"found {', '.join(others)}; {advice}")
        if role == "tool" and isinstance(content, dict | list) and not _are_parts(content):
            content = json.dumps(with_numbers(content), ensure_ascii=False)
        message: Message = {"role": role, "content": to_text(content)}
        if role == "assistant" and (reasoning := to_text(self._cell(turn, "reasoning"))).strip():
            message["reasoning_content"] = reasoning
        if role == "assistant" and (calls := to_calls(calls)):
            message["tool_calls"] = calls
        if role == "tool":
            message |= {
                key: to_text(turn[key]) for key in ("tool_call_id", "name") if turn.get(key)
            }
        return message

    def _strange_keys(self, turn: dict[str, Any]) -> list[str]:
        """If a turn has none of the keys that hold text, those that might."""
        if turn.keys() & {*self.usual["content"], *COLUMNS["reasoning"], self.own.get("content")}:
            return []
        return sorted(turn.keys() - {*TURN_KEYS["role"], self.own.get("role")})


def _by_plain_names(example: dict[Any, Any]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for key, value in example.items():
        if _filled(named.get(name := plain_name(key))):
            if name and _filled(value) and value != named[name]:
                raise Unusable("ambiguous columns", f"two are named {name}; rename one")
        else:
            named[name] = value
    return named


def _filled(cell: Any) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else cell not in (None, [], {})


def _listed(turns: Any, questions: bool) -> list[Any]:
    if isinstance(turns, dict) and turns and all(isinstance(v, list) for v in turns.values()):
        columns = zip(*turns.values(), strict=False)  # as datasets stores a sequence of objects
        return [dict(zip(turns, values, strict=True)) for values in columns]
    if not isinstance(turns, list):
        raise Unusable("messages are not a list")
    if questions and all(isinstance(turn, str) for turn in turns):  # MT-Bench's, without replies
        pairs = ([{"role": "user", "content": turn}, {"role": "assistant"}] for turn in turns)
        return [message for pair in pairs for message in pair][:-1]
    return turns


def _earlier(history: Any) -> list[Any]:
    """The turns of Alpaca's `history`."""
    pairs = unpacked(history) or []
    if not isinstance(pairs, list) or any(not isinstance(p, list) or len(p) != 2 for p in pairs):
        raise Unusable("history is not a list of pairs")
    turns = (zip(("user", "assistant"), pair, strict=True) for pair in pairs)
    return [{"role": role, "content": text} for pair in turns for role, text in pair]


def _as_messages(cell: Any) -> list[Any] | None:
    """The cell as a list of messages, if that is what it holds."""
    if isinstance(cell, str) and cell.startswith("[") and "role" in cell.lower():
        try:
            cell = unpacked(cell)
        except Unusable:
            return None
    listed = isinstance(cell, list) and all(isinstance(turn, dict) for turn in cell)
    return cell if listed and all("role" in map(plain_name, turn) for turn in cell) else None


def _are_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(p, dict) and "type" in p for p in content)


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
