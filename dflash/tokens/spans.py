"""Rendering a reply from the data as the target would have written it after the server's prompt.

That text is the reply's span: its reasoning, its markers, its answer or calls, and its stop token.
A template is made to show replies that are over, and often writes them otherwise. So its own text
is taken only if that passes the check. If not, the span is put together from what the template does
with made-up turns.
"""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from dflash.data.conversations import Conversation
from dflash.data.messages import Message, assistant
from dflash.data.values import Unusable
from dflash.tokens.template import Template
from dflash.tokens.thoughts import Inline, State, Thought, find_inline, turn_text

UNTHOUGHT = "reasoning that the target would not write"


def reply_span(
    template: Template, asked: Conversation, prompt: str, turn: Message, left_out: Counter[str]
) -> str:
    """The text that the target would have written for a reply, through its stop token.

    `prompt` is the text of `asked`, and `turn` its reply.
    """
    thought = template.thought
    state = thought.state(prompt) if thought else "none"
    field, found = turn.get("reasoning_content", ""), find_inline(turn["content"], thought)
    if found and (field or find_inline(found.answer, thought)):
        raise Unusable("two thoughts in one reply")
    inline = found or Inline(field.strip("\n"), "", turn["content"])
    bare = assistant(_without_stop(template, inline.answer), None, turn.get("tool_calls"))
    if template.stop_pattern.search("\n".join([inline.reasoning, *_pieces(bare)])):
        raise Unusable("a stop token inside a reply", "the target would have ended there")

    def checked(text: str, reasoning: str) -> str:
        span = _to_the_stop(template, text, bare)
        _check(span, bare, thought, state, reasoning)
        if not turn.get("cut_off"):
            return span
        if not (answer := bare["content"].strip()) or answer not in span or "tool_calls" in turn:
            raise Unusable(
                "cut off in a thought or a call", "its log says that it ran out of tokens"
            )
        return span[: span.rfind(answer) + len(answer)]

    answered = replace(asked, messages=[*asked.messages, bare if state == "closed" else turn])
    text, reasoning = template.render(answered, open_reply=False), inline.reasoning
    own = text[len(prompt) :] if text.startswith(prompt) else None
    thinks = state == "open" or (state == "none" and template.may_think(asked))
    if reasoning.strip() and not (thought and thinks) and not _shows(own or "", reasoning):
        left_out[UNTHOUGHT] += 1
        reasoning = ""
    if own is not None:
        with suppress(Unusable):
            return checked(own, reasoning)
    body = turn_text(partial(template.sample, like=asked), bare)
    if thought and (reasoning.strip() or state != "none"):
        opening = thought.opening if state == "none" else ""
        lead = (
            "" if state == "closed" else opening + reasoning + (inline.closing or thought.closing)
        )
        body = lead + thought.without_empty(body)
    return checked(body, reasoning)


def _without_stop(template: Template, answer: str) -> str:
    """An answer without its trailing stop token, which some logs keep."""
    stop = template.stop_pattern.search(answer)
    return answer[: stop.start()] if stop and not answer[stop.end() :].strip() else answer


def _to_the_stop(template: Template, text: str, turn: Message) -> str:
    if stop := template.stop_pattern.search(text):
        return text[: stop.end()]
    return text + template.late_stops["tool_calls" in turn]


def _check(span: str, turn: Message, thought: Thought | None, state: State, reasoning: str) -> None:
    answer = span
    if thought:
        opens = span.lstrip().startswith(thought.start)
        if state == "open" or opens:
            inside, end, answer = span.partition(thought.end)
            if not end:
                raise Unusable("a thought is not closed")
            if (opens and state != "none") or answer.lstrip().startswith(thought.start):
                raise Unusable("two thoughts in one reply")
            if not _shows(inside, reasoning):
                raise Unusable("the template loses a part of the reply", "its reasoning")
        elif reasoning.strip() and not (thought.start in span and _shows(span, reasoning)):
            raise Unusable("the template loses a part of the reply", "its reasoning")
    # Text beside a call may stand where reasoning does.
    shown = span if "tool_calls" in turn else answer
    names = Counter(call["function"]["name"] for call in turn.get("tool_calls", []))
    lost = [name for name, count in names.items() if shown.count(name) < count]
    if lost := lost or [piece for piece in _pieces(turn) if not _shows(shown, piece)]:
        raise Unusable("the template loses a part of the reply", repr(lost[0][:60]))


def _pieces(turn: Message) -> list[str]:
    calls = turn.get("tool_calls", [])
    return [turn["content"], *(t for call in calls for t in _texts(call["function"]["arguments"]))]


def _texts(value: Any) -> Iterator[str]:
    """The keys and strings of a call's arguments. Templates spell other values as they like."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _texts(inner)


def _shows(text: str, piece: str) -> bool:
    """Whether rendered `text` contains `piece`.

    A template may trim a piece, or escape it. Its words must then still be there, in order.
    """
    if piece.strip() in text:
        return True
    at, words = 0, re.findall(r"\w+", piece)
    for word in words:
        if (at := text.find(word, at)) < 0:
            return False
        at += len(word)
    return bool(words) or "\\" in text
