"""The prompts of a conversation's replies, as text and as tokens, at a cost linear in its turns."""

from dataclasses import replace

import numpy as np

from dflash.data.conversations import Conversation
from dflash.tokens.template import Template
from dflash.tokens.thoughts import shared_start

WHOLE_UP_TO = 32  # messages


class Prompts:
    """An incremental renderer of the prompt of each reply in a conversation.

    From one reply to the next, a prompt changes only near its end. So in a long conversation both
    are rendered for a window of recent turns, and the same change is made to the whole prompt. That
    is a guess about the template, which `is_exact` checks.
    """

    def __init__(self, template: Template, conversation: Conversation, windows: bool) -> None:
        self.template, self.conversation, self.windows = template, conversation, windows
        self.turn, self.text, self.guessed = 0, "", False
        self.first_reply = conversation.reply_turns()[0]

    def advance(self, turn: int) -> tuple[Conversation, str]:
        """Make `text` the prompt of this turn. Gives the window before it, and its prompt."""
        whole, previous, self.turn = self.conversation, self.turn, turn
        if self.windows and previous and turn > WHOLE_UP_TO:
            opening, start = whole.messages[: self.first_reply], self._window_start(previous, turn)
            before, after = (
                replace(whole, messages=opening + whole.messages[start:end])
                for end in (previous, turn)
            )
            old, new = self.template.render(before), self.template.render(after)
            same = len(shared_start(old, new))
            if self.text.endswith(old[same:]):
                self.text, self.guessed = self.text.removesuffix(old[same:]) + new[same:], True
                return after, new
        self.text = self.template.render(asked := whole.before(turn))
        return asked, self.text

    def is_exact(self) -> bool:
        return not self.guessed or self.text == self.template.render(
            self.conversation.before(self.turn)
        )

    def _window_start(self, previous: int, turn: int) -> int:
        """The index of the first message to render again, from turn `previous` to `turn`.

        An answer or a new question may change all since the question before. A call does not.
        """
        messages = self.conversation.messages
        start = previous
        calling = all(
            m["role"] == "tool" or "tool_calls" in m for m in messages[previous : turn + 1]
        )
        for role in () if calling else ("user", "assistant"):
            while start > self.first_reply and messages[start]["role"] != role:
                start -= 1
        return start


class Encoder:
    """An incremental tokenizer, which starts at the last added token shared with the previous text.

    A tokenizer splits at added tokens first, so nothing after one changes the tokens before it.
    """

    def __init__(self, template: Template) -> None:
        self.template, self.text, self.tokens = template, "", np.zeros(0, np.int32)
        self.marks: list[tuple[int, int, int]] = []  # an added token's start, end and index

    def __call__(self, text: str) -> np.ndarray:
        while self.marks and not text.startswith(self.text[: self.marks[-1][1]]):
            self.marks.pop()
        at, _, kept = self.marks.pop() if self.marks else (0, 0, 0)
        new, added = self.template.encode(text[at:]), self.template.splitters
        for index in [index for index, token in enumerate(new) if token in added]:
            start = text.index(added[new[index]], at)
            self.marks.append((start, at := start + len(added[new[index]]), kept + index))
        self.text, self.tokens = text, np.concatenate([self.tokens[:kept], np.array(new, np.int32)])
        return self.tokens
