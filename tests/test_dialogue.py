"""From conversations to tokens and masks: templates, tools, reasoning and several turns."""

import json

import chats
import numpy as np
import pytest
import tiny
from chats import INPUTS, chat, prepared, rewritten, shown
from tokenizers.processors import TemplateProcessing

from dflash.config import DataConfig
from dflash.data.conversations import Conversation, ConversationParser
from dflash.data.values import Unusable
from dflash.tokens.documents import to_documents
from dflash.tokens.shards import prompt_hash, prompt_hashes
from dflash.tokens.template import Template

KEEP = DataConfig(replies="keep")


@pytest.fixture
def template(tmp_path):
    return chats.template(tmp_path)


def test_tokens_are_the_templates_and_the_mask_is_the_replies_with_their_end(template):
    messages = chat("Hi", "Olá", "More", "No")
    (document,) = to_documents(template, KEEP, Conversation(messages))
    reference = template.tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"]
    assert document.tokens.tolist() == reference[:-1]  # no model writes the last line break
    assert template.decode_raw(document.tokens[document.supervised]) == "Olá</s>No</s>"
    prompts = [prompt_hash(template.prompt(Conversation(messages[:turns]))) for turns in (1, 3)]
    assert prompt_hashes(document) == prompts


def test_the_start_token_and_the_default_system_prompt_come_once(tmp_path):
    tokenizer = tiny.tokenizer(chats.OBJECT_ARGUMENTS)
    processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    tokenizer.backend_tokenizer.post_processor = processor
    tokenizer.save_pretrained(tmp_path)
    template = Template(tmp_path, thinking=False)
    documents = to_documents(template, KEEP, Conversation(chat("Q", "A")))
    assert template.start == "<s>"
    assert shown(template, documents) == ["<s>s\nBe kind.</s>\n<s>u\nQ</s>\n<s>a\n«A</s>»"]


@pytest.mark.parametrize("text", [chats.OBJECT_ARGUMENTS, chats.TEXT_ARGUMENTS])
def test_tools_reach_the_template_in_the_form_that_it_expects(text, tmp_path):
    template = chats.template(tmp_path, text)
    (rendered,) = shown(template, prepared(template, INPUTS / "tools.jsonl")[1])
    assert '"description": "Next high tide"' in rendered
    assert rendered.endswith(
        '«<think>I need the tide tool.</think>call tide {"port": "Brest"}</s>»\n'
        "<s>t\n14:05</s>\n<s>a\n«At 14:05.</s>»"
    )


def test_tools_that_the_template_would_leave_out_are_counted(template):
    tally, documents = prepared(template, INPUTS / "tools.jsonl")
    assert tally.dropped == {"uses tools": 1} and not documents


def test_sharegpt_tools_keep_their_numbers(tmp_path):
    turns = [("human", "Q"), ("function_call", '{"name": "f", "arguments": {"n": 2.5}}')]
    turns += [("observation", "7"), ("gpt", "A")]
    row = {"conversations": [{"from": who, "value": text} for who, text in turns]}
    (tmp_path / "rows").write_text(json.dumps(row | {"tools": [{"name": "f", "most": 3}]}))
    template = chats.template(tmp_path, chats.OBJECT_ARGUMENTS)
    (rendered,) = shown(template, prepared(template, tmp_path / "rows")[1])
    assert '"function": {"name": "f", "most": 3}' in rendered and '«call f {"n": 2.5}' in rendered


def test_reasoning_that_later_turns_drop_is_still_trained_on(tmp_path):
    template, messages = chats.template(tmp_path, chats.OBJECT_ARGUMENTS), chat("Q", "A", "R", "B")
    messages[1]["reasoning"], messages[3]["thinking"] = "one", "two"
    conversation = ConversationParser({}, {}).conversation({"system": "S", "messages": messages})
    expected = [
        "<s>s\nS</s>\n<s>u\nQ</s>\n<s>a\n«<think>one</think>A</s>»",
        "<s>s\nS</s>\n<s>u\nQ</s>\n<s>a\nA</s>\n<s>u\nR</s>\n<s>a\n«<think>two</think>B</s>»",
    ]
    assert shown(template, to_documents(template, KEEP, conversation)) == expected
    replies = ["<think>one</think>A</s>", "<think>two</think>B</s>"]
    assert rewritten(template, conversation, replies, tmp_path) == expected


@pytest.mark.parametrize(
    ("opening", "expected"),
    [
        ("{% if add_generation_prompt %}[S]{% endif %}", "[S]<s>u\nQ</s>\n<s>a\n«Two</s>»"),
        ("", "<s>u\nQ</s>\n<s>a\n<none>«Two</s>»"),
    ],
)
def test_a_reply_follows_the_servers_prompt_where_history_looks_different(
    opening, expected, tmp_path
):
    closing = "" if opening else "{% if add_generation_prompt %}<none>{% endif %}"
    template = chats.template(tmp_path, opening + tiny.TEMPLATE + closing)
    documents = to_documents(template, KEEP, Conversation(chat("Q", "Two")))
    assert shown(template, documents) == [expected]


def test_a_thought_that_is_cut_off_is_no_answer_to_go_on_from(template, tmp_path):
    found = rewritten(template, Conversation(chat("Q", "old", "R")), ["<think>cut"], tmp_path)
    assert found == ["<s>u\nQ</s>\n<s>a\n«<think>cut»"]


def test_a_templates_date_is_fixed(tmp_path):
    template = chats.template(tmp_path, "{{ strftime_now('%F') }}" + tiny.TEMPLATE)
    assert template.render(Conversation(chat("Q"))).startswith("2026-01-01<s>")


def test_a_conversation_is_rewritten_turn_by_turn(template, tmp_path):
    conversation, replies = (
        Conversation(chat("Q", "old", "R", "old", "S")),
        ["A</s>", "cut", "C</s>"],
    )
    whole = "<s>u\nQ</s>\n<s>a\n«A</s>»\n<s>u\nR</s>\n<s>a\n«cut»</s>\n<s>u\nS</s>\n<s>a\n«C</s>»"
    assert rewritten(template, conversation, replies, tmp_path) == [whole]
    short = rewritten(template, conversation, replies, tmp_path, max_length=30)
    assert short == [whole[: whole.index("cut»") + 4]]


def test_a_recorded_result_stays_with_its_recorded_call(tmp_path):
    template = chats.template(tmp_path, chats.OBJECT_ARGUMENTS)
    conversation = ConversationParser({}, {}).conversation(
        json.loads((INPUTS / "tools.jsonl").read_text())
    )
    first, second = rewritten(template, conversation, ["call other</s>", "Soon.</s>"], tmp_path)
    assert first.endswith("«call other</s>»") and "other" not in second
    assert second.endswith('{"port": "Brest"}</s>\n<s>t\n14:05</s>\n<s>a\n«Soon.</s>»')


def test_plain_text_is_for_targets_without_a_template(template, tmp_path):
    text = Conversation(chat("abcdefghijkl"), plain=True)
    for data in (KEEP, DataConfig()):
        with pytest.raises(Unusable, match=r"columns: \{prompt: text\}"):
            to_documents(template, data, text)
    bare = chats.template(tmp_path / "bare", None)
    kept = to_documents(bare, DataConfig(replies="keep", max_length=8), text)
    assert shown(bare, kept) == ["a«bcdefgh»", "i«jkl»"]
    assert rewritten(bare, text, ["XY"], tmp_path, max_length=10) == ["abcde«XY»"]
    assert shown(bare, to_documents(bare, KEEP, Conversation(chat("Q", "A")))) == ["Q«\nA</s>»"]


def test_thinking_reaches_the_template(template, tmp_path):
    thinking, asked = chats.template(tmp_path, thinking=True), Conversation(chat("Hi"))
    assert thinking.prompt(asked) == template.prompt(asked) + template.encode("hm")


def test_the_target_writes_its_own_prompts_inside_the_user_turn(template):
    assert template.decode_raw(template.user_turn("Why")) == "<s>u\nWhy"


def test_the_mask_token_is_an_unused_row_and_never_padding(template):
    used = np.zeros(tiny.VOCABULARY, bool)
    assert template.spare_token(used) == tiny.SPARE
    used[[tiny.SPARE, 255]] = True
    assert template.spare_token(used) == 254  # rows from 259 up have no token, and no training
    used[:256] = True
    assert template.spare_token(used) is None
