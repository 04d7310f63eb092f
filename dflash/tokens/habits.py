"""How a chat template shows tools and ends turns, found by giving it made-up conversations."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dflash.data.conversations import Conversation
from dflash.data.messages import Message, assistant
from dflash.data.values import Unusable
from dflash.tokens.thoughts import ANSWER, CALL, MARK, MARKER, QUESTION, Sample, Thought, turn_text

SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}}
TOOL = {
    "type": "function",
    "function": {"name": "f", "description": f"{MARK}tool", "parameters": SCHEMA},
}
RESULT = {"role": "tool", "content": f"{MARK}result", "tool_call_id": CALL["id"]}
ASKED = {"role": "user", "content": QUESTION}


@dataclass
class ToolSupport:
    # From messages, tools and whether arguments are text, to the prompt. Empty if it is refused.
    render: Callable[[list[Message], list[Any], bool], str]

    def wants_text(self, conversation: Conversation) -> bool:
        """Whether this conversation's calls must have their arguments as text.

        Raises if the template would leave out any of its tools or calls.
        """
        calls = [
            len(m.get("tool_calls", ()))
            for m in conversation.messages
            if m["role"] == "tool" or "tool_calls" in m
        ]
        if (calls and self._arguments is None) or (conversation.tools and not self._lists_tools):
            raise Unusable("uses tools", "the target's chat template would leave them out")
        if max(calls, default=0) > 1 and not self._shows_parallel_calls:
            raise Unusable("parallel calls", "the target's chat template shows only one in a turn")
        return bool(calls) and self._arguments == "text"

    @cached_property
    def _arguments(self) -> str | None:
        """The form in which the template takes a call's arguments, or None if it ignores calls."""
        for form in ("object", "text"):
            text = self.render([ASKED, assistant("", None, [CALL]), RESULT], [TOOL], form == "text")
            printed = str(CALL["function"]["arguments"]) in text  # as a Python object
            if f"{MARK}call" in text and f"{MARK}result" in text and not printed:
                return form
        return None

    @cached_property
    def _lists_tools(self) -> bool:
        return f"{MARK}tool" in self.render([ASKED], [TOOL], False)

    @cached_property
    def _shows_parallel_calls(self) -> bool:
        second = {"id": "c00000001", "function": {"name": "f", "arguments": {"a": f"{MARK}more"}}}
        turns = [ASKED, assistant("", None, [CALL, CALL | second]), RESULT]
        turns.append(RESULT | {"tool_call_id": second["id"]})
        text = self.render(turns, [TOOL], self._arguments == "text")
        return f"{MARK}call" in text and f"{MARK}more" in text


def late_stops(sample: Sample, stops: re.Pattern[str]) -> tuple[str, str]:
    found = []
    for turn, following in ((assistant(ANSWER), ASKED), (assistant("", None, [CALL]), RESULT)):
        alone, followed = sample([turn]), sample([turn, following])
        ending = alone[alone.rfind(MARK) :]
        rest = followed[followed.rfind(ending) + len(ending) :] if ending in followed else ""
        stop = stops.match(rest, len(rest) - len(rest.lstrip()))
        found.append(rest[: stop.end()] if stop else "")
    return found[0], found[1]


def call_opening(sample: Sample, thought: Thought | None) -> str:
    name = f"{MARK}name"
    call = CALL | {"function": CALL["function"] | {"name": name}}
    text, answer = (turn_text(sample, t) for t in (assistant("", None, [call]), assistant(ANSWER)))
    before, found, _ = (thought.without_empty(text) if thought else text).partition(name)
    markers = [marker for marker in MARKER.findall(before) if marker not in answer]
    opening = markers[0] if markers else before.strip()
    return opening if found and len(opening) > 3 else ""
