"""Conversations, and chat templates with the habits of real ones."""

import itertools
import json
from pathlib import Path

import tiny

from dflash.commands.documents import marked
from dflash.config import DataConfig
from dflash.tokens.dialogue import Dialogue
from dflash.tokens.documents import to_documents
from dflash.tokens.preparation import Preparation
from dflash.tokens.shards import Shard, write_shard
from dflash.tokens.template import Template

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


def template(folder, text=tiny.TEMPLATE, thinking=False, **options):
    tiny.tokenizer(text).save_pretrained(folder / "tokenizer")
    return Template(folder / "tokenizer", thinking, **options)


def shown(template, documents):
    """Each document's text, with its supervised runs in «»."""
    return [marked(template, document) for document in documents]


def rewritten(template, conversation, replies, folder, max_length=999):
    (opening,) = to_documents(template, DataConfig(max_length=max_length), conversation)
    write_shard(folder / "shard.arrow", [opening])
    dialogue, replies = (
        Dialogue(template, Shard(folder / "shard.arrow")[0], max_length),
        iter(replies),
    )
    while dialogue.open:
        dialogue.answer(template.encode(next(replies)))
    return shown(template, dialogue.documents)


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def chat(*texts):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def preparation(template, path, **settings):
    data = DataConfig(**{"replies": "keep"} | settings)
    return Preparation([(Path(path), None)], data, template)


def prepared(template, path, **settings):
    one = preparation(template, path, **settings)
    return one.tally, list(itertools.chain(*one.shards()))
