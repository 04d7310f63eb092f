"""Logs and exports as tools write them, against twins that say the same in plain messages."""

import gzip
import json

import chats
import pandas as pd
import pytest
from chats import INPUTS, chat, jsonl, prepared, shown

from dflash.errors import UserError

TRAFFIC = INPUTS / "traffic"
TWINS = {path.name.removesuffix("_twin.jsonl"): path for path in TRAFFIC.glob("*_twin.jsonl")}
ONLY_KEPT = "streamed_response", "errors_and_redactions", "prefilled_reply"
# As Qwen3's: reasoning is shown only since the user last spoke, and an empty one in the last turn.
TEMPLATE = (
    "{% set roles = messages | map(attribute='role') | list | reverse | list %}"
    "{% set last = messages | length - 1 - roles.index('user') %}"
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.index0 > last and (loop.last or m.reasoning_content) %}"
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if not enable_thinking %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    tokenizer, folder = chats.tiny.tokenizer(TEMPLATE), tmp_path_factory.mktemp("tokenizer")
    tokenizer.add_special_tokens({"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"})
    tokenizer.save_pretrained(folder)
    return chats.Template(folder, thinking=True)


def texts(template, path, replies="keep", **settings):
    documents = prepared(template, path, replies=replies, **settings)[1]
    return sorted(zip(shown(template, documents), (one.conversation for one in documents)))  # noqa: B905


def of_rows(template, folder, rows, **settings):
    (folder / "rows.jsonl").write_text(jsonl(rows))
    return texts(template, folder / "rows.jsonl", **settings)


@pytest.mark.parametrize("name", sorted(TWINS))
def test_an_input_gives_its_twins_documents(name, template):
    (path,) = TRAFFIC.glob(f"{name}.json*")
    for replies in ["keep", *["generate"] * (name not in ONLY_KEPT)]:
        assert texts(template, path, replies) == texts(template, TWINS[name], replies) != []


@pytest.mark.parametrize("name", sorted(TWINS))
def test_so_does_a_copy_that_another_program_saved(name, template, tmp_path):
    (path,) = TRAFFIC.glob(f"{name}.json*")
    text, copy = path.read_text(), tmp_path / "copy"
    rows = json.loads(text) if path.suffix == ".json" else list(map(json.loads, text.splitlines()))
    flat = [{k: v if isinstance(v, str) else json.dumps(v) for k, v in r.items()} for r in rows]
    for saved in (
        text.replace("\n", "\r\n").encode("utf-8-sig"),
        text.encode("utf-16"),
        gzip.compress(text.encode()),
        json.dumps({"data": rows}, indent=1, sort_keys=False).encode(),
        jsonl({key.upper(): value for key, value in row.items()} for row in rows).encode(),
        pd.DataFrame(flat).to_parquet(),
        pd.DataFrame(flat).to_csv(index=False).encode(),
    ):
        copy = copy.with_suffix(".csv" if saved[:1].isalpha() and saved[:4] != b"PAR1" else "")
        copy.write_bytes(saved)
        assert texts(template, copy) == texts(template, TWINS[name]), saved[:60]


def test_what_is_dropped_of_a_log_is_counted(template):
    path = TRAFFIC / "errors_and_redactions.jsonl"
    assert prepared(template, path)[0].dropped == {"no reply": 1, "redacted": 2}
    assert prepared(template, path, replies="generate")[0].dropped == {"redacted": 1}
    tally, documents = prepared(template, TRAFFIC / "growing_requests.jsonl")
    assert (tally.read, tally.kept, len(documents)) == (9, 9, 9)


def test_each_request_of_a_log_keeps_its_sampling(template):
    documents = prepared(template, TRAFFIC / "own_sampling.jsonl", replies="generate")[1]
    first, second = (json.loads(one.sampling) for one in documents)
    assert first == {"temperature": 1.0, "top_p": 0.95}
    assert second["temperature"] == 0.7 and "flower" in second["schema"]


ASKED, CALL = chat("Tide?"), {"name": "tide", "arguments": {"port": "Brest"}}
TOOLS = [{"name": "tide", "parameters": {"type": "object"}}]
ANSWERED = {"messages": chat("Tide?", "At six.")}
CALLED = {"messages": [*ASKED, {"role": "assistant", "content": "", "tool_calls": [CALL]}]}


def events(*chunks):
    return "".join(f"event: e\r\ndata:{json.dumps(chunk)}\r\n\r\n" for chunk in chunks)


def delta(reason=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": reason}]}


def piece(**function):
    return delta(tool_calls=[{"index": 0, "function": function}])


def block(kind, **fields):
    return {"type": f"content_block_{kind}", "index": 0, **fields}


SPLIT = delta(content="At "), delta(content="six."), delta("stop"), {"choices": [], "usage": {}}
START, STOP = {"type": "message_start"}, {"type": "message_delta", "delta": {"stop_reason": "end"}}
OUTPUT = [{"role": "assistant", "content": [{"type": "output_text", "text": "At six."}]}]
USE = {"type": "tool_use", "name": "tide", "input": {}}
STREAMS = [
    (list(SPLIT), ANSWERED),
    (jsonl(SPLIT), ANSWERED),
    (": keep-alive\n\n" + events(*SPLIT), ANSWERED),
    (
        events(
            piece(name="tide", arguments='{"port"'),
            piece(arguments=': "Brest"}'),
            delta("tool_calls"),
        ),
        CALLED,
    ),
    (
        events(
            START,
            block("start", content_block={"type": "text", "text": ""}),
            block("delta", delta={"type": "text_delta", "text": "At six."}),
            STOP,
        ),
        ANSWERED,
    ),
    (
        events(
            START,
            block("start", content_block=USE),
            block("delta", delta={"partial_json": '{"port": "Brest"}'}),
            STOP,
        ),
        CALLED,
    ),
    (
        events(
            {"type": "response.created"},
            {"type": "response.completed", "response": {"output": OUTPUT}},
        ),
        ANSWERED,
    ),
]


@pytest.mark.parametrize(("stream", "twin"), STREAMS)
def test_the_chunks_of_a_stream_are_joined(stream, twin, template, tmp_path):
    row = {"request": {"messages": ASKED, "tools": TOOLS}, "response": stream}
    assert of_rows(template, tmp_path, [row]) == of_rows(
        template, tmp_path, [twin | {"tools": TOOLS}]
    )


COMPLETION = {"choices": [{"message": {"content": "At six."}, "finish_reason": "stop"}]}
TREE = {
    "root": {"parent": None, "message": None},
    "a": {
        "parent": "root",
        "message": {"author": {"role": "user"}, "content": {"parts": ["Tide?"]}},
    },
    "b": {
        "parent": "a",
        "message": {"author": {"role": "assistant"}, "content": {"parts": ["At six."]}},
    },
}
SPELLINGS = [
    [{"inputs": {"messages": ASKED}, "outputs": COMPLETION}],
    [
        {
            "attributes": {
                "input.value": json.dumps({"messages": ASKED}),
                "output.value": json.dumps(COMPLETION),
            }
        }
    ],
    [{"Input": json.dumps({"kwargs": {"history": ASKED}}), "Output": '"At six."'}],
    [{"mapping": TREE, "current_node": "b"}],
    [
        {
            "messages": [
                {"type": kind, "data": {"content": text}}
                for kind, text in (("human", "Tide?"), ("ai", "At six."))
            ]
        }
    ],
    [
        {"from": "human", "value": "Tide?", "chat_id": 1},
        {"from": "gpt", "value": "At six.", "chat_id": 1},
    ],
    [
        {
            "request": {"messages": chat("Tide?", "At")},
            "response": {"role": "assistant", "content": " six."},
        }
    ],
    [{"request": ANSWERED, "response": COMPLETION}],
]


@pytest.mark.parametrize("rows", SPELLINGS)
def test_other_tools_spell_the_same_things_otherwise(rows, template, tmp_path):
    assert of_rows(template, tmp_path, rows) == of_rows(template, tmp_path, [ANSWERED])


@pytest.mark.parametrize(
    "fields",
    [
        {"response": events(*SPLIT[:2])},
        {"response": events(SPLIT[0], {"error": "overloaded"}, delta("stop"))},
        {"response": "Try again later.", "status": "failure"},
        {"response": "<html><head><title>504 Gateway Time-out</title>"},
        {"response_body": "upstream connect error"},
        {"response": "[REDACTED]"},
    ],
)
def test_a_call_that_failed_trains_nothing_and_stops_nothing(fields, template, tmp_path):
    assert of_rows(template, tmp_path, [{"request": {"messages": ASKED}, **fields}]) == []


def test_json_that_is_no_request_stays_text(template, tmp_path):
    prompt, reply = json.dumps({"ticket": {"messages": ASKED}}), 'data: {"n": 1}'
    plain = of_rows(template, tmp_path, [{"messages": chat(prompt, reply)}])
    assert of_rows(template, tmp_path, [{"input": prompt, "output": reply}]) == plain


def test_the_advice_for_a_traced_function_without_messages_works(template, tmp_path):
    rows = [{"input": json.dumps({"args": ["Tide?"], "kwargs": {}}), "output": "At six."}]
    with pytest.raises(UserError, match=r"columns: \{prompt: input.args.0\}"):
        of_rows(template, tmp_path, rows)
    followed = of_rows(template, tmp_path, rows, columns={"prompt": "input.args.0"})
    assert followed == of_rows(template, tmp_path, [ANSWERED])


def test_an_oversized_first_row_costs_only_itself(template, tmp_path):
    (tmp_path / "a").write_text(jsonl([{"prompt": "x" * 2**23}, ANSWERED]))
    tally = prepared(template, tmp_path / "a")[0]
    assert (tally.kept, tally.dropped) == (1, {"too large": 1})


@pytest.mark.parametrize("text", ["", "prompt,response\n"])
def test_an_empty_file_is_named_only_if_there_is_no_other(text, template, tmp_path):
    (empty := tmp_path / "a.csv").write_text(text)
    with pytest.raises(UserError, match="it is empty"):
        prepared(template, empty)
    files = [(empty, None), (TWINS["one_conversation"], None)]
    assert any(chats.Preparation(files, chats.DataConfig(), template).shards())
