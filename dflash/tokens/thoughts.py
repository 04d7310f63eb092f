"""How a target writes its reasoning, learned from what its template does with made-up turns."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from dflash.data.messages import Message, assistant
from dflash.data.values import Unusable

MARK = "TEXTGOESHERE"
QUESTION, REASONING, ANSWER = (f"{MARK}{part}" for part in ("question", "reasoning", "answer"))
CALL: dict[str, Any] = {
    "id": "c00000000",
    "type": "function",
    "function": {"name": "f", "arguments": {"a": f"{MARK}call"}},
}
MARKER = re.compile(r"<[^<>\s'\"]{1,40}>|\[/?[A-Z_]{2,40}\]")
USUAL = "<think>", "</think>"  # in data, whichever model wrote it
# What is usually written after these markers, for templates that do not tell.
AFTER_MARKER = {"<think>": "\n", "<|channel>": "thought\n"}

# The text that follows a made-up question: the prompt's end for no turns, or else these turns.
Sample = Callable[[list[Message]], str]
State = Literal["none", "open", "closed"]


@dataclass(frozen=True)
class Thought:
    """The markers that a target writes around its reasoning, and how its template treats them.

    A reply with reasoning is `opening`, the reasoning, `closing`, and its answer or calls.
    """

    opening: str
    closing: str
    end: str  # the marker in `closing` that ends the reasoning
    in_field: bool = False  # the template writes a message's reasoning_content, in some turns
    inline: bool = False  # it leaves alone a thought that stands in a message's content
    prompted: bool = False  # its prompt can end inside a thought
    before_answer: str = ""  # what follows `closing` in an answer, as a channel's name does

    @property
    def start(self) -> str:
        return self.opening.strip()

    def state(self, prompt: str) -> State:
        """Whether the prompt ends with the reply's reasoning open, closed, or not begun."""
        tail = prompt[-200:].rstrip()
        return (
            "open" if tail.endswith(self.start) else "closed" if tail.endswith(self.end) else "none"
        )

    def without_empty(self, turn: str) -> str:
        """A turn without the empty reasoning that many templates put before a reply with none."""
        before, end, rest = turn.partition(self.end)
        return rest.lstrip() if end and before.strip() in ("", self.start) else turn


@dataclass(frozen=True)
class Inline:
    """Reasoning that is written inline in a message's content, and the answer after it."""

    reasoning: str
    closing: str  # as it was written; empty if it is in another model's markers
    answer: str


def find_inline(content: str, thought: Thought | None) -> Inline | None:
    text = content.lstrip()
    own = [(thought.start, thought.end)] if thought else []
    for start, end in [*own, USUAL]:
        opened = text.startswith(start)
        if opened and end not in text:
            raise Unusable("a thought is not closed", "the reply was cut off while reasoning")
        # A server's log lacks the opening marker if the prompt ended with it.
        if thought and (opened or (thought.prompted and end in text and start not in text)):
            reasoning, _, answer = text.removeprefix(start).partition(end)
            closing = _newlines(reasoning[::-1]) + end + _newlines(answer)
            own_closing = closing if (start, end) in own else ""
            return Inline(reasoning.strip("\n"), own_closing, answer.lstrip("\n"))
    return None


def learn_thought(sample: Sample, closed_prompt: str, source: str) -> Thought | None:
    """Find by trial how a template marks reasoning. None if it does not.

    `sample` has thinking on, and `closed_prompt` is the prompt's end with it off.
    """
    prompt = sample([])
    thought = next(_from_field(sample), None) or next(
        _from_markers(sample, prompt + closed_prompt, source), None
    )
    if thought is None:
        return None
    shown = sample([assistant(f"{thought.opening}{REASONING}{thought.closing}{ANSWER}")])
    inline = REASONING in shown and shown.count(thought.start) == shown.count(thought.end) == 1
    return replace(thought, inline=inline, prompted=thought.state(prompt) == "open")


def turn_text(sample: Sample, turn: Message) -> str:
    """The assistant's turn as the template writes it after a question, without its header."""
    header = shared_start(sample([]), sample([assistant(ANSWER)]))
    header = re.sub(r"(<[^<>\s]*|\[[^\[\]\s]*)\Z", "", header)  # half a marker
    text = sample([turn])
    return text[len(shared_start(header, text)) :]


def shared_start(one: str, other: str) -> str:
    return os.path.commonprefix([one, other])  # noqa: RUF071 (no paths)


def _from_field(sample: Sample) -> Iterator[Thought]:
    """Yield the reasoning formats that a template shows when given `reasoning_content`.

    Some templates show reasoning only beside a call.
    """
    prompt = sample([])
    for turn in (assistant(ANSWER), assistant("", None, [CALL])):
        before, found, after = sample([turn | {"reasoning_content": REASONING}]).partition(
            REASONING
        )
        between = after.partition(ANSWER)[0]
        if not (found and between.strip()):
            continue
        opening = before.removeprefix(prompt) if before.startswith(prompt) else ""
        if not opening.strip():  # the prompt has it
            opening = before[max((m.start() for m in MARKER.finditer(before)), default=0) :]
        end = marker[0] if (marker := MARKER.match(between.lstrip())) else between.strip()
        body = Thought(opening, end, end).without_empty(turn_text(sample, turn))
        closing = after.removesuffix(body) if after.endswith(body) else between
        lead = between.removeprefix(closing) if ANSWER in after else ""
        yield Thought(opening, closing, end, in_field=True, before_answer=lead)


def _from_markers(sample: Sample, prompts: str, source: str) -> Iterator[Thought]:
    """Yield the reasoning formats that the markers in a template's source and prompts suggest.

    A template that shows no reasoning may still cut it from earlier turns, or open it.
    """
    markers = dict.fromkeys(one for m in MARKER.findall(source) for one in (m, m.replace("/", "")))
    bare = sample([assistant(ANSWER)])
    prefilled = [marker for marker in MARKER.findall(prompts) if marker not in bare]
    pairs = [(start, end) for start in markers for end in _ends_of(start)]
    pairs += [(start, end) for start in prefilled[:1] for end in markers if end != start]
    for start, end in pairs:
        named = re.search("(?i)think|thought|reason", start) and (
            end in source or start in prefilled
        )
        shown = sample([assistant(f"{start}{REASONING}{end}{ANSWER}")]) if end in source else ""
        if named or (ANSWER in shown and REASONING not in shown):
            # A prompt may show what follows the marker: a line break, or a channel's name.
            written = re.search(re.escape(start) + r"(\w*\n)?", prompts)
            opening = written[0] if written else start + AFTER_MARKER.get(start, "")
            line = "\n" * opening.endswith("\n")
            yield Thought(opening, line + end + 2 * line * end.startswith("</"), end)


def _ends_of(start: str) -> set[str]:
    """The possible closing markers for the opening marker `start`.

    The patterns are <a> </a>, [A] [/A], <|a> <a|> and <|START_A|> <|END_A|>.
    """
    ends = {
        re.sub(r"^(<\|?|\[)", r"\1/", start),
        re.sub(r"^<\|(\w+)>$", r"<\1|>", start),
        re.sub("start|begin", "end", re.sub("START|BEGIN", "END", start)),
    }
    return ends - {start} if "/" not in start else set()


def _newlines(text: str) -> str:
    return text[: len(text) - len(text.lstrip("\n"))]
