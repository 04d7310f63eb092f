"""The target's own chat template and tokenizer. Every stage renders text through this class."""

import json
import os
import re
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dflash.config import TargetConfig
from dflash.data.conversations import Conversation, Message
from dflash.data.values import Unusable
from dflash.errors import UserError
from dflash.system.files import read_json

# For a target without a template: the turns are lines of one text, and a reply ends it.
NO_TEMPLATE = (
    "{{ start }}{% for m in messages %}{{ m.content }}"
    "{% if m.role == 'assistant' %}{{ eos_token }}"
    "{% elif not loop.last and not m.content[-1:].isspace() %}{{ '\\n' }}{% endif %}{% endfor %}"
)
MARK = "TEXTGOESHERE"
DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


class Template:
    def __init__(self, folder: Path, thinking: bool, trusted: bool = False) -> None:
        from transformers import AutoTokenizer

        try:
            self.tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)
            if not self.encode("text"):
                raise ValueError("it has no vocabulary")
        except Exception as error:  # each tokenizer library has its own
            raise UserError(
                f"The tokenizer in {folder} does not load ({str(error).strip()[:200]}). Copy the "
                "target's tokenizer files there; if it has code, set target.trust_remote_code."
            ) from None
        self.thinking, self.chats = thinking, bool(self.tokenizer.chat_template)
        self.tokenizer.chat_template = _dated(self.tokenizer.chat_template)
        adds_start = self.tokenizer("text")["input_ids"][0] == self.tokenizer.bos_token_id
        self.start = self.tokenizer.bos_token if adds_start else ""  # of any text that it encodes
        self.stop_tokens = {self.tokenizer.eos_token_id} - {None}
        for path in (folder / "config.json", folder / "generation_config.json"):
            config = read_json(path) if path.exists() else {}
            listed = (config | (config.get("text_config") or {})).get("eos_token_id")
            self.stop_tokens |= set(listed if isinstance(listed, list) else [listed]) - {None}
        self.stop_texts = {self.decode_raw([token]) for token in self.stop_tokens} - {""}
        self.special = {i for i, t in self.tokenizer.added_tokens_decoder.items() if t.special}

    @classmethod
    def load(cls, folder: Path, settings: TargetConfig) -> "Template":
        return cls(folder, settings.thinking, settings.trust_remote_code)

    def render(self, conversation: Conversation, open_reply: bool = True) -> str:
        if conversation.plain and self.chats:
            advice = "for a chat model it can be a prompt: set `columns: {prompt: text}` under data"
            raise Unusable("plain text", advice)
        messages = conversation.messages
        uses_tools = any(m["role"] == "tool" or "tool_calls" in m for m in messages)
        if (uses_tools or conversation.tools) and self._tool_arguments is None:
            raise Unusable("uses tools", "the target's chat template would leave them out")
        as_text = uses_tools and self._tool_arguments == "text"
        return self._apply(
            [_spelled_out(m, as_text) for m in messages], conversation.tools, open_reply
        )

    def prompt(self, conversation: Conversation) -> list[int]:
        """The tokens from which the target answers the conversation as it stands."""
        return self.encode(self.render(conversation))

    def reply(self, conversation: Conversation, prompt: str) -> str:
        """The conversation's last turn as the target would write it after `prompt`, to its stop."""
        text = self.render(conversation, open_reply=False)
        if not text.startswith(prompt):
            # The template shows an answered prompt differently. So it has no place for thoughts.
            *history, last = conversation.messages
            said = {key: last[key] for key in last.keys() - {"reasoning_content"}}
            said["content"] = _without_thoughts(last["content"])
            frame, text = (
                self.render(replace(conversation, messages=[*history, turn]), open_reply=False)
                for turn in ({"role": "assistant", "content": MARK}, said)
            )
            prompt = os.path.commonprefix([frame.partition(MARK)[0], text])  # noqa: RUF071 (no paths)
        text = text[len(prompt) :]
        ends = [at + len(stop) for stop in self.stop_texts if (at := text.find(stop)) >= 0]
        return text[: min(ends, default=None)]

    def user_turn(self, opener: str) -> list[int]:
        """The tokens from which the target goes on writing a user's message."""
        before, _ = self._around("user")
        return self.encode(before + opener) or [min(self.stop_tokens)]

    def user_stop_tokens(self) -> set[int]:
        closing = set(self.encode(self._around("user")[1])[:1])
        return self.stop_tokens | (closing & set(self.tokenizer.added_tokens_decoder))

    @cached_property
    def end_of_reply(self) -> list[int]:
        """The stop token with which the template closes a reply, if it has one."""
        closing = self.encode(self._around("assistant")[1])
        return [token for token in closing if token in self.stop_tokens][:1]

    def visible_reply(self, reply: list[int]) -> str:
        """A reply as later turns show it: without its reasoning and its markers."""
        body = reply[:-1] if reply and reply[-1] in self.stop_tokens else reply
        start = max((i + 1 for i, token in enumerate(body) if token in self.special), default=0)
        return _without_thoughts(self.decode_raw(body[start:]))

    def ends_in_thought(self, reply: list[int]) -> bool:
        """Whether a reply was cut off, and perhaps before its answer began."""
        text = self.decode_raw(reply)
        if (reply and reply[-1] in self.stop_tokens) or "</think>" in text:
            return False
        return self.thinking or "<think>" in text or not self.special.isdisjoint(reply)

    def spare_token(self, used: np.ndarray) -> int | None:
        """A token for the mask: one in the tokenizer that has no duty, and no use in the data."""
        tokenizer = self.tokenizer
        duties = {tokenizer.bos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id}
        unused = set(np.flatnonzero(~used[: len(tokenizer)]).tolist()) - duties - self.stop_tokens
        return max(unused & self.special or unused, default=None)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def decode(self, tokens: list[int]) -> str:
        """For people: without special tokens."""
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def settled(self, tokens: list[int]) -> str:
        """The text so far, without a character whose last bytes are still to come."""
        return self.decode(tokens).rstrip("\ufffd")

    def decode_raw(self, tokens: list[int]) -> str:
        """With special tokens, and without any clean-up."""
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    @cached_property
    def _tool_arguments(self) -> str | None:
        """How the template takes a call's arguments, found by trial; None if it ignores tools."""
        schema = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}}
        function = {"name": "f", "description": f"{MARK}tool", "parameters": schema}
        call = {"name": "f", "arguments": {"a": f"{MARK}call"}}
        messages: list[Message] = [
            {"role": "user", "content": "a"},
            {
                "role": "assistant",
                "content": "",
                "tool_calls": [{"id": "c00000000", "type": "function", "function": call}],
            },
            {"role": "tool", "content": f"{MARK}result", "tool_call_id": "c00000000"},
        ]
        for form in ("object", "text"):
            try:
                spelled = [_spelled_out(message, form == "text") for message in messages]
                text = self._apply(spelled, [{"type": "function", "function": function}], True)
            except Unusable:
                continue
            whole = all(MARK + part in text for part in ("tool", "call", "result"))
            if whole and f"'{MARK}call'" not in text:  # or it printed a Python object
                return form
        return None

    def _around(self, role: str) -> tuple[str, str]:
        asked = [] if role == "user" else [{"role": "user", "content": "a"}]
        text = self._apply([*asked, {"role": role, "content": MARK}], [], role == "user")
        before, _, after = text.partition(MARK)
        return before, after

    def _apply(self, messages: list[Message], tools: list[Any], open_reply: bool) -> str:
        fallback = {} if self.chats else {"chat_template": NO_TEMPLATE, "start": self.start}
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                tokenize=False,
                add_generation_prompt=open_reply,
                enable_thinking=self.thinking,
                **fallback,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise Unusable("refused by the chat template", str(error)[:200]) from None


def _dated(source: Any) -> Any:
    """A template, or several by name, with a fixed date: tokens must not change overnight."""
    if isinstance(source, dict):
        return {name: _dated(one) for name, one in source.items()}
    return source and DATE.sub(lambda call: repr(datetime(2026, 1, 1).strftime(call[2])), source)


def _without_thoughts(text: str) -> str:
    _, thought, said = text.rpartition("</think>")
    return said.lstrip() if thought else said


def _spelled_out(message: Message, arguments_as_text: bool) -> Message:
    if reasoning := message.get("reasoning_content"):  # templates differ in its name
        message = message | {"reasoning": reasoning, "thinking": reasoning}
    if arguments_as_text and "tool_calls" in message:
        calls = []
        for call in message["tool_calls"]:
            text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            calls.append(call | {"function": call["function"] | {"arguments": text}})
        message = message | {"tool_calls": calls}
    return message
