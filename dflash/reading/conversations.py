"""A conversation, in the form that chat templates expect."""

from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

Message = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # at least one is the user's
    tools: list[Any] = field(default_factory=list)
    plain: bool = False  # running text, held as one message of the user's

    def before(self, turn: int) -> "Conversation":
        return replace(self, messages=self.messages[:turn])

    def reply_places(self) -> list[int]:
        """Where the assistant speaks, or is about to."""
        turns = [(i, m["role"]) for i, m in enumerate(self.messages) if m["role"] != "system"]
        pairs = pairwise([*turns, (len(self.messages), "assistant")])
        return [i for (_, before), (i, role) in pairs if role == "assistant" != before]


def says_something(message: Message) -> bool:
    return bool(message["content"].strip() or message.keys() & {"tool_calls", "reasoning_content"})
