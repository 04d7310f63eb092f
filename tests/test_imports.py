"""Drafters of speculators and TorchSpec, DSpark against NeMo, and dflash-workflow compare."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from trained import GREEDY, engine, requests, transcripts

from dflash.engines.interface import Request
from dflash.errors import UserError
from dflash.formats.weights import load_drafter, save_drafter

PEERS = Path(sys.prefix, "peers")


def ask(peer, export, target, target_folder, folder):
    """For each anchor in a reply: the peer's drafts, and the prompt that gives us that anchor."""
    assert PEERS.exists(), "`make test-full` installs the peers"
    document = max(transcripts(target, requests(4)), key=lambda one: len(one.tokens))
    tokens, script = document.tokens.tolist(), Path(__file__).with_name("peers.py")
    subprocess.run(
        [sys.executable, script, peer, export, target_folder, json.dumps(tokens), folder],
        env=os.environ | {"PYTHONPATH": str(PEERS), "TORCHDYNAMO_DISABLE": "1"},
        check=True,
    )
    drafts = json.loads((folder / "drafts.txt").read_text())
    anchors = [int(at) for at in drafts if document.supervised[int(at) : -1].any()]
    return [(tokens[:at], drafts[str(at)]) for at in anchors if document.supervised[at]]


def first_drafts(target, folder, prompts):
    decoder, blocks = engine(target, folder), []
    propose = decoder.proposer.propose
    decoder.proposer.propose = lambda *a: blocks.append(propose(*a)) or blocks[-1]
    for prompt in prompts:
        decoder.decode([Request(prompt, 2, GREEDY)])
    return [block[0, 1:].tolist() for block in blocks]


@pytest.mark.full
@pytest.mark.parametrize("kind", ["dflash", "dflash2", "dspark"])
def test_what_speculators_saved_loads_as_it_was(kind, export, target, target_folder, tmp_path):
    prompts, theirs = zip(
        *ask("speculators", export(kind), target, target_folder, tmp_path), strict=True
    )
    imported, ours = (
        load_drafter(one, tiny.CPU, torch.float32) for one in (tmp_path, export(kind))
    )
    assert replace(imported.spec, num_target_layers=6) == ours.spec
    torch.testing.assert_close(imported.state_dict(), ours.state_dict(), rtol=0, atol=0)
    if kind == "dflash":  # the others' heads come after what the peer was asked for
        assert len(theirs) > 5 and first_drafts(target, tmp_path, prompts) == list(theirs)


@pytest.mark.full
@pytest.mark.parametrize("from_anchor", [False, True])
def test_nemo_drafts_the_same_tokens_with_a_dspark_export(
    from_anchor, export, target, target_folder, tmp_path
):
    folder = shutil.copytree(export("dspark"), tmp_path / "drafter")
    config = json.loads((folder / "config.json").read_text()) | {"sample_from_anchor": from_anchor}
    (folder / "config.json").write_text(json.dumps(config))
    prompts, theirs = zip(*ask("nemo", folder, target, target_folder, tmp_path), strict=True)
    assert len(theirs) > 20 and first_drafts(target, folder, prompts) == list(theirs)
    drafter = load_drafter(folder, tiny.CPU, torch.float32)
    drafter.markov_head.markov_w2.weight.zero_()
    save_drafter(tmp_path, drafter.spec, drafter.state_dict(), "float32")
    assert first_drafts(target, tmp_path, prompts) != list(theirs)


def as_speculators(source, folder, **changes):
    ours = json.loads((source / "config.json").read_text())
    config = {"speculators_model_type": "dflash", "transformer_layer_config": ours.copy()}
    config |= {"aux_hidden_state_layer_ids": [2, 4], "mask_token_id": tiny.SPARE}
    for key in ("dflash_config", "architectures", "num_target_layers"):
        del config["transformer_layer_config"][key]
    shutil.copytree(source, folder)
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"speculators_model_type": "eagle3"}, "speculators' eagle3"),
        ({"draft_vocab_size": 100}, "a head of its own"),
        ({"markov_head_type": "rnn"}, "markov_head_type"),
        ({"target_hidden_size": 32}, "target_hidden_size"),
        ({"fc_norm": True}, "fc_norm"),
    ],
)
def test_what_has_no_counterpart_is_refused_by_name(changes, cause, export, tmp_path):
    folder = as_speculators(export("dflash"), tmp_path / "in", **changes)
    with pytest.raises(UserError, match=cause):
        load_drafter(folder, tiny.CPU, torch.float32)


def test_torchspecs_names_and_head_size(export, tmp_path):
    shutil.copy(
        Path(__file__).with_name("inputs") / "taps_counted_config.json", tmp_path / "config.json"
    )
    ours = load_file(export("dflash") / "model.safetensors")
    names = {"fc": "context_proj", "hidden_norm": "context_norm", "norm": "final_norm"}
    theirs = {f"{names[k[:-7]]}.weight" if k[:-7] in names else k: v for k, v in ours.items()}
    save_file(theirs, tmp_path / "model.safetensors")
    loaded = load_drafter(tmp_path, tiny.CPU, torch.float32).state_dict()
    assert all(loaded[name].equal(weight) for name, weight in ours.items())


@pytest.mark.full
def test_compare_ranks_as_the_report_does_and_finds_a_copy_no_different(
    command, finished, target_folder, tmp_path
):
    finished.write_prompts("held.jsonl", [f"Count to {n}." for n in range(400, 440)])
    finished.run()
    untrained = load_drafter(finished.home / "drafter", tiny.CPU, torch.float32)
    untrained.fc.weight.normal_()
    untrained.norm.weight.neg_()
    save_drafter(tmp_path / "worse", untrained.spec, untrained.state_dict(), "float32")
    copy = as_speculators(
        finished.home / "drafter",
        tmp_path / "copy",
        aux_hidden_state_layer_ids=[2, 3, 4],
        mask_token_id=untrained.spec.mask_token_id,
    )

    def compare(*words):
        options = ["--target", target_folder, "--prompts", "held.jsonl", "--dtype", "float32"]
        return command(
            finished.path, "compare", *map(str, [*words, *options, "--max-new-tokens", 24])
        ).out

    figures = json.loads(compare(tmp_path / "worse", "tiny", "--json"))
    reported = finished.read("summary.json")["acceptance_length"]
    assert figures["drafters"][1]["acceptance_length"] == reported and figures["winner"] == "tiny"
    low, high = figures["differences"][0]["interval"]
    difference = reported - figures["drafters"][0]["acceptance_length"]
    assert low > 0 and (low + high) / 2 == pytest.approx(difference, rel=0.05)
    said = compare("results/tiny/drafter", copy)
    assert "+0.00" in said and "no clear difference" in said
    with pytest.raises(SystemExit, match=r"is for another target: its vocabulary"):
        drafter = tiny.drafter(vocab_size=300)
        save_drafter(tmp_path / "other", drafter.spec, drafter.state_dict(), "float32")
        compare(tmp_path / "other")
