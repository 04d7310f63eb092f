"""Small inputs that stand for large ones. benchmarks/limits.py gives their time and memory."""

import io
import re
from pathlib import Path

import chats
import limits
import plans
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny

from dflash.config import Config, DataConfig
from dflash.data.conversations import Conversation
from dflash.engines.deployment import Deployment
from dflash.errors import UserError
from dflash.planning.overlays import known_keys
from dflash.planning.paths import Paths
from dflash.planning.records import ExportRecord
from dflash.reporting.card import write_card
from dflash.tokens.documents import to_documents


def numbers(section=Config, prefix=""):
    for name, field in section.model_fields.items():
        if hasattr(field.annotation, "model_fields"):
            yield from numbers(field.annotation, f"{prefix}{field.alias or name}.")
        elif re.search(r"\bint\b", str(field.annotation)) and "dict" not in str(field.annotation):
            yield prefix + name


def test_every_size_has_an_upper_limit():
    keys = set(numbers()) - {
        "drafter.mask_token_id",
        "drafter.full_layers",
    }  # the target's to judge
    assert len(keys) > 30 and keys < set(known_keys())
    for key in keys:
        section, _, name = key.rpartition(".")
        value = [2**70] if name == "target_layers" else 2**70
        with pytest.raises(UserError, match=rf"{key}: .*should be less than"):
            plans.config(**{section: {name: value}} if section else {name: value})


def test_a_power_of_ten_is_a_number_where_one_is_wanted():
    config = plans.config(name="1e4", train={"steps": "1e4"}, data={"max_rows": "2.5e3"})
    assert (config.name, config.train.steps, config.data.max_rows) == ("1e4", 10000, 2500)
    with pytest.raises(UserError, match=r"train\.steps"):
        plans.config(train={"steps": "1.55e1"})


@pytest.mark.parametrize("name", limits.CASES)
def test_an_input_past_a_limit_is_refused(name, target_folder, tmp_path):
    write, read, message = limits.CASES[name]
    write(tmp_path / "input")
    with pytest.raises(UserError, match=message):
        read(tmp_path / "input", chats.Template(target_folder, False))


def test_rows_beside_a_large_one_are_read(target_folder, tmp_path):
    sink = io.BytesIO()
    pq.write_table(pa.table({"prompt": ["a", "x" * 2**26, "b"]}), sink, compression="none")
    (tmp_path / "a").write_bytes(sink.getvalue())
    tally, _ = chats.prepared(
        chats.Template(target_folder, False), tmp_path / "a", replies="generate"
    )
    assert (tally.kept, tally.dropped) == (2, {"too large": 1})


def test_a_long_reply_is_cut_without_encoding_all_of_it(target_folder, monkeypatch):
    template, lengths = chats.Template(target_folder, False), []
    whole, encode = template.encode("<s>u\nQ</s>\n<s>a\n" + "ab " * 99), template.encode
    monkeypatch.setattr(template, "encode", lambda text: lengths.append(len(text)) or encode(text))
    data = DataConfig(replies="keep", max_length=64)
    (document,) = to_documents(template, data, Conversation(chats.chat("Q", "ab " * 10**6)))
    assert document.tokens.tolist() == whole[:64] and sum(lengths) < 10**4


def test_a_folders_name_is_only_text_in_the_card(in_a_folder):
    name = "<img src=x onerror=a>\n<b>![i](u)|"
    Path(name).mkdir()
    config, spec = plans.config(target={"model": name}), tiny.spec()
    export = ExportRecord(parameters=1, target=config.target, spec=spec)
    deployment = Deployment.of(config, "", spec, Paths("x", {}, False))
    write_card(Path("results/x/drafter"), config, deployment, export)
    lines = Path("results/x/drafter/README.md").read_text().splitlines()
    prose = "\n".join(line for line in lines if not line.startswith("    "))
    assert "&lt;img" in prose and "<" not in prose and "![i]" not in prose
