"""Conversations, and chat templates with the habits of real ones."""

import itertools
from functools import partial
from pathlib import Path

import tiny

from dflash.config import DataConfig
from dflash.data.conversations import ConversationParser
from dflash.data.documents import to_documents
from dflash.data.reader import Tally, read_conversations
from dflash.data.template import Template

INPUTS = Path(__file__).with_name("inputs")
# Tools; a default system prompt; and reasoning, which is shown only since the user last spoke.
TOOLS = (
    "{% set last = messages | map(attribute='role') | list | reverse | list %}"
    "{% set last = messages | length - 1 - last.index('user') %}"
    "{% if messages[0].role != 'system' %}<s>s\nBe kind.</s>\n{% endif %}"
    "{% if tools %}<s>tools {{ tools | tojson }}</s>\n{% endif %}"
    "{% for m in messages %}<s>{{ m.role[0] }}\n"
    "{% if m.reasoning_content and loop.index0 > last %}<think>{{ m.reasoning_content }}</think>"
    "{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}call {{ c.function.name }} ARGUMENTS{% endfor %}</s>\n"
    "{% endfor %}{% if add_generation_prompt %}<s>a\n{% endif %}"
)
OBJECT_ARGUMENTS = TOOLS.replace("ARGUMENTS", "{{ c.function.arguments | tojson }}")
TEXT_ARGUMENTS = TOOLS.replace("ARGUMENTS", "{{ '' + c.function.arguments }}")


def template(folder, text=tiny.TEMPLATE, thinking=False):
    tiny.tokenizer(text).save_pretrained(folder / "tokenizer")
    return Template(folder / "tokenizer", thinking)


def chat(*texts):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def prepared(template, path, **settings):
    data, tally = DataConfig(**{"replies": "keep"} | settings), Tally()
    convert, shapes = (
        partial(to_documents, template, data),
        ConversationParser(data.columns, data.roles),
    )
    return tally, [d for found in read_conversations(path, convert, tally, shapes) for d in found]
