"""From a conversation to documents, in which every reply follows exactly the prompt it would have.

Many templates show a turn differently once another follows it, as when they drop its reasoning.
So a turn joins the document before it only if that is still the start of its prompt.
"""

import json
from dataclasses import replace

import numpy as np

from dflash.config import DataConfig
from dflash.data.conversations import Conversation, says_something
from dflash.data.shards import Document, held_out
from dflash.data.template import Template
from dflash.data.values import Unusable

Span = tuple[int, int]  # of characters


def to_documents(
    template: Template, data: DataConfig, conversation: Conversation
) -> list[Document]:
    """A first prompt for the target to answer or, if replies are kept, the whole conversation."""
    if data.replies == "generate":
        documents = [_opening(template, data, conversation)]
    elif conversation.plain:
        documents = _running_text(template, data, conversation)
    else:
        documents = _transcripts(template, data, conversation)
    first = documents[0]
    prompt = first.tokens[: first.supervised.argmax() or None]
    identity = first.tokens if conversation.plain else prompt
    validation = held_out(identity, data.validation_fraction, data.seed)
    return [replace(document, validation=validation) for document in documents]


class Dialogue:
    """A conversation that the target rewrites turn by turn. Its token ids stay as generated."""

    def __init__(self, template: Template, opening: Document, max_length: int) -> None:
        self.template, self.max_length = template, max_length
        self.finished: list[Document] = []
        self.document = replace(opening, conversation="")
        self.open = True  # whether `document` ends with a prompt
        self.turns: list[int] = []
        if opening.conversation:
            self.conversation = Conversation(**json.loads(opening.conversation))
            self.turns = self.conversation.reply_turns()
            self.text = template.render(self.conversation.before(self.turns[0]))

    @property
    def documents(self) -> list[Document]:
        return [*self.finished, self.document]

    def answer(self, reply: list[int]) -> None:
        self.document, self.open = _extended(self.document, reply, True), False
        if len(self.turns) < 2 or self.template.ends_in_thought(reply):
            return
        messages, turn = self.conversation.messages, self.turns.pop(0)
        if "tool_calls" not in messages[turn]:  # recorded results belong to the recorded call
            messages[turn] = {"role": "assistant", "content": self.template.visible_reply(reply)}
        try:
            text = self.template.render(self.conversation.before(self.turns[0]))
        except Unusable:
            return
        so_far, self.text = self.text + self.template.decode_raw(reply), text
        joins = text.startswith(so_far)
        start = self.document if joins else _extended(self.document, [], False, keep=0)
        following = _extended(start, self.template.encode(text[len(so_far) * joins :]), False)
        if len(following.tokens) + 2 <= self.max_length:
            self.finished += [] if joins else [self.document]
            self.document, self.open = following, True


def _extended(
    start: Document, tokens: list[int], supervised: bool, keep: int | None = None
) -> Document:
    return replace(
        start,
        tokens=np.concatenate([start.tokens[:keep], np.array(tokens, np.int32)]),
        supervised=np.concatenate([start.supervised[:keep], np.full(len(tokens), supervised)]),
    )


def _opening(template: Template, data: DataConfig, conversation: Conversation) -> Document:
    turns = conversation.reply_turns()
    tokens = template.prompt(conversation.before(turns[0]))
    if conversation.plain:  # any start of it will do
        tokens = tokens[: data.max_length // 2]
    _check_room(len(tokens), data)
    rest = ""
    if len(turns) > 1:
        template.render(conversation.before(turns[-1]))  # what it refuses is counted now
        rest = json.dumps({"messages": _asked(conversation), "tools": conversation.tools})
    return Document(np.array(tokens, np.int32), np.zeros(len(tokens), bool), conversation=rest)


def _asked(conversation: Conversation) -> list[dict]:
    """The messages, without the replies that will be written anew."""
    turns = conversation.reply_turns()
    return [
        {"role": "assistant", "content": ""} if i in turns and "tool_calls" not in m else m
        for i, m in enumerate(conversation.messages[: turns[-1]])
    ]


def _running_text(template: Template, data: DataConfig, text: Conversation) -> list[Document]:
    tokens, start = template.prompt(text), template.encode(template.start)
    size = data.max_length - len(start)
    pieces = [start + tokens[i : i + size] for i in range(len(start), len(tokens), size)]
    if len(tokens) < 3:
        raise Unusable("too short")
    return [Document(np.array(p, np.int32), np.arange(len(p)) > 0) for p in pieces if len(p) > 2]


def _transcripts(
    template: Template, data: DataConfig, conversation: Conversation
) -> list[Document]:
    texts: list[tuple[str, list[Span]]] = []
    for turn, message in enumerate(conversation.messages):
        if message["role"] != "assistant" or not says_something(message):
            continue
        prompt = template.render(conversation.before(turn))
        if (
            texts
            and len(prompt) > data.max_length
            and len(template.encode(prompt)) > data.max_length
        ):
            break
        text = prompt + template.reply(conversation.before(turn + 1), prompt)
        spans = texts.pop()[1] if texts and prompt.startswith(texts[-1][0]) else []
        texts.append((text, [*spans, (len(prompt), len(text))]))
    if not texts:
        template.render(conversation)  # it may have a better reason
        raise Unusable("no reply", "to have the target write one, set data.replies to generate")
    documents = [_tokenized(template, text, spans) for text, spans in texts]
    _check_room(int(documents[0].supervised.argmax()), data)
    cut = [_extended(document, [], False, keep=data.max_length) for document in documents]
    return [cut[0], *(document for document in cut[1:] if document.supervised.any())]


def _tokenized(template: Template, text: str, spans: list[Span]) -> Document:
    encoded = template.tokenizer(
        text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
    )
    ends = np.array([end for _, end in encoded["offset_mapping"]])
    supervised = np.zeros(len(ends), bool)
    for start, end in spans:
        supervised |= (ends > start) & (ends <= end)
    return Document(np.array(encoded["input_ids"], np.int32), supervised)


def _check_room(prompt_length: int, data: DataConfig) -> None:
    if prompt_length + 2 > data.max_length:  # a block needs an anchor and a label
        raise Unusable("too long", f"its prompt has {prompt_length} tokens; raise data.max_length")
