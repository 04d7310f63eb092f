"""The target's own chat template and tokenizer. Every stage renders text through this class."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError

from dflash.data.conversations import Message, Unusable
from dflash.errors import UserError
from dflash.runtime.files import read_json


class Template:
    def __init__(self, folder: Path, thinking: bool) -> None:
        from transformers import AutoTokenizer

        self.tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self.thinking = thinking
        if not self.tokenizer.chat_template:
            raise UserError(
                f"The tokenizer in {folder} has no chat template. Set target.model to the "
                "instruction-tuned variant, or add a chat_template.jinja to a local copy."
            )
        self.stop_tokens = {self.tokenizer.eos_token_id} - {None}
        for path in (folder / "config.json", folder / "generation_config.json"):
            listed = read_json(path).get("eos_token_id") if path.exists() else None
            self.stop_tokens |= set(listed if isinstance(listed, list) else [listed]) - {None}

    def prompt(self, messages: list[Message]) -> list[int]:
        """The tokens from which the target answers the last user turn."""
        last = max(i for i, message in enumerate(messages) if message["role"] == "user")
        return self.encode(self._render(messages[: last + 1], open_reply=True))

    def transcript(self, messages: list[Message]) -> tuple[np.ndarray, np.ndarray]:
        """A conversation's tokens, and which of them the target would have generated."""
        text = self._render(messages, open_reply=False)
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        tokens = np.array(encoded["input_ids"], np.int32)
        ends = np.array([end for _, end in encoded["offset_mapping"]])
        is_stop = np.isin(tokens, list(self.stop_tokens))
        supervised, done = np.zeros(len(tokens), bool), 0
        for turn in (i for i, message in enumerate(messages) if message["role"] == "assistant"):
            before = self._render(messages[:turn], open_reply=True)
            shared = len(os.path.commonprefix([before, text]))  # noqa: RUF071 (these are not paths)
            first = int(np.searchsorted(ends, shared, "right"))
            if first < done:
                raise Unusable("template rewrites earlier turns")
            stops = np.flatnonzero(is_stop[first:])
            if len(stops):
                done = first + stops[0] + 1
            else:
                through = self._render(messages[: turn + 1], open_reply=False)
                done = int(np.searchsorted(ends, len(through), "right"))
            supervised[first:done] = True
        return tokens[:done], supervised[:done]

    def user_turn(self, opener: str) -> list[int]:
        """The tokens from which the target goes on writing a user's message."""
        return self.encode(self._around_user_text()[0] + opener)

    def user_stop_tokens(self) -> set[int]:
        closing = set(self.encode(self._around_user_text()[1])[:1])
        return self.stop_tokens | (closing & set(self.tokenizer.added_tokens_decoder))

    def spare_token(self, used: np.ndarray) -> int | None:
        """A token for the mask: one with a row of its own, no duty, and no use in the data."""
        tokenizer = self.tokenizer
        duties = {tokenizer.bos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id}
        special = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        unused = set(np.flatnonzero(~used[: len(tokenizer)]).tolist()) - duties - self.stop_tokens
        return max(unused & special or unused, default=None)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def _around_user_text(self) -> list[str]:
        marker = "USER-TEXT-HERE"
        return self._render([{"role": "user", "content": marker}], open_reply=True).split(marker)

    def _render(self, messages: list[Message], open_reply: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=open_reply,
                enable_thinking=self.thinking,
            )
        except TemplateError as error:
            raise Unusable("refused by the chat template", str(error)) from None
