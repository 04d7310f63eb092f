"""Data files as people save them: each reads as the clean one does, or says what is wrong."""

import csv
import gzip
import io
import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chats import INPUTS, chat, jsonl, prepared

from dflash.config import DataConfig
from dflash.data import files
from dflash.data.conversations import Conversation, ConversationParser
from dflash.data.reader import Tally, read_conversations
from dflash.data.values import MAX_EXAMPLE_CHARACTERS
from dflash.errors import UserError
from dflash.tokens.preparation import check_dropped
from dflash.tokens.shards import Digest
from dflash.tokens.template import Template

PAIRS = [
    ("007", "NA"),
    ('Écris « a;b,c\td|e » "f".\nprompt\n\n  こんにちは ', "4.50"),
    ("null", "[1, 2]"),
    ("=1+1", "true"),
]
CLEAN = [Conversation(chat(*pair)) for pair in PAIRS]
ROWS = [{"prompt": prompt, "response": response} for prompt, response in PAIRS]
CHATS = [{"messages": chat(*pair)} for pair in PAIRS]


def table(rows=ROWS, header=None, **options):
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n", **options)
    writer.writerows([header or list(rows[0]), *(row.values() for row in rows)])
    return text.getvalue()


def columnar(rows, form):
    data, sink = pa.Table.from_pylist(rows), io.BytesIO()
    with form(sink, data.schema) as writer:
        writer.write_table(data)
    return sink.getvalue()


TEXTS = {
    "jsonl": jsonl(ROWS),
    "jsonl with blank rows": "\n \n" + jsonl(CHATS).replace("}]}\n", "}]}\n\n"),
    "jsonl of lists": jsonl(chat(*pair) for pair in PAIRS),
    "jsonl encoded twice": json.dumps([json.dumps(row) for row in ROWS]),
    "json": json.dumps(CHATS),
    "json indented": json.dumps(ROWS, indent=2),
    "json under a title": f"Exported on Monday\n```json\n{json.dumps(ROWS, indent=2)}\n```\n",
    "json with a row a line": "[\n" + jsonl(ROWS).replace("}\n{", "},\n{") + "]",
    "json objects indented": "\n".join(json.dumps(row, indent=1) for row in CHATS),
    "json in an envelope": json.dumps({"version": 1, "data": ROWS}, indent=1),
    "json with a number": jsonl(ROWS).replace('"4.50"', "4.50"),
    "case and padding": jsonl(CHATS).replace('"role"', '" Role"').replace('"user"', '"USER "'),
    "sharegpt": jsonl(
        {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]}
        for q, a in PAIRS
    ),
    "messages as a string": jsonl({"messages": json.dumps(chat(*pair))} for pair in PAIRS),
    "csv": table(),
    "csv with semicolons": "sep=;\n" + table(delimiter=";") + ";\n\n",
    "tsv": table(header=[" Question", "ANSWER "], delimiter="\t"),
    "bars, all quoted": table(delimiter="|", quoting=csv.QUOTE_ALL),
    "csv with a title": "Prompts, exported on Monday\n,\n\n" + table(),
    "csv joined": table(ROWS[:2]) + table(ROWS[2:]),
    "csv of json": table([{"id": 1, "messages": json.dumps(chat(*pair))} for pair in PAIRS]),
    "csv from pandas": pd.DataFrame(CHATS).to_csv(),
}
SAVINGS = {
    "utf-8": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "zstd": lambda text: pa.compress(text.encode(), "zstd", asbytes=True),
}


@pytest.fixture
def read(tmp_path):
    def read(content, name="data", tally=None, columns=None, roles=None):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        shapes = ConversationParser(columns or {}, roles or {})
        return list(read_conversations(tmp_path / name, lambda c: c, tally or Tally(), shapes))

    return read


@pytest.fixture(scope="module")
def template(target_folder):
    return Template(target_folder, thinking=False)


@pytest.mark.parametrize("form", TEXTS)
def test_text_in_any_form_and_under_any_name_reads_alike(form, read):
    for save in SAVINGS.values():
        for name in ("data.jsonl", "data.csv", "data.txt", "data.parquet"):
            tally = Tally()
            assert read(save(TEXTS[form]), name, tally) == CLEAN
            assert tally.read == len(CLEAN)


@pytest.mark.parametrize("form", [pq.ParquetWriter, pa.ipc.new_file, pa.ipc.new_stream])
def test_columnar_files(form, read):
    for rows in (ROWS, CHATS):
        assert read(columnar(rows, form), "data.csv") == CLEAN
        assert read(gzip.compress(columnar(rows, form))) == CLEAN
    with pytest.raises(UserError, match="cut short or damaged"):
        read(columnar(ROWS, form)[:-40])


def test_an_array_is_read_across_pieces(read, monkeypatch):
    monkeypatch.setattr(files, "MAX_EXAMPLE_CHARACTERS", 200)
    assert read(json.dumps(CHATS * 20)) == CLEAN * 20


def test_the_same_conversations_give_one_digest(template):
    digests = set()
    for path in INPUTS.glob("same_*"):
        (tally, documents), digest = prepared(template, path), Digest()
        assert (tally.read, tally.kept) == (3, 3)
        list(map(digest.add, documents))
        digests.add(str(digest))
    assert len(list(INPUTS.glob("same_*"))) == 5 and len(digests) == 1


def test_bad_rows_are_counted_by_reason_with_their_place(template, caplog):
    caplog.set_level("INFO")
    tally, documents = prepared(template, INPUTS / "mixed.jsonl")
    assert (tally.read, tally.kept) == (6, 2)
    assert list(tally.dropped) == ["empty", "broken JSON", "unknown role", "image or other media"]
    assert "mixed.jsonl:5: unknown role: 'narrator'" in caplog.text
    assert "Welcome" not in template.decode_raw(documents[1].tokens)
    assert prepared(template, INPUTS / "mixed.jsonl", roles={"Narrator": "assistant"})[0].kept == 3


def test_a_file_without_text_is_an_error(template):
    with pytest.raises(UserError, match=r"(?s)no_text\.jsonl.*found id, score.*data\.columns"):
        prepared(template, INPUTS / "no_text.jsonl")


def test_losing_all_or_most_rows_is_an_error(template, tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text(jsonl([{"prompt": "x" * 50}] * 60 + [{"prompt": "x"}] * 40))
    with pytest.raises(UserError, match=r"(?s)Every example.*set data\.replies to generate"):
        check_dropped(prepared(template, path)[0], DataConfig())
    tally, _ = prepared(template, path, replies="generate", max_length=32)
    with pytest.raises(UserError, match=r"(?s)60 of 100 examples.*too long"):
        check_dropped(tally, DataConfig())
    check_dropped(tally, DataConfig(max_dropped_fraction=0.6))


@pytest.mark.parametrize(
    ("row", "texts"),
    [
        ({"task_id": "0", "prompt": "Q", "test": "T"}, ["Q"]),
        ({"instruction": "Q", "input": "I", "output": "A"}, ["Q\n\nI", "A"]),
        ({"input": "Q", "output": "A"}, ["Q", "A"]),
        ({"instruction": "R", "output": "B", "history": [["Q", "A"]]}, ["Q", "A", "R", "B"]),
        ({"prompt": [{"role": "user", "content": "Q"}], "response": "A"}, ["Q", "A"]),
        ({"prompt": "other", "messages": chat("Q", "A")}, ["Q", "A"]),
        ({"conversations": {"from": ["human", "gpt"], "value": ["Q", "A"]}}, ["Q", "A"]),
        ({"turns": ["Q", "And then?"]}, ["Q", "", "And then?"]),
        ("Q", ["Q"]),
    ],
)
def test_the_layouts_of_examples(row, texts):
    assert ConversationParser({}, {}).conversation(row).messages == chat(*texts)


def test_a_system_column_is_added_once():
    system = {"role": "system", "content": "S"}
    for messages in (chat("Q"), [system, *chat("Q")]):
        found = ConversationParser({}, {}).conversation({"system": "S", "messages": messages})
        assert found.messages == [system, *chat("Q")]


def test_a_column_map(read):
    text = "Title\n" + table(header=["My Ask", "text"], delimiter=";")
    assert read(text, columns={"prompt": "my ask", "response": "TEXT"}) == CLEAN
    named_like_turns = {"prompt": "content", "response": "role"}
    assert read(table(header=["content", "role"]), columns=named_like_turns) == CLEAN
    rows = [{"talk": [{"who": "me", "said": q}, {"who": "gpt", "said": a}]} for q, a in PAIRS]
    columns = {"messages": "talk", "role": "who", "content": "said"}
    assert read(jsonl(rows), columns=columns, roles={"me": "user"}) == CLEAN


def test_one_column_keeps_its_commas_and_text_its_lines(read):
    found = read('prompt\nOne, two\n"Three\nfour"\n', "a.csv")
    assert found == [Conversation(chat("One, two")), Conversation(chat("Three\nfour"))]
    lines = ["Well, then", "[1] A note", "text"]
    assert read("\n\n".join(lines)) == [Conversation(chat(line), plain=True) for line in lines]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prompt\nÉcris\n".encode("cp1252"), "data:2: not UTF-8: save the file as UTF-8"),
        ('prompt,response\na,b\n"c,d\ne,f\n', "line 3: a quote is out of place"),
        ("prompt,Prompt\na,b\n", "two columns are named prompt"),
        ("ask;say\na;b\n", "found ask, say.*data.columns"),
        (jsonl([{"prompt": "a", "question": "b"}]), "prompt and question differ"),
        (jsonl([{"messages": [{"role": "user", "said": "b"}]}]), "found said.*data.columns"),
        (json.dumps(ROWS, indent=1)[:-30], "broken JSON"),
        (json.dumps(ROWS)[:-1], "cut short"),
        (gzip.compress(jsonl(ROWS).encode())[:-20], "cut short or damaged"),
        (jsonl(ROWS).encode("utf-16")[:-1], "Save it as UTF-8"),
        (b"PK\x03\x04rest", "save the sheet as CSV"),
        ("version https://git-lfs.example/spec/v1\n", "git lfs pull"),
        (b"\x7fELF" + b"\x00\x01\x00\x00" * 9, "it is not JSONL"),
    ],
)
def test_what_cannot_be_read_is_named(content, message, read):
    with pytest.raises(UserError, match=message):
        read(content)


def test_a_row_that_would_be_misread_is_dropped(read):
    tally = Tally()
    assert len(read("prompt,response\na,b\nc, d,e\nTotal: 2\n", tally=tally)) == 1
    assert tally.dropped == {"wrong number of cells": 2}
    damaged = jsonl(ROWS).encode() + b'{"prompt": "\xff"}\n'
    assert read(damaged, tally=tally) == CLEAN and tally.dropped["not UTF-8"] == 1


def test_rows_past_the_limits_are_refused(read):
    deep, large = "[" * 100 + "]" * 100, "x" * MAX_EXAMPLE_CHARACTERS
    rows = [f'{{"prompt": "a", "x": {x}}}\n' for x in (deep, "[" * 10**6, f'"{large}"')]
    tally, turns = Tally(), jsonl([{"messages": chat(*"a" * 2001)}])
    assert read(jsonl(ROWS) + "".join(rows) + turns + jsonl(ROWS), tally=tally) == CLEAN * 2
    assert tally.dropped == {"nested too deeply": 2, "too large": 1, "too many turns": 1}
    for content in (f"prompt\n{large}x\n", f'[{{"prompt": "{large * 4}"}}]'):
        with pytest.raises(UserError, match="too large"):
            read(content)
    with pytest.raises(UserError, match="nested too deeply"):
        read("[" * 10**6)
