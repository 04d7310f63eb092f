"""Logs and other layouts: each gives the tokens of its twin in plain OpenAI messages."""

import json
import re

import chats
import pytest
import yaml
from chats import INPUTS, chat, jsonl, preparation, prepared, shown

from dflash.config import DataConfig
from dflash.errors import UserError
from dflash.tokens.preparation import check_dropped

LAYOUTS = INPUTS / "layouts"
TWINS = sorted(path.name.removesuffix("_twin.jsonl") for path in LAYOUTS.glob("*_twin.jsonl"))
PROMPTS_ALONE = {"openai_batch_input", "input_and_context", "turns_without_roles"}
REFUSED = {"token_rows", "list_of_strings", "one_string_chat", "query_answers"}

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOL = {"name": "tide", "description": "d", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": TOOL}]
SYSTEM, ASKED = {"role": "system", "content": "S"}, {"role": "user", "content": "Q"}
CALLS = [
    {
        "id": f"c{n}",
        "type": "function",
        "function": {"name": "tide", "arguments": f'{{"port": {n}}}'},
    }
    for n in (1, 2)
]
HISTORY = [
    SYSTEM,
    ASKED,
    {"role": "assistant", "content": "Wait.", "reasoning_content": "R1", "tool_calls": CALLS},
    *({"role": "tool", "content": f"T{n}", "tool_call_id": f"c{n}"} for n in (1, 2)),
]
REPLY = {"role": "assistant", "content": "A", "reasoning_content": "R2"}


def parts(kind, text):
    return [{"type": kind, "text": text}]


OPENAI = (
    {"model": "m", "messages": HISTORY, "tools": TOOLS, "temperature": 0},
    {"id": "x", "choices": [{"message": REPLY | {"refusal": None}, "finish_reason": "stop"}]},
)
RESPONSES = (
    {
        "instructions": "S",
        "tools": [{"type": "function"} | TOOL],
        "reasoning": {"effort": "low"},
        "text": {"format": {"type": "text"}},
        "input": [
            {"role": "user", "content": parts("input_text", "Q")},
            {"type": "reasoning", "summary": [], "content": parts("reasoning_text", "R1")},
            {"type": "message", "role": "assistant", "content": parts("output_text", "Wait.")},
            *({"type": "function_call", "call_id": c["id"]} | c["function"] for c in CALLS),
            *(
                {"type": "function_call_output", "call_id": f"c{n}", "output": f"T{n}"}
                for n in (1, 2)
            ),
        ],
    },
    {
        "status": "completed",
        "output": [
            {"type": "reasoning", "summary": parts("summary_text", "R2")},
            {"type": "message", "role": "assistant", "content": parts("output_text", "A")},
        ],
    },
)
USES = [{"type": "tool_use", "id": f"c{n}", "name": "tide", "input": {"port": n}} for n in (1, 2)]
RESULTS = [
    {"type": "tool_result", "tool_use_id": f"c{n}", "content": parts("text", f"T{n}")}
    for n in (1, 2)
]
ANTHROPIC = (
    {
        "system": parts("text", "S"),
        "thinking": {"type": "enabled", "budget_tokens": 99},
        "tools": [{"name": "tide", "description": "d", "input_schema": SCHEMA}],
        "messages": [
            ASKED,
            {
                "role": "assistant",
                "content": [{"type": "thinking", "thinking": "R1"}, *parts("text", "Wait."), *USES],
            },
            {"role": "user", "content": RESULTS},
        ],
    },
    {
        "type": "message",
        "role": "assistant",
        "stop_reason": "end_turn",
        "content": [{"type": "thinking", "thinking": "R2"}, *parts("text", "A")],
    },
)
ENVELOPES = {
    "log": lambda asked, said: {"time": 1, "text": "ok", "request": asked, "response": said},
    "as strings": lambda asked, said: {"Request": json.dumps(asked), "Response": json.dumps(said)},
    "with bodies": lambda asked, said: {"request": {"body": asked}, "response": {"body": said}},
    "batch": lambda asked, said: {"custom_id": "1", "body": asked, "response": {"body": said}},
    "results": lambda asked, said: {"custom_id": "1", "params": asked, "result": {"message": said}},
    "flat": lambda asked, said: asked | {"response": said},
}


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    return chats.template(tmp_path_factory.mktemp("tools"), chats.OBJECT_ARGUMENTS, thinking=True)


@pytest.fixture
def file(tmp_path):
    def write(*rows):
        (tmp_path / "rows.jsonl").write_text(jsonl(rows))
        return tmp_path / "rows.jsonl"

    return write


def texts(template, path, **settings):
    tally, documents = prepared(template, path, **settings)
    check_dropped(tally, DataConfig())
    assert not tally.dropped
    return shown(template, documents)


@pytest.mark.parametrize("name", TWINS)
def test_a_layout_gives_its_twins_tokens_or_advice_that_does(name, template, tmp_path):
    if name == "inline_think":  # the other template takes a thought as it was written
        source = (INPUTS / "templates/inline_thought_not_split.jinja").read_text()
        template = chats.template(tmp_path, source, thinking=True)
    path, settings = (
        LAYOUTS / f"{name}.jsonl",
        {"replies": "generate"} if name in PROMPTS_ALONE else {},
    )
    if name in REFUSED:
        with pytest.raises(UserError) as refusal:
            texts(template, path)
        settings = yaml.safe_load(re.search(r"`(columns: .*?)`", str(refusal.value))[1])
    twin = texts(template, LAYOUTS / f"{name}_twin.jsonl", replies=settings.get("replies", "keep"))
    assert texts(template, path, **settings) == twin


@pytest.mark.parametrize("envelope", ENVELOPES)
@pytest.mark.parametrize(
    "api", [OPENAI, RESPONSES, ANTHROPIC], ids=["chat", "responses", "anthropic"]
)
def test_every_apis_log_reads_alike(api, envelope, template, file):
    for replies in ("generate", "keep"):
        twin = texts(
            template, file({"messages": [*HISTORY, REPLY], "tools": TOOLS}), replies=replies
        )
        one = preparation(template, file(ENVELOPES[envelope](*api)), replies=replies)
        assert shown(template, next(one.shards())) == twin and not one.parser.columns.unread
    assert twin[0].endswith(
        '«<think>R1</think>Wait.call tide {"port": 1}call tide {"port": 2}</s>»\n'
        "<s>t\nT1</s>\n<s>t\nT2</s>\n<s>a\n«<think>R2</think>A</s>»"
    )


def test_a_logs_faults(template, file):
    def log(response, **more):
        return {"request": {"messages": [ASKED]} | more, "response": response}

    def cut(message):
        return log({"choices": [{"message": message, "finish_reason": "length"}]})

    path = file(
        cut({"content": "Half a sen"}),
        cut({"content": None, "reasoning": "Half a tho"}),
        log({"error": {"message": "overloaded"}}),
        log(OPENAI[1], previous_response_id="r1"),
        {"custom_id": "1", "response": {"body": OPENAI[1]}},
    )
    tally, documents = prepared(template, path)
    assert [text[text.index("«") :] for text in shown(template, documents)] == ["«Half a sen»"]
    assert tally.dropped.keys() == {
        "cut off in a thought or a call",
        "no reply",
        "earlier turns are missing",
        "a batch's output has no prompts",
    }
    assert prepared(template, path, replies="generate")[0].kept == 3


def test_requests_for_embeddings_are_no_prompts(template, file):
    asked = {"input": "A passage."}
    path = file(
        {"request": asked, "response": {"object": "list", "data": [{"embedding": [0.1]}]}},
        {"request": asked | {"encoding_format": "base64"}},
        {"custom_id": "1", "url": "/v1/embeddings", "body": asked},
        {"custom_id": "2", "url": "/v1/responses", "body": asked},
    )
    tally, _ = prepared(template, path, replies="generate")
    assert (tally.kept, tally.dropped) == (1, {"a request for embeddings": 3})


def test_a_turn_of_no_weight_is_context_alone(template, tmp_path):
    (kept,) = texts(template, LAYOUTS / "weight_zero.jsonl")
    assert re.findall("«(.*?)»", kept) == ["The birch.</s>"] and "The oak." in kept
    (asked,) = texts(template, LAYOUTS / "weight_zero.jsonl", replies="generate")
    assert kept.startswith(f"{asked}«")


def test_paths_lead_through_objects_lists_and_json_text(template, file):
    twin = texts(template, file({"messages": [SYSTEM, *chat("Q", "A")]}))
    row = {
        "Log": json.dumps({"in": {"Ask": "Q"}, "out": ["x", "A"]}),
        "a.b": "S",
        "input": {"n": 1},
    }
    columns = {"prompt": "log.in.ask", "response": "log.out[-1]", "system": "a.b", "input": None}
    assert texts(template, file(row), columns=columns) == twin
    with pytest.raises(UserError, match=r"prompt: log\.in\.asks, which matches nothing"):
        texts(template, file({"log": row["Log"]}), columns={"prompt": "log.in.asks"})


@pytest.mark.parametrize(
    "unused",
    [
        {"answer": ["Ann", "Anne"]},
        {"answer": "a", "output": "b"},
        {"answer": True, "reasoning": ["a"]},
        {"Note": "a", "note": "b"},
        {"response": [{"role": "narrator"}]},
    ],
)
def test_a_column_that_is_not_used_drops_no_row(unused, template, file):
    twin = texts(template, file({"prompt": "Q"}), replies="generate")
    assert texts(template, file({"prompt": "Q"} | unused), replies="generate") == twin


def test_columns_that_matter_and_are_not_read_are_reported(template, file):
    def unread(**settings):
        one = preparation(template, path, **settings)
        list(one.shards())
        return one.parser.columns.unread

    row = {"prompt": "Q", "id": "7", "apis": json.dumps(TOOLS), "meta": {"sys_prompt": "S", "n": 1}}
    path = file(row | {"model_reply": "A"})
    assert unread(replies="generate") == {"apis": "tools", "meta.sys_prompt": "system"}
    assert unread(columns={"tools": "apis", "system": "none"}) == {"model_reply": "response"}


def test_a_null_that_means_something_stays(template, file):
    tool = TOOL | {"parameters": {"properties": {"port": {"type": "string", "default": None}}}}
    call = {"role": "assistant", "tool_calls": [{"name": "tide", "arguments": {"port": None}}]}
    (text,) = texts(template, file({"messages": [ASKED, call], "tools": [tool]}))
    assert '"default": null' in text and '«call tide {"port": null}' in text


def test_copies_are_counted_and_capped(template, file):
    path = file(*({"prompt": f"Q{n % 2}", "response": f"A{n % 4}"} for n in range(8)))
    for settings, kept, duplicates in [({}, 8, 4), ({"replies": "generate"}, 8, 6)]:
        one = preparation(template, path, **settings)
        assert (len(next(one.shards())), one.duplicates) == (kept, duplicates)
    assert prepared(template, path, max_copies=1)[0].dropped == {"over data.max_copies": 4}
    assert prepared(template, path, max_copies=3, replies="generate")[0].kept == 6


def test_a_pilots_sample_is_seeded_whole_and_from_all_of_the_file(template, file):
    path = file(*({"prompt": f"{n:03}" + "x" * 99 * (n % 2)} for n in range(400)))

    def sample(**settings):
        tally, documents = prepared(template, path, replies="generate", max_length=64, **settings)
        check_dropped(tally, DataConfig())
        return [int(re.search(r"\d+", text)[0]) for text in shown(template, documents)]

    first = sample(max_rows=20)
    assert len(first) == 20 and first == sorted(first) and first[0] < 100 < 300 < first[-1]
    assert first == sample(max_rows=20) != sample(max_rows=20, seed=1)
    assert set(first) < set(sample(max_rows=40)) and sample(max_rows=999) == sample()
    quarter = sample(share=0.25)
    assert 35 < len(quarter) < 65 and quarter != sample(share=0.25, seed=1)  # of the 200 usable
    assert set(quarter) < set(sample(share=0.5))
    assert set(sample(share=0.25, max_rows=20)) == set(quarter) & set(first)
