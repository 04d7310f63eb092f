"""Each request's own sampling: from the log to the engines, the stored text and the verdict."""

import json
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from chats import chat, jsonl, prepared
from trained import engine, requests
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from dflash.config import DataConfig
from dflash.data.conversations import ConversationParser
from dflash.engines.decoder import SpeculativeDecoder
from dflash.engines.interface import Request
from dflash.target.agreement import count_agreement
from dflash.tokens.dialogue import Dialogue
from dflash.tokens.documents import CUT_REPLIES, LATE_TURNS
from dflash.tokens.sampling import Sampling
from dflash.tokens.shards import Document
from dflash.tokens.template import Template

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer", "maximum": 9}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
HELD = {"schema": json.dumps(SCHEMA)}


def stated(**fields):
    example = {"request": {"messages": chat("Hi"), **fields}}
    return ConversationParser({}, {}).conversation(example).sampling


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"temperature": 0, "top_p": None}, {"temperature": 0}),
        ({"Temperature": "0.7", "top_k": -1}, {"temperature": 0.7, "top_k": 0}),
        ({"max_tokens": 9, "max_completion_tokens": 7.0}, {"max_new_tokens": 7}),
        ({"extra_body": '{"top_k": 20}', "top_p": 0.5}, {"top_k": 20, "top_p": 0.5}),
        ({"temperature": 21.5, "top_p": "high", "max_tokens": float("nan")}, {}),
        ({"response_format": {"type": "text"}, "tools": TOOLS, "tool_choice": "auto"}, {}),
        ({"response_format": {"type": "json_object"}}, {"schema": '{"type": "object"}'}),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, HELD),
        ({"text": {"format": {"type": "json_schema", "schema": SCHEMA}}}, HELD),
        ({"structured_outputs": {"json": json.dumps(SCHEMA)}}, HELD),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}}, HELD),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "f"}}, HELD),
    ],
)
def test_a_requests_sampling_is_read(fields, expected):
    assert stated(**fields) == expected


def test_a_required_call_may_be_to_any_tool():
    import jsonschema

    schema = json.loads(stated(tools=TOOLS, tool_choice="required")["schema"])
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    assert is_valid([{"name": "f", "parameters": {"n": 3}}])
    assert not any(map(is_valid, [[], [{"name": "f", "parameters": {"n": 10}}], [{"name": "g"}]]))


def test_the_config_wins_over_the_request_and_that_over_the_target(target_folder, tmp_path):
    def chosen(of_target, logged, **settings):
        (folder / "generation_config.json").write_text(json.dumps(of_target))
        rules = Template(folder, False).rules(DataConfig(**settings))
        return *rules.sampling(logged).stated.values(), rules.limit(logged)

    folder = shutil.copytree(target_folder, tmp_path / "target")
    usual = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "max_new_tokens": 99}
    assert chosen({}, {}) == chosen({}, {"top_p": 0.5}) == (0, 1, 0, 256)
    assert chosen({"do_sample": True}, {}, default_new_tokens=7) == (1, 1, 0, 7)
    assert chosen({}, {}, default_temperature=0.7)[0] == 0.7
    assert chosen({}, {"temperature": 0}, default_temperature=0.7)[0] == 0
    assert chosen(usual, {}, default_temperature=0.7) == chosen(usual, {}) == (0.6, 0.95, 20, 99)
    assert chosen(usual, {"temperature": 1, "max_new_tokens": 5}) == (1, 0.95, 20, 5)
    assert chosen(usual, {"temperature": 0}) == (0, 1, 0, 99)
    assert chosen(usual, usual, temperature=2, top_k=0, max_new_tokens=8) == (2, 0.95, 0, 8)
    assert chosen({}, HELD)[3] == HELD["schema"] and len(chosen({}, HELD, schemas=False)) == 4


def test_speculation_keeps_the_law_of_each_requests_own_sampling(target, export):
    """The second token is the first that a draft can stand for. transformers gives its law."""
    model, prompt, count = tiny.language_model(), requests(1)[0].prompt, 1500
    with torch.no_grad():
        pairs = torch.tensor([[*prompt, token] for token in range(tiny.VOCABULARY)])
        logits = model(pairs).logits[:, -2:].flatten(0, 1)
    kinds = [Sampling(0.2, top_p=0.7), Sampling(0.6, top_k=3), Sampling(0.3, top_p=0.8, top_k=6)]
    asked = [Request(prompt, 3, kind, (seed,)) for seed in range(count) for kind in kinds]
    replies = engine(target, export("dflash")).decode(asked)
    for number, kind in enumerate(kinds):
        scores = TemperatureLogitsWarper(kind.temperature)(None, logits)
        scores = TopKLogitsWarper(kind.top_k or tiny.VOCABULARY)(None, scores)
        laws = TopPLogitsWarper(kind.top_p)(None, scores).softmax(-1).unflatten(0, (-1, 2))
        exact, own = count * (laws[0, 0] @ laws[:, 1]).numpy(), replies[number :: len(kinds)]
        assert 0.02 < np.mean([reply.commits[0] > 1 for reply in own]) < 0.98
        seen = np.bincount([reply.tokens[1] for reply in own], minlength=tiny.VOCABULARY)
        assert (abs(seen - exact) < 4 * np.sqrt(exact) + 3).all() and not seen[exact == 0].any()


def test_the_targets_own_sampled_text_agrees_as_often_as_expected(target):
    sampling, prompt = Sampling(0.3, top_k=5), list(range(40, 50))
    asked = [Request(prompt, 200, sampling, (seed,)) for seed in range(4)]
    texts = (prompt + reply.tokens for reply in SpeculativeDecoder(target).decode(asked))
    documents = [Document(np.array(text, np.int32), np.arange(210) >= 10) for text in texts]
    agreed, expected = np.sum([count_agreement(target, one, sampling) for one in documents], 0)
    assert agreed == pytest.approx(expected, rel=0.1) and agreed < 0.6 * 800


def test_a_schema_holds_the_last_reply_alone_and_every_cut_is_counted(target_folder, tmp_path):
    template, path = Template(target_folder, False), tmp_path / "log.jsonl"
    asked = {"messages": chat("A", "a", "B", "b", "C" * 40), "max_tokens": 9}
    path.write_text(jsonl([asked | {"response_format": {"type": "json_object"}}]))
    (opening,) = prepared(template, path, replies="generate")[1]

    def played(max_length):
        dialogue, schemas = Dialogue(template, opening, max_length), []
        while dialogue.open:
            schemas.append(bool(dialogue.stated["schema"]))
            dialogue.answer([50] * min(9, max_length - len(dialogue.document.tokens)))
        return schemas, dialogue.left_out

    assert played(999) == ([False, False, True], {})
    assert played(60) == ([False, False], {LATE_TURNS: 1})
    assert played(14) == ([False], Counter({LATE_TURNS: 2, CUT_REPLIES: 1}))


def test_a_request_leaves_nothing_to_a_servers_defaults():
    request = Request([1], 9, Sampling(0.7, frozenset([2]), 0.9, 20, HELD["schema"]))
    body = request.openai_fields | request.vllm_fields
    assert (body["temperature"], body["top_p"], body["top_k"]) == (0.7, 0.9, 20)
    assert body["response_format"]["json_schema"]["schema"] == SCHEMA
    free = replace(request, sampling=Sampling())
    assert "response_format" not in free.openai_fields and free.vllm_fields["top_k"] == -1
