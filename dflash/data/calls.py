"""Fingerprints of a conversation's exchanges, by which calls are matched without their text.

An exchange is a reply, with the turns of users and tools that came since the reply before it. A
later call repeats it, but perhaps under another system prompt, after a shorter history, or without
its reasoning. So it has several hashes, from loose to exact.
"""

import itertools
import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import xxhash

from dflash.data.conversations import Conversation
from dflash.data.messages import Message, says_something

DISTINCTIVE = 40  # characters, from which a reply is known by its own text
DIGITS = re.compile(r"\d+")  # of a clock, in a system prompt
PACKED = struct.Struct("<6Q")


class Exchange(NamedTuple):
    """An exchange's hashes. Those of a reply are 0 if there is none to train on."""

    prompt: int  # the turns alone
    reply: int  # with those, unless it is distinctive
    exact_prompt: int  # everything that the target is given
    exact_reply: int
    asked: int  # the turns, the exchange before, and the system prompt without its digits
    said: int  # the reply if it is distinctive, or else with the turns and that system prompt


class Call(NamedTuple):
    """All that grouping needs of one example."""

    packed: bytes  # its exchanges
    is_call: bool
    session: int  # a hash of its session's name, or 0
    time: float | None
    identity: int  # equal for copies

    @property
    def exchanges(self) -> list[Exchange]:
        return list(map(Exchange._make, PACKED.iter_unpack(self.packed)))

    @classmethod
    def of(cls, conversation: Conversation, keeps: bool) -> "Call":
        """The fingerprint of a conversation. Its reasoning counts only if replies are kept."""
        packed = b"".join(PACKED.pack(*one) for _, one in exchanges(conversation, keeps))
        messages = conversation.messages if keeps else conversation.without_replies()
        text = ascii([messages, conversation.tools, conversation.variables])
        session = _hash(conversation.session) if conversation.session else 0
        identity = xxhash.xxh3_64_intdigest(text.encode())
        return cls(packed, conversation.is_call, session, conversation.time, identity)


def exchanges(conversation: Conversation, keeps: bool = False) -> Iterator[tuple[range, Exchange]]:
    """Each exchange, with the indices of its reply's messages. The last may have no reply yet."""
    messages, sampling = conversation.messages, dict(conversation.sampling)
    schema = sampling.pop("schema", "")  # it is for the last reply alone
    system = DIGITS.sub("", "".join(m["content"] for m in messages if m["role"] == "system"))
    setting = _hash(system, conversation.tools)
    exact, before = _hash(conversation.tools, conversation.variables, not keeps and sampling), 0
    replies = list(_replies(messages))
    for start, turns in zip([0, *(one.stop for one in replies)], replies, strict=False):
        given, answer = messages[start : turns.start], messages[turns.start : turns.stop]
        prompt = _hash(*(m["content"].strip() for m in given if m["role"] != "system"))
        exact = _hash(exact, *((m["role"], m["content"]) for m in given))
        if turns is replies[-1] and schema and not keeps:
            exact = _hash(exact, schema)
        text, asked = "".join(map(_visible, answer)), _hash(setting, before, prompt)
        is_distinctive = len(text) >= DISTINCTIVE
        before = _hash(text) if is_distinctive else _hash(prompt, text)
        thoughts = [(m.get("reasoning_content"), m.get("cut_off")) for m in answer if keeps]
        exact_prompt, exact = exact, _hash(exact, text, thoughts)
        if any(says_something(m) and "weight" not in m for m in answer):
            said = before if is_distinctive else _hash(setting, before)
            yield turns, Exchange(prompt, before, exact_prompt, exact, asked, said)
        else:
            yield turns, Exchange(prompt, 0, exact_prompt, 0, asked, 0)


def _replies(messages: list[Message]) -> Iterator[range]:
    """The runs of the assistant's messages, and an empty one if it is about to speak."""
    start = 0
    for is_reply, run in itertools.groupby(message["role"] == "assistant" for message in messages):
        turns = range(start, start := start + len(list(run)))
        if is_reply:
            yield turns
        elif start == len(messages):
            yield range(start, start)


def _visible(reply: Message) -> str:
    """A reply as a client sends it back: its answer and its calls, without reasoning or ids."""
    calls = (call["function"] for call in reply.get("tool_calls", []))
    return reply["content"].rpartition("</think>")[2].strip() + "".join(map(str, calls))


def _hash(*parts: Any) -> int:
    text = "\0".join(part if isinstance(part, str) else repr(part) for part in parts)
    return xxhash.xxh3_64_intdigest(text.encode(errors="replace"))
