"""The target's own chat template and tokenizer. Every stage renders text through this class."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from dflash.config import RESERVED_VARIABLES, SamplingConfig, TargetConfig
from dflash.data.conversations import Conversation
from dflash.data.images import MARKER as IMAGE
from dflash.data.images import as_parts
from dflash.data.messages import Message, assistant
from dflash.data.requests import stated_sampling
from dflash.data.transcripts import is_transcript
from dflash.data.values import Unusable
from dflash.errors import UserError
from dflash.sources import template_text
from dflash.system.files import read_json
from dflash.tokens.habits import ASKED, ToolSupport, call_opening, late_stops
from dflash.tokens.images import Collapsed, Expander
from dflash.tokens.sampling import SamplingRules
from dflash.tokens.thoughts import (
    MARK,
    MARKER,
    QUESTION,
    Thought,
    find_inline,
    learn_thought,
)

# For a target without a template: the turns are lines of one text, and a reply ends it.
NO_TEMPLATE = (
    "{{ start }}{% for m in messages %}{{ m.content }}"
    "{% if m.role == 'assistant' %}{{ eos_token }}"
    "{% elif not loop.last and not m.content[-1:].isspace() %}{{ '\\n' }}{% endif %}{% endfor %}"
)
DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


class Template:
    def __init__(
        self,
        folder: Path,
        thinking: bool,
        trusted: bool = False,
        variables: Mapping[str, Any] | None = None,
        own_source: str = "",  # target.chat_template: its text, or one of the target's by name
        image_options: Mapping[str, Any] | None = None,
    ) -> None:
        from transformers import AutoTokenizer

        self._of_images = folder, trusted, image_options or {}
        try:
            self.tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)
            # This first call also turns off any truncation or padding that the files ask for.
            if not self.tokenizer("text", add_special_tokens=False)["input_ids"]:
                raise ValueError("it has no vocabulary")
        except Exception as error:  # each tokenizer library has its own
            raise UserError(
                f"The tokenizer in {folder} does not load ({str(error).strip()[:200]}). Copy the "
                "target's tokenizer files there; if it has code, set target.trust_remote_code."
            ) from None
        self._core = getattr(self.tokenizer, "backend_tokenizer", None)
        self.variables = {"enable_thinking": thinking, **(variables or {})}
        self.chosen = _choose(self.tokenizer.chat_template, folder, own_source)  # for a server
        self.tokenizer.chat_template = _dated(self.chosen)
        self.chats, self.source = (
            bool(self.tokenizer.chat_template),
            str(self.tokenizer.chat_template),
        )
        adds_start = self.tokenizer("text")["input_ids"][0] == self.tokenizer.bos_token_id
        self.start = self.tokenizer.bos_token if adds_start else ""  # of any text that it encodes
        self.stop_tokens = {self.tokenizer.eos_token_id} - {None}
        for path in (folder / "config.json", folder / "generation_config.json"):
            config = read_json(path) if path.exists() else {}
            listed = (config | (config.get("text_config") or {})).get("eos_token_id")
            self.stop_tokens |= set(listed if isinstance(listed, list) else [listed]) - {None}
        is_stated = {"temperature": 1.0} if config.get("do_sample") else {}
        self.sampling = stated_sampling(is_stated | config, [])  # of the generation config
        self.stop_texts = {self.decode_raw([token]) for token in self.stop_tokens} - {""}
        stops = sorted(map(re.escape, self.stop_texts), reverse=True)
        self.stop_pattern = re.compile("|".join(stops) or "(?!)")
        added = self.tokenizer.added_tokens_decoder
        self.special = {index for index, token in added.items() if token.special}
        self.splitters = {  # the added tokens at which it splits, whatever is beside them
            index: token.content
            for index, token in added.items()
            if not (token.normalized or token.single_word or index == self.tokenizer.unk_token_id)
        }
        self._wants_parts, self._tools = False, ToolSupport(self._try)
        self._find_content_form()

    @classmethod
    def load(cls, folder: Path, settings: TargetConfig) -> "Template":
        own = template_text(settings.chat_template)
        given = settings.thinking, settings.trust_remote_code, settings.template_variables
        return cls(folder, *given, own, settings.mm_processor_kwargs)

    @cached_property
    def images(self) -> Expander:
        """The target's image processor. It is loaded when first needed."""
        return Expander(*self._of_images)

    def rules(self, settings: SamplingConfig) -> SamplingRules:
        """The rules by which replies are sampled, under these settings and for this target."""
        return SamplingRules(settings, self.sampling, frozenset(self.stop_tokens))

    def fitted(self, conversation: Conversation) -> Conversation:
        """Adapt a conversation to this template.

        It keeps only the variables that the template reads, and has each reply's reasoning where
        the template looks for it.
        """
        if self._is_templated(conversation):
            return replace(conversation, templated=True, variables={})
        given = conversation.variables
        read = {k: v for k, v in given.items() if k in self._words and k not in RESERVED_VARIABLES}
        messages = [self._thought_apart(message) for message in conversation.messages]
        # A system prompt under another name, for a template that has no such variable.
        unread = given.get("custom_instructions") if "custom_instructions" not in read else None
        if unread and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": str(unread)})
        return replace(conversation, messages=messages, variables=read)

    def render(self, conversation: Conversation, open_reply: bool = True) -> str:
        messages = conversation.messages
        if conversation.templated:
            return self.start + messages[0]["content"].removeprefix(self.start)
        if conversation.plain and self.chats:
            raise Unusable("plain text", self._plain_text_advice(messages[-1]["content"]))
        text = self._apply(conversation, open_reply, self._tools.wants_text(conversation))
        markers = [found[0] for m in messages for found in IMAGE.finditer(m["content"])]
        return self.images.marked(text, markers) if markers else text

    def prompt(self, conversation: Conversation, most: int | None = None) -> list[int]:
        """The prompt tokens from which the target answers a conversation.

        A prompt far longer than the `most` tokens wanted may be cut short.
        """
        text = self.render(conversation)
        return self.encode(text if most is None else self.prefix(text, most))

    def prefix(self, text: str, tokens: int) -> str:
        """The text, or a prefix of it well over `tokens` tokens long.

        It spares encoding the rest.
        """
        length = 8 * tokens + 1000
        while 2 * length < len(text):
            if len(self.encode(text[:length])) > tokens + 100:
                return text[:length]
            length *= 2
        return text

    def sample(self, turns: list[Message], like: Conversation) -> str:
        """The text that the template writes after a made-up question, for `turns`.

        With no turns, it is the prompt's end, if any.
        """
        try:
            text = self.render(replace(like, messages=[ASKED, *turns]), open_reply=not turns)
        except Unusable:
            return ""
        return text.partition(QUESTION)[2]

    @cached_property
    def thought(self) -> Thought | None:
        """How this template marks reasoning, or None if it knows of none."""
        on, off = (Conversation([], variables={"enable_thinking": one}) for one in (True, False))
        return learn_thought(partial(self.sample, like=on), self.sample([], off), self.source)

    def may_think(self, conversation: Conversation) -> bool:
        switched_on = (self.variables | conversation.variables)["enable_thinking"]
        return bool(switched_on) or "enable_thinking" not in self._words

    @cached_property
    def late_stops(self) -> tuple[str, str]:
        """The stop tokens that the template writes only as the next turn's start, as text.

        The first follows an answer and the second a tool call. Each is empty if there is none.
        """
        return late_stops(partial(self.sample, like=Conversation([])), self.stop_pattern)

    @cached_property
    def call_opening(self) -> str:
        """What the target writes as it begins a tool call, if that is distinct enough to tell."""
        return call_opening(partial(self.sample, like=Conversation([])), self.thought)

    def frames(self, prompt: np.ndarray) -> bool:
        """Whether `prompt` is one message of the user's, as this template renders it."""
        text = self.decode_raw(prompt.tolist()).strip()
        before, after = (self.decode_raw(self.encode(part)).strip() for part in self.around("user"))
        return text.startswith(before) and text.endswith(after) and len(text) > len(before + after)

    def user_turn(self, opener: str) -> list[int]:
        """The tokens from which the target goes on writing a user's message."""
        before, _ = self.around("user")
        return self.encode(before + opener) or [min(self.stop_tokens)]

    def user_stop_tokens(self) -> set[int]:
        closing = set(self.encode(self.around("user")[1])[:1])
        return self.stop_tokens | (closing & set(self.tokenizer.added_tokens_decoder))

    @cached_property
    def end_of_reply(self) -> list[int]:
        """The stop token with which the template closes a reply, if it has one."""
        closing = self.encode(self.around("assistant")[1])
        return [token for token in closing if token in self.stop_tokens][:1]

    def spare_token(self, used: np.ndarray) -> int | None:
        """Choose a mask token: one in the tokenizer with no special role or use in the data."""
        tokenizer = self.tokenizer
        duties = {tokenizer.bos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id}
        unused = set(np.flatnonzero(~used[: len(tokenizer)]).tolist()) - duties - self.stop_tokens
        return max(unused & self.special or unused, default=None)

    def encode(self, text: str) -> list[int]:
        if IMAGE.search(text):
            return list(self.images.expanded(self.encode(self.images.unmarked(text)), text))
        if self._core:  # transformers' wrapper would double the time of a short text
            return self._core.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def encode_onward(self, text: str) -> list[int]:
        """Encode text as the middle of a longer one, where SentencePiece adds no leading space."""
        token = next(iter(self.splitters.values()), "")
        return self.encode(token + text)[bool(token) :]

    def decode(self, tokens: list[int]) -> str:
        """Decode tokens for people to read, without special tokens."""
        return self.tokenizer.decode(Collapsed.of(tokens).tokens, skip_special_tokens=True)

    def settled(self, tokens: list[int]) -> str:
        """Decode the tokens so far, without a character whose last bytes are still to come."""
        return self.decode(tokens).rstrip("\ufffd")

    def decode_raw(self, tokens: list[int]) -> str:
        """Decode tokens with the special ones included, and without any clean-up."""
        return self.tokenizer.decode(
            Collapsed.of(tokens).tokens, clean_up_tokenization_spaces=False
        )

    @cached_property
    def _words(self) -> set[str]:
        return set(re.findall(r"\w+", self.source))

    def _find_content_form(self) -> None:
        """Find by trial whether the template takes content as a string or as a list of parts.

        Templates that were made for images take a list of parts, and some print no string.
        """
        faults = []
        for self._wants_parts in (False, True):
            try:
                if QUESTION in self._apply(Conversation([ASKED]), True):
                    return
                faults.append("it leaves out the text")
            except Unusable as problem:
                faults.append(str(problem))
        self._wants_parts = False
        if QUESTION not in self._try([{"role": "system", "content": "a"}, ASKED], []):
            raise UserError(
                f"The target's chat template cannot show a user's message ({faults[0]}). Check "
                "target.template_variables, or name your server's template in target.chat_template."
            )

    def _is_templated(self, conversation: Conversation) -> bool:
        """Whether a conversation's one prompt is already this template's text."""
        first, *rest = conversation.messages
        is_one_prompt = not conversation.plain and all(m["role"] == "assistant" for m in rest)
        return is_one_prompt and bool(self._frame.match(first["content"]))

    @cached_property
    def _frame(self) -> re.Pattern[str]:
        """The markers with which a rendered prompt begins, and those after its user's words."""
        before, after = map(MARKER.findall, self.around("user"))
        thinking = (self.thought.start, self.thought.end) if self.thought else ()
        opening = "|".join(map(re.escape, filter(None, [*before, self.tokenizer.bos_token])))
        closing = "".join(f"(?>.*?{re.escape(one)})" for one in after if one not in thinking)
        is_known = self.chats and opening and closing
        return re.compile(rf"(?s)\s*({opening}){closing}" if is_known else "(?!)")

    def _thought_apart(self, message: Message) -> Message:
        """Move a message's inline reasoning to its field, unless the template takes it inline."""
        if message["role"] != "assistant" or not (thought := self.thought):
            return message
        try:
            inline = find_inline(message["content"], thought)
        except Unusable:  # that matters only if the reply is kept
            return message
        field = message.get("reasoning_content", "")
        if not inline or (
            inline.closing and not field and (thought.inline or not thought.in_field)
        ):
            return message
        both = (
            [inline.reasoning] if field.strip() in inline.reasoning else [field, inline.reasoning]
        )
        return message | assistant(inline.answer, "\n".join(both).strip("\n"))

    def _plain_text_advice(self, text: str) -> str:
        if is_transcript(text):
            return "it holds whole conversations: set `columns: {messages: text}` under data"
        if not self.special.isdisjoint(self.encode(text[:1000])):
            return "it has been through a chat template: give the messages that it was made from"
        return "for a chat model it can be a prompt: set `columns: {prompt: text}` under data"

    def around(self, role: str) -> tuple[str, str]:
        """The text before and after the content of a first message of this role."""
        asked = [] if role == "user" else [{"role": "user", "content": "a"}]
        conversation = Conversation([*asked, {"role": role, "content": MARK}])
        before, _, after = self._apply(conversation, role == "user").partition(MARK)
        return before, after

    def _try(
        self, messages: list[Message], tools: list[Any], arguments_as_text: bool = False
    ) -> str:
        with suppress(Unusable):
            return self._apply(Conversation(messages, tools), True, arguments_as_text)
        return ""

    def _apply(
        self, conversation: Conversation, open_reply: bool, arguments_as_text: bool = False
    ) -> str:
        fallback = {} if self.chats else {"chat_template": NO_TEMPLATE, "start": self.start}
        try:
            return self.tokenizer.apply_chat_template(
                [
                    _spelled_out(m, arguments_as_text, self._wants_parts)
                    for m in conversation.messages
                ],
                tools=conversation.tools or None,
                tokenize=False,
                add_generation_prompt=open_reply,
                **self.variables | conversation.variables | fallback,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise Unusable("refused by the chat template", str(error)[:200]) from None


def _choose(loaded: Any, folder: Path, own: str) -> Any:
    """Choose the chat template: the one that `own` gives or names, or else the target's.

    `loaded` is the tokenizer's template, or several by name. It does not load a processor's.
    """
    if not loaded and (folder / "chat_template.json").exists():
        loaded = read_json(folder / "chat_template.json").get("chat_template")
    named = loaded if isinstance(loaded, dict) else {"default": loaded}
    if "{" in own or own in named:
        return named.get(own, own)
    if own or "default" not in named:
        raise UserError(
            f"Set target.chat_template to a file that exists, to a template's text, or to one of "
            f"the target's own: {', '.join(named)}. It is now {own!r}."
        )
    return loaded


def _dated(source: Any) -> Any:
    """A template, or several by name, with a fixed date: tokens must not change overnight."""
    if isinstance(source, dict):
        return {name: _dated(one) for name, one in source.items()}
    return source and DATE.sub(lambda call: repr(datetime(2026, 1, 1).strftime(call[2])), source)


def _spelled_out(message: Message, arguments_as_text: bool, wants_parts: bool) -> Message:
    if wants_parts or IMAGE.search(message["content"]):
        message = message | {"content": as_parts(message["content"])}
    if reasoning := message.get("reasoning_content"):  # templates differ in its name
        message = message | {"reasoning": reasoning, "thinking": reasoning}
    if arguments_as_text and "tool_calls" in message:
        calls = []
        for call in message["tool_calls"]:
            text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            calls.append(call | {"function": call["function"] | {"arguments": text}})
        message = message | {"tool_calls": calls}
    return message
