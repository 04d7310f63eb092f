"""From files to rows: readers, the template, shards and the plan."""

import errno
import itertools
import json
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import tiny

from dflash.config import DataConfig, parse_config
from dflash.data import shards
from dflash.data.conversations import to_messages
from dflash.data.corpus import Digest, prompt_hash, prompt_hashes
from dflash.data.plan import Plan, node_rows, pack
from dflash.data.readers import Tally, read_conversations
from dflash.data.shards import Shard, write_shard
from dflash.data.template import Template
from dflash.errors import Damaged, UserError
from dflash.prepare import check_losses, to_document
from dflash.runtime.topology import Layout

INPUTS = Path(__file__).with_name("inputs")


@pytest.fixture(scope="module")
def template(target_folder):
    return Template(target_folder, thinking=False)


def prepared(template, path, **settings):
    tally, digest = Tally(), Digest()
    convert = partial(to_document, template, DataConfig(**{"replies": "keep"} | settings))
    for document in read_conversations(path, convert, tally):
        digest.add(document)
    return tally, str(digest)


def chat(*texts):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def test_the_same_conversations_give_one_digest(template, tmp_path):
    clean = INPUTS / "same_messages.jsonl"
    windows = tmp_path / "windows.jsonl"
    windows.write_bytes(b"\xef\xbb\xbf" + clean.read_bytes().replace(b"\n", b"\r\n\r\n"))
    results = [prepared(template, path) for path in (clean, INPUTS / "same_parts.jsonl", windows)]
    assert {(tally.read, tally.kept) for tally, _ in results} == {(3, 3)}
    assert len({digest for _, digest in results}) == 1
    assert prepared(template, clean, replies="generate")[1] != results[0][1]


def test_bad_rows_are_counted_by_reason_with_their_place(template):
    tally, _ = prepared(template, INPUTS / "mixed.jsonl")
    assert (tally.read, tally.kept) == (6, 2)
    assert list(tally.dropped) == ["empty", "broken JSON", "unknown role", "image or other media"]
    assert "mixed.jsonl:5: unknown role: 'narrator'" in tally.explain()


def test_a_file_without_text_is_an_error(template):
    with pytest.raises(UserError, match=r"no_text\.jsonl.*found id, score"):
        prepared(template, INPUTS / "no_text.jsonl")


def test_losing_all_or_most_rows_is_an_error(template, tmp_path):
    path = tmp_path / "rows.jsonl"
    rows = [{"prompt": "x" * 50}] * 60 + [{"prompt": "x"}] * 40
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    with pytest.raises(UserError, match=r"(?s)Every row.*set data\.replies to generate"):
        check_losses(prepared(template, path)[0], DataConfig())
    tally, _ = prepared(template, path, replies="generate", max_length=32)
    with pytest.raises(UserError, match=r"(?s)60 of 100 rows.*too long"):
        check_losses(tally, DataConfig())
    check_losses(tally, DataConfig(max_dropped_fraction=0.6))


@pytest.mark.parametrize(
    ("row", "texts"),
    [
        ({"question": "Q", "answer": "A"}, ["Q", "A"]),
        ({"task_id": "0", "prompt": "Q", "test": "T"}, ["Q"]),
        ({"prompt": [{"role": "user", "content": "Q"}], "response": "A"}, ["Q", "A"]),
        ({"turns": ["Q", "And then?"]}, ["Q"]),
    ],
)
def test_the_forms_of_public_prompt_sets(row, texts):
    assert to_messages(row) == chat(*texts)


def test_a_system_key_and_a_number_are_kept_as_written(tmp_path):
    (tmp_path / "rows").write_text('{"system": "S", "question": "Q", "answer": 4.50}')
    (messages,) = read_conversations(tmp_path / "rows", list, Tally())
    assert messages == [{"role": "system", "content": "S"}, *chat("Q", "4.50")]


def test_tokens_are_the_templates_and_the_mask_is_the_replies_with_their_end(template):
    messages = chat("Hi", "Olá", "More", "No")
    tokens, supervised = template.transcript(messages)
    reference = template.tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"]
    assert tokens.tolist() == reference[:-1]  # without the last line break, which no model writes
    assert template.tokenizer.decode(tokens[supervised]) == "Olá</s>No</s>"
    prompts = [prompt_hash(template.prompt(messages[:turns])) for turns in (2, 4)]
    assert prompt_hashes(shards.Document(tokens, supervised)) == prompts


def test_thinking_reaches_the_template(target_folder, template):
    thinking = Template(target_folder, thinking=True)
    assert thinking.prompt(chat("Hi")) == template.prompt(chat("Hi")) + template.encode("hm")


def test_the_target_writes_its_own_prompts_inside_the_user_turn(template):
    assert template.tokenizer.decode(template.user_turn("Why")) == "<s>u\nWhy"


def test_the_mask_token_is_an_unused_row_and_never_padding(template):
    used = np.zeros(tiny.VOCABULARY, bool)
    assert template.spare_token(used) == tiny.SPARE
    used[[tiny.SPARE, 255]] = True
    assert template.spare_token(used) == 254  # rows from 259 up have no token, and no training
    used[:256] = True
    assert template.spare_token(used) is None


def test_no_damage_to_a_shard_is_read_as_data(tmp_path):
    documents, path = tiny.documents([3, 2]), tmp_path / "shard.arrow"
    write_shard(path, documents, np.concatenate([d.states for d in documents]), "float32")
    whole = path.read_bytes()

    def contents(documents):
        return [(d.tokens.tolist(), d.supervised.tolist(), d.states.tolist()) for d in documents]

    assert contents(Shard(path)) == contents(documents)
    cuts = [whole[:size] for size in range(0, len(whole), 97)]
    flips = [whole[:i] + bytes([whole[i] ^ 0x40]) + whole[i + 1 :] for i in range(0, len(whole), 3)]
    refused = 0
    for damaged in cuts + flips:
        path.unlink()
        path.write_bytes(damaged)
        try:
            assert contents(Shard(path)) == contents(documents)  # the change was in padding
        except Damaged:
            refused += 1
    assert refused > len(flips) * 0.7


def test_a_passing_fault_of_the_system_is_not_damage(tmp_path, monkeypatch):
    with pytest.raises(Damaged):
        Shard(tmp_path / "gone.arrow")
    monkeypatch.setattr(shards.pa, "memory_map", Mock(side_effect=OSError(errno.EMFILE, "files")))
    with pytest.raises(OSError, match="files"):
        Shard(tmp_path / "shard.arrow")


def test_states_are_read_in_place(tmp_path):
    documents, path = tiny.documents([3, 2]), tmp_path / "shard.arrow"
    write_shard(path, documents, np.concatenate([d.states for d in documents]))
    shard = Shard(path)
    assert np.shares_memory(shard[1].states, shard[1].states)


def test_a_shard_from_a_later_release_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shards, "VERSION", 2)
        write_shard(tmp_path / "shard.arrow", tiny.documents([3]))
    with pytest.raises(UserError, match="Upgrade"):
        Shard(tmp_path / "shard.arrow")


@pytest.mark.parametrize("seed", range(3))
def test_packing_uses_each_document_once_and_wastes_little(seed):
    lengths = np.random.default_rng(seed).integers(20, 400, size=2000)
    rows = list(pack(range(2000), lengths, 1024))
    assert sorted(itertools.chain(*rows)) == list(range(2000))
    assert max(lengths[list(row)].sum() for row in rows) <= 1024
    assert lengths.sum() > 0.95 * 1024 * len(rows)


def plan(documents=40, validation=(3, 7), seed=0):
    train = {"steps": 30, "rows_per_step": 4, "row_tokens": 128, "validate_every": 7}
    data = {"self_prompts": 1, "max_length": 128}
    settings = {"name": "x", "seed": seed, "target": {"model": "x"}, "data": data, "train": train}
    held = np.isin(np.arange(documents), validation)
    return Plan(parse_config(settings), np.full(documents, 50), held)


def test_a_resumed_plan_is_the_rest_of_the_whole_one():
    whole = list(plan().groups(0))
    for done in (1, 7, 13, 29):
        rest = list(plan().groups(done))
        assert rest == whole[-len(rest) :] and rest[0][0].seed[1] == done + 1
    assert whole != list(plan(seed=1).groups(0))
    trained = {d for group in whole for row in group if len(row.seed) > 1 for d in row.documents}
    assert trained == set(range(40)) - {3, 7}


@pytest.mark.parametrize(("documents", "flagged", "held"), [(1, [], 0), (1, [0], 0), (3, [], 1)])
def test_very_little_data_still_trains(documents, flagged, held):
    small = plan(documents, flagged)
    assert len(small.validation) == held and len(small.training) == documents - held


def test_every_row_goes_to_one_rank_of_one_node():
    groups, layout = list(plan().groups(0)), Layout(targets=1, drafters=3, gpus=0, nodes=2)
    nodes = [list(node_rows(groups, node, layout)) for node in (0, 1)]
    for owner in range(6):
        taken = [row for _, rank, row in nodes[owner // 3] if rank == owner]
        assert taken == [row for group in groups for row in group[owner::6]]
    assert all([number for number, _, _ in rows] == list(range(len(rows))) for rows in nodes)
