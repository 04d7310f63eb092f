"""A conversation that the target rewrites turn by turn, following its own earlier replies."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np

from dflash.data.conversations import Conversation
from dflash.data.requests import Stated
from dflash.data.values import Unusable
from dflash.tokens.documents import CUT_REPLIES, LATE_TURNS
from dflash.tokens.sampling import from_json
from dflash.tokens.shards import Document
from dflash.tokens.template import Template
from dflash.tokens.thoughts import USUAL, Thought

UNANSWERED = "later turns, after a reply without an answer"
ANY_THOUGHT = Thought(USUAL[0], USUAL[1], USUAL[1])  # for a template that knows of none


class Dialogue:
    """A conversation whose replies the target writes turn by turn. Token ids stay as generated."""

    def __init__(self, template: Template, opening: Document, max_length: int) -> None:
        self.template, self.max_length = template, max_length
        self.finished: list[Document] = []
        self.document = replace(opening, conversation="", sampling="")
        self.logged, self.left_out = from_json(opening.sampling), Counter[str]()
        self.open = True  # whether `document` ends with a prompt
        self.turns: list[int] = []
        if opening.conversation:
            self.conversation = Conversation(**json.loads(opening.conversation))
            self.turns = self.conversation.reply_turns()
            self.text = template.render(self.conversation.before(self.turns[0]))

    @property
    def documents(self) -> list[Document]:
        return [*self.finished, self.document]

    @property
    def stated(self) -> Stated:
        """The sampling of the logged request. Its schema was for the last reply alone."""
        return self.logged if len(self.turns) < 2 else self.logged | Stated(schema="")

    def answer(self, reply: list[int], sampling: str = "") -> None:
        """Add a reply, which was sampled so, and open the next turn if there is one."""
        self.document = replace(_extended(self.document, reply, True), sampling=sampling)
        self.open = False
        if len(self.document.tokens) >= self.max_length and not _stops(self.template, reply):
            self.left_out[CUT_REPLIES] += 1
        if len(self.turns) > 1 and (reason := self._go_on(reply)):
            self.left_out[reason] += len(self.turns)

    def _go_on(self, reply: list[int]) -> str:
        """Open the next turn, or return why there can be none."""
        messages, turn = self.conversation.messages, self.turns.pop(0)
        if "tool_calls" not in messages[turn]:  # recorded results belong to the recorded call
            if (answer := visible_answer(self.template, self.text, reply)) is None:
                return UNANSWERED
            messages[turn] = {"role": "assistant", "content": answer}
        elif _ends_in_thought(self.template, self.text, reply):
            return UNANSWERED
        try:
            text = self.template.render(self.conversation.before(self.turns[0]))
        except Unusable as problem:
            return f"later turns, {problem.reason}"
        so_far, self.text = self.text + self.template.decode_raw(reply), text
        joins = text.startswith(so_far)
        start = self.document if joins else _extended(self.document, [], False, keep=0)
        following = _extended(start, self.template.encode(text[len(so_far) * joins :]), False)
        if len(following.tokens) + 2 > self.max_length:
            return LATE_TURNS
        self.finished += [] if joins else [self.document]
        self.document, self.open = following, True
        return ""


def _extended(
    start: Document, tokens: list[int], supervised: bool, keep: int | None = None
) -> Document:
    return replace(
        start,
        tokens=np.concatenate([start.tokens[:keep], np.array(tokens, np.int32)]),
        supervised=np.concatenate([start.supervised[:keep], np.full(len(tokens), supervised)]),
    )


def visible_answer(template: Template, prompt: str, reply: list[int]) -> str | None:
    """A reply as a client sends it back: without its reasoning and its markers.

    None if it ended before its answer began.
    """
    thought, stopped = template.thought or ANY_THOUGHT, _stops(template, reply)
    if _ends_in_thought(template, prompt, reply):
        return None
    text = template.decode_raw(reply)
    if thought.before_answer.strip() not in text:  # a call, or cut off among its markers
        return None
    end = len(reply) - stopped
    while end and reply[end - 1] in template.special:
        end -= 1
    start = max((i + 1 for i, one in enumerate(reply[:end]) if one in template.special), default=0)
    _, closed, answer = template.decode_raw(reply[start:end]).rpartition(thought.end)
    if closed:
        return answer.lstrip()
    # What the template itself puts before an answer: the rest of a header, or a space.
    header = template.around("assistant")[0]
    if start:
        _, found, rest = header.rpartition(template.decode_raw(reply[start - 1 : start]))
        return answer.removeprefix(rest) if found else answer
    return answer.removeprefix(" ") if header.endswith(" ") and not prompt.endswith(" ") else answer


def _ends_in_thought(template: Template, prompt: str, reply: list[int]) -> bool:
    thought, text = template.thought or ANY_THOUGHT, template.decode_raw(reply)
    if thought.end in text:
        return False
    if thought.state(prompt) == "open" or text.lstrip().startswith(thought.start):
        return True
    # With no thought in the template, a marker in a reply that was cut off may have opened one.
    return not (template.thought or _stops(template, reply) or template.special.isdisjoint(reply))


def _stops(template: Template, reply: list[int]) -> bool:
    return bool(reply) and reply[-1] in template.stop_tokens
