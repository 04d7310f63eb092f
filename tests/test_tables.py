"""Tables whose header is not plain to see, and tables in other clothes."""

import csv
import io
import random

import pandas as pd
import pytest
from chats import INPUTS

from dflash.data.conversations import ConversationParser
from dflash.data.reader import Tally, read_conversations
from dflash.errors import UserError

CELLS = [
    *[
        "prompt",
        "response",
        "question",
        "text",
        "input",
        "Output",
        "system",
        "messages",
        "NA",
        "007",
    ],
    *["prompt,response", "Memory, input, output, system, and CPU", "question;answer", "a|text"],
    *[
        "x\nprompt,response\ny,z",
        "prompt\tresponse",
        'say "prompt"',
        '"',
        "a\n\ntext\n",
        "Écris « a »",
    ],
    *["Why is the sky blue?", '{\n"prompt": "a"\n}', "[1, 2]", "One, two"],
]
TITLES = [
    "",
    "",
    "Prompts\n",
    "Prompt\n\n",
    "Exported on Monday, by the desk\n",
    "Author{0}Ada\n{0}\n",
]
HEADERS = [
    ["prompt", "response"],
    ["Question", "ANSWER", "kind"],
    ["id", "instruction", "my note", "output"],
    ["prompt", "kind", "modality"],
    ["Prompt"],
]


def read(path, columns=None, keeps=True):
    tally, parser = Tally(), ConversationParser(columns or {}, {}, keeps)
    found = list(read_conversations(path, lambda c: c.messages, tally, parser))
    assert not tally.dropped, tally.explain()
    return [[message["content"] for message in messages] for messages in found]


@pytest.mark.parametrize(
    ("name", "prompts"),
    [
        (
            "header-stolen-silent.csv",
            "Why is the sky blue?|Write a haiku.|Name a river.|Who wrote Emma?",
        ),
        (
            "header-stolen-prose.csv",
            "Say hello|Name the parts of a computer|Name a river|Name a city",
        ),
        ("list_answer.jsonl", "Who?"),
        ("env_instr.json", "Q0|Q1"),
        ("pandas_default.json", "Q0|Q1|Q2"),
    ],
)
def test_every_row_is_read(name, prompts):
    assert [row[0] for row in read(INPUTS / "tables" / name, keeps=False)] == prompts.split("|")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("quote_swallow.tsv", "line 2: a quote is out of place"),
        ("numpy_repr.csv", "a printed NumPy array"),
    ],
)
def test_or_the_cause_is_named(name, message):
    with pytest.raises(UserError, match=message):
        read(INPUTS / "tables" / name)


@pytest.mark.parametrize("orient", ["columns", "index", "split", "records", "table"])
def test_each_of_pandas_forms(orient, tmp_path):
    rows = [["Q0", "A0"], ["Q1", "A1"]]
    pd.DataFrame(rows, columns=["prompt", "response"]).to_json(tmp_path / "a.json", orient=orient)
    assert read(tmp_path / "a.json") == rows


@pytest.mark.parametrize(
    "lines",
    [
        ["Explain input, output, and errors", "Then, answer"],
        ["Hello,world", "Yes,no"],
        ["First", "input, output", "Last, really"],
        ["Summarize this, text", "Name a river, please"],
    ],
)
def test_prompts_with_commas_are_lines_of_text(lines, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(lines))
    assert read(tmp_path / "a.txt", {"prompt": "text"}) == [[line] for line in lines]


def test_a_row_never_stands_in_for_a_header_of_unknown_names(tmp_path):
    (tmp_path / "a.csv").write_text("My Ask,kind\nWhy?,question\nHow?,text\n")
    with pytest.raises(UserError, match="found my_ask, kind"):
        read(tmp_path / "a.csv")
    assert read(tmp_path / "a.csv", {"prompt": "My Ask"}) == [["Why?"], ["How?"]]


@pytest.mark.parametrize("seed", range(4))
def test_random_tables_read_back(seed, tmp_path):
    rng = random.Random(seed)
    for _ in range(250):
        header, separator = rng.choice(HEADERS), rng.choice(",;\t|")
        rows = [[rng.choice(CELLS) for _ in header] for _ in range(rng.randint(1, 6))]
        rows = [row for row in rows if row != header] or [["a"] * len(header)]
        title = rng.choice(TITLES[:3] if len(header) == 1 else TITLES).format(separator)
        text = io.StringIO(title, newline="")
        text.seek(len(title))
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        separator = "," if len(header) == 1 else separator
        writer = csv.writer(text, delimiter=separator, quoting=quoting, lineterminator="\n")
        for row in [header, *rows]:
            writer.writerows([row, *[[]] * (rng.random() < 0.2)])
        path = tmp_path / rng.choice(["a.csv", "a.tsv"])
        encoding, newline = rng.choice(["utf-8", "utf-8-sig", "utf-16"]), rng.choice(["\n", "\r\n"])
        path.write_text(text.getvalue(), encoding, newline=newline)
        used = [
            i for i, name in enumerate(header) if name not in ("id", "kind", "my note", "modality")
        ]
        assert read(path) == [[row[i] for i in used] for row in rows], text.getvalue()


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("a.csv", "prompt,response\nWhy?,So.\n"),
        ("a.jsonl", '{"prompt": "Why?"}\n'),
        ("a.json", '[\n{"prompt": "Why?"}\n]\n'),
        ("a.txt", "Why?\n"),
    ],
)
def test_a_byte_order_mark_inside_joined_files_is_named(name, part, tmp_path):
    (tmp_path / name).write_bytes(2 * part.encode("utf-8-sig"))
    line = part.count("\n") + 1
    with pytest.raises(UserError, match=f"line {line} begins with a byte-order mark.*separate"):
        read(tmp_path / name)
