"""Tokenizing a conversation into documents, in which every reply follows exactly its own prompt.

Many templates show a turn differently once another follows it, as when they drop its reasoning.
So a turn joins the document before it only if that is still the start of its prompt.
"""

import bisect
import json
from collections import Counter
from dataclasses import replace

import numpy as np

from dflash.config import DataConfig
from dflash.data.conversations import Conversation
from dflash.data.messages import says_something
from dflash.data.values import Unusable
from dflash.tokens.prefixes import Encoder, Prompts
from dflash.tokens.sampling import to_json
from dflash.tokens.shards import Document, is_validation
from dflash.tokens.spans import reply_span
from dflash.tokens.template import Template

# What data.max_length leaves out of the conversations that are kept.
LATE_TURNS = "later turns, past data.max_length"
CUT_REPLIES = "ends of replies, past data.max_length"
CUT_TEXTS = "ends of texts, past half of data.max_length"


def to_documents(
    template: Template,
    data: DataConfig,
    conversation: Conversation,
    left_out: Counter[str] | None = None,
) -> list[Document]:
    """Tokenize a conversation: its first prompt or, if replies are kept, all of it.

    `left_out` counts what the documents lack of it, by reason.
    """
    conversation, lacking = template.fitted(conversation), Counter[str]()
    if data.replies == "generate":
        documents = [_opening(template, data, conversation, lacking)]
    elif conversation.templated:
        documents = [_completed(template, data, conversation, lacking)]
    elif conversation.plain:
        documents = _running_text(template, data, conversation)
    else:
        for windows in (True, False):
            prompts, lacking = Prompts(template, conversation, windows), Counter[str]()
            documents = _transcripts(template, data, prompts, lacking)
            if prompts.is_exact():
                break
    if left_out is not None:
        left_out.update(+lacking)
    first = documents[0]
    identity = first.tokens if conversation.plain else first.first_prompt
    validation = is_validation(identity, data.validation_fraction, data.seed)
    sampling = to_json(conversation.sampling) if data.follows_requests else ""
    return [replace(document, validation=validation, sampling=sampling) for document in documents]


def _opening(
    template: Template, data: DataConfig, conversation: Conversation, left_out: Counter[str]
) -> Document:
    turns = conversation.reply_turns()
    tokens = template.prompt(conversation.before(turns[0]), data.longest)
    if conversation.plain:  # any start of it will do
        left_out[CUT_TEXTS] += len(tokens) > data.longest // 2
        tokens = tokens[: data.longest // 2]
    _check_room(len(tokens), data)
    rest = ""
    if len(turns) > 1:
        template.render(conversation.before(turns[-1]))  # what it refuses is counted now
        left_out[LATE_TURNS] += _turns_past(template, conversation, data.longest)
        own = {"variables": conversation.variables} if conversation.variables else {}
        rest = json.dumps(
            {"messages": conversation.without_replies(), "tools": conversation.tools} | own
        )
    return Document(np.array(tokens, np.int32), np.zeros(len(tokens), bool), conversation=rest)


def _turns_past(template: Template, conversation: Conversation, most: int) -> int:
    """The number of turns whose prompts are too long, however short the replies before them."""
    shortest = conversation.without_replies(".")  # some templates refuse an empty reply
    asked, turns = replace(conversation, messages=shortest), conversation.reply_turns()

    def is_past(turn: int) -> bool:
        text = template.render(asked.before(turn))
        may_be = len(text.encode(errors="replace")) + 2 > most  # a token has at least a byte
        return may_be and len(template.encode(template.prefix(text, most))) + 2 > most

    return len(turns) - bisect.bisect(turns, False, key=is_past) if is_past(turns[-1]) else 0


def _completed(
    template: Template, data: DataConfig, call: Conversation, left_out: Counter[str]
) -> Document:
    """The document of a prompt that has been through the template: its reply is the raw text."""
    prompt, reply = template.prompt(call, data.longest), call.messages[-1]
    _check_room(len(prompt), data)
    if reply["role"] != "assistant" or not reply["content"].strip():
        raise Unusable("no reply", "to have the target write one, set data.replies to generate")
    written = template.encode_onward(template.prefix(reply["content"], data.longest))
    if not (reply.get("cut_off") or written[-1] in template.stop_tokens):
        written += template.end_of_reply
    left_out[CUT_REPLIES] += len(prompt) + len(written) > data.longest
    tokens = np.array(prompt + written, np.int32)[: data.longest]
    return Document(tokens, np.arange(len(tokens)) >= len(prompt))


def _running_text(template: Template, data: DataConfig, text: Conversation) -> list[Document]:
    tokens, start = template.prompt(text), template.encode(template.start)
    size = data.longest - len(start)
    pieces = [start + tokens[i : i + size] for i in range(len(start), len(tokens), size)]
    if len(tokens) < 3:
        raise Unusable("too short")
    return [Document(np.array(p, np.int32), np.arange(len(p)) > 0) for p in pieces if len(p) > 2]


def _transcripts(
    template: Template, data: DataConfig, prompts: Prompts, left_out: Counter[str]
) -> list[Document]:
    conversation, encode, most = prompts.conversation, Encoder(template), data.longest
    documents: list[Document] = []
    replies = [
        (turn, message)
        for turn, message in enumerate(conversation.messages)
        if message["role"] == "assistant" and "weight" not in message and says_something(message)
    ]
    for done, (turn, message) in enumerate(replies):
        window, window_prompt = prompts.advance(turn)
        prompt = encode(template.prefix(prompts.text, most))
        if not documents:
            _check_room(len(prompt), data)
        elif len(prompt) > most:
            left_out[LATE_TURNS] += len(replies) - done
            break
        span = reply_span(template, window, window_prompt, message, left_out)
        tokens = encode(template.prefix(prompts.text + span, most))
        if not _starts(tokens, prompt):  # a token would lie across the prompt's end
            tokens = np.concatenate(
                [prompt, np.array(template.encode_onward(template.prefix(span, most)), np.int32)]
            )
        supervised = np.arange(len(tokens)) >= len(prompt)
        left_out[CUT_REPLIES] += len(tokens) > most
        if documents and _starts(prompt, documents[-1].tokens):
            earlier = documents.pop().supervised
            supervised[: len(earlier)] = earlier
        documents.append(Document(tokens, supervised))
    if not documents:
        template.render(conversation)  # it may have a better reason
        raise Unusable("no reply", "to have the target write one, set data.replies to generate")
    cut = (Document(one.tokens[:most], one.supervised[:most]) for one in documents)
    return [document for document in cut if document.supervised.any()]


def _starts(tokens: np.ndarray, prefix: np.ndarray) -> bool:
    return tokens[: len(prefix)].tobytes() == prefix.tobytes()


def _check_room(prompt_length: int, data: DataConfig) -> None:
    if prompt_length + 2 > data.longest:  # a block needs an anchor and a label
        raise Unusable(
            "too long",
            f"its prompt has {prompt_length} tokens or more, and data.max_length allows "
            f"{data.longest}; `auto` is the target's context or, if a layer of the drafter has no "
            "window, train.row_tokens",
        )
