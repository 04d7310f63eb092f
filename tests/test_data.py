"""Shards, and the plan of rows."""

import errno
import itertools
from unittest.mock import Mock

import numpy as np
import pytest
import tiny

from dflash.errors import Damaged, UserError
from dflash.planning.overlays import parse_config
from dflash.planning.topology import Layout
from dflash.tokens import shards
from dflash.tokens.packing import pack
from dflash.tokens.shards import Corpus, Document, Shard, shard_path, write_shard
from dflash.training.sampler import RowSampler, node_rows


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
        patch.setattr(shards, "VERSION", shards.VERSION + 1)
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
    spans = np.array([(document, 0, 0, 50) for document in range(documents)])
    return RowSampler(parse_config(settings), spans, held)


def test_a_resumed_plan_is_the_rest_of_the_whole_one():
    whole = list(plan().groups(0))
    for done in (1, 7, 13, 29):
        rest = list(plan().groups(done))
        assert rest == whole[-len(rest) :] and rest[0][0].seed[1] == done + 1
    assert whole != list(plan(seed=1).groups(0))
    trained = {s[0] for group in whole for row in group if len(row.seed) > 1 for s in row.excerpts}
    assert trained == set(range(40)) - {3, 7}


@pytest.mark.parametrize(
    ("prompts", "drawn", "held"),
    [
        ([1], False, []),
        ([1], True, []),
        ([1, 2, 3], False, [2]),
        ([1, 2, 3], True, [2]),
        ([3, 1, 3, 2, 3], False, [0, 2, 4]),
        ([3, 3], False, []),
    ],
)
def test_very_little_data_validates_on_a_prompt_that_is_never_trained_on(
    prompts, drawn, held, tmp_path
):
    supervised = np.array([False, False, True, True])
    documents = [
        Document(np.array([9, prompt, reply, 0], np.int32), supervised, drawn)
        for reply, prompt in enumerate(prompts)
    ]
    write_shard(shard_path(tmp_path, 0), documents)
    small = plan(len(prompts), np.flatnonzero(Corpus(tmp_path, 1).validation))
    assert [span.document for row in small.validation for span in row.excerpts] == held
    assert small.training.tolist() == sorted({*range(len(prompts))} - {*held})


def test_every_row_goes_to_one_rank_of_one_node():
    groups, layout = list(plan().groups(0)), Layout(targets=1, drafters=3, gpus=0, nodes=2)
    nodes = [list(node_rows(groups, node, layout)) for node in (0, 1)]
    for owner in range(6):
        taken = [row for _, rank, row in nodes[owner // 3] if rank == owner]
        assert taken == [row for group in groups for row in group[owner::6]]
    assert all([number for number, _, _ in rows] == list(range(len(rows))) for rows in nodes)
