"""Exports of every kind, ours and others', against the DFlash authors' package."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from trained import KINDS, STOPS, engine, requests
from transformers import PreTrainedTokenizerFast

from dflash.checks.target import own_head_problems
from dflash.config import TargetConfig
from dflash.errors import UserError
from dflash.formats.config import read_spec
from dflash.formats.gguf import save_gguf
from dflash.formats.quantized_gguf import save_quantized
from dflash.formats.weights import load_drafter, save_drafter
from dflash.measure import scoring

AUTHORS = Path(os.environ.get("DFLASH_AUTHORS", Path(sys.prefix, "authors")))
OF_THE_AUTHORS = [kind for kind in KINDS if kind != "dspark"]
ASKED = requests(6) + requests(4, seed=1)


def edited(source, folder, drop=(), **changes):
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: config[k] for k in config.keys() - drop}))
    return folder


def as_released(source, folder):
    """With the keys of an older transformers, none of our own, and the taps in another order."""
    rope = KINDS["foreign"]["rope_scaling"]
    own = json.loads((source / "config.json").read_text())["dflash_config"]
    del own["block_size"]
    multiplier = own.pop("output_multiplier")
    edited(
        source,
        folder,
        {"rope_parameters", "dflash_workflow_version", "dtype", "rms_norm_eps"},
        rope_scaling=rope,
        output_multiplier=multiplier,
        dflash_config=own | {"target_layer_ids": [3, 1]},
    )
    weights = load_file(source / "model.safetensors")
    weights["fc.weight"] = weights["fc.weight"].roll(64, 1)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def compared(once, export, target_folder):
    """For each export, its folder and what the authors' package drafts with it."""

    def run(folder):
        assert AUTHORS.exists(), "`make test` installs the authors' package"
        folders = {kind: str(export(kind)) for kind in OF_THE_AUTHORS}
        folders["released"] = str(as_released(export("foreign"), folder / "released"))
        task = {
            "target_folder": str(target_folder),
            "drafter_folders": folders,
            "prompts": [request.prompt for request in ASKED],
            "max_new_tokens": 40,
            "stop": STOPS,
        }
        answer = subprocess.run(
            [sys.executable, Path(__file__).with_name("authors.py")],
            input=json.dumps(task),
            env=os.environ | {"PYTHONPATH": str(AUTHORS), "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        )
        (folder / "drafts.json").write_text(json.dumps([folders, json.loads(answer.stdout)]))

    return json.loads((once("authors", run) / "drafts.json").read_text())


@pytest.mark.parametrize("kind", [*OF_THE_AUTHORS, "released"])
def test_the_authors_package_drafts_the_same_tokens(kind, compared, target):
    folder, theirs = (table[kind] for table in compared)
    assert theirs["faults"] == []
    ours = engine(target, Path(folder))
    blocks, propose, commits = [], ours.proposer.propose, []
    ours.proposer.propose = lambda *a: blocks.append(propose(*a)) or blocks[-1]
    for request, result in zip(ASKED, theirs["results"], strict=True):
        blocks.clear()
        (reply,) = ours.decode([request])
        whole = [block for block in result["blocks"] if len(block) == 8]  # they cut the last ones
        assert [block[0].tolist() for block in blocks[: len(whole)]] == whole
        assert reply.commits[: len(whole)] == result["commits"][: len(whole)]
        assert reply.tokens == result["tokens"]
        commits += reply.commits[: len(whole)]
    assert sum(count >= 4 for count in commits) >= 10 and min(commits) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_validation_in_training_equals_real_decoding_of_the_export(kind, target, export):
    score = scoring.acceptance(engine(target, export(kind)).decode(requests(12)), 8)
    validated = float((export(kind) / "validated").read_text())
    assert score.acceptance_length == pytest.approx(validated) and validated > 2


def test_a_release_is_exported_again_with_all_its_settings(export, tmp_path):
    drafter = load_drafter(as_released(export("foreign"), tmp_path / "in"), tiny.CPU, torch.float32)
    save_drafter(tmp_path, drafter.spec, drafter.state_dict(), "float32")
    assert drafter.spec == tiny.spec(**KINDS["foreign"])
    for name in ("config.json", "model.safetensors"):
        assert (tmp_path / name).read_bytes() == (export("foreign") / name).read_bytes()


@pytest.mark.parametrize(("layers", "taps"), [(1, [18]), (5, [1, 9, 17, 25, 33])])
def test_a_config_that_names_no_taps_has_the_authors(layers, taps, export, tmp_path):
    changes = {"num_hidden_layers": layers, "num_target_layers": 36}
    drop = {"layer_types", "is_causal", "block_size"}
    folder = edited(
        export("dflash"), tmp_path / "in", drop, dflash_config={"mask_token_id": 9}, **changes
    )
    spec, _ = read_spec(folder)
    assert (spec.target_layer_ids, spec.block_size, spec.is_causal) == (taps, 16, False)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["LlamaForCausalLM"]}, "it is a LlamaForCausalLM"),
        ({"dflash_config": {}}, "it has no 'mask_token_id'"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_scaling": {"type": "dynamic"}}, "RoPE is dynamic"),
        ({"dflash_config": {"mask_token_id": 9, "shift": 1}}, "dflash_config has shift"),
        ({"dflash_config": {"mask_token_id": 9, "causal": True}}, "causal and is_causal differ"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"is_neox_style": False}, "is_neox_style"),
        ({"draft_vocab_size": 99}, "a head of its own"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"intermediate_size": 8}, "do not match its config.json"),
        ({"dflash_workflow_version": 2}, "Upgrade"),
    ],
)
def test_what_cannot_be_computed_is_refused(changes, cause, export, tmp_path):
    with pytest.raises(UserError, match=cause):
        load_drafter(edited(export("dflash"), tmp_path / "in", **changes), tiny.CPU, torch.float32)


def test_a_config_whose_num_target_layers_counts_taps(tmp_path):
    shutil.copy(
        Path(__file__).with_name("inputs") / "taps_counted_config.json", tmp_path / "config.json"
    )
    spec, _ = read_spec(tmp_path)
    assert (spec.num_target_layers, spec.target_layer_ids) == (6, [1, 3])


@pytest.mark.parametrize("kind", ["dflash2", "dspark", "sliding", "causal"])
def test_the_gguf_holds_every_weight_and_the_mask(kind, export, target_folder, tmp_path):
    assert not save_gguf(tmp_path / "a.gguf", export(kind), target_folder, TargetConfig(model="x"))
    file, stored = (
        gguf.GGUFReader(tmp_path / "a.gguf"),
        load_file(export(kind) / "model.safetensors"),
    )
    assert [t.data.tobytes() for t in file.tensors] == [
        t.numpy().tobytes() for t in stored.values()
    ]
    assert {"fc.weight", "blk.1.attn_q_norm.weight"} < {tensor.name for tensor in file.tensors}
    keys = {name.removeprefix("dflash."): field.contents() for name, field in file.fields.items()}
    assert (keys["target_layers"], keys["tokenizer.ggml.mask_token_id"]) == ([2, 4], tiny.SPARE)
    assert keys["attention.causal"] == (kind == "causal")
    assert keys.get("attention.sliding_window_pattern") == (
        [True, False] if kind == "sliding" else None
    )
    assert len(keys["tokenizer.ggml.tokens"]) == tiny.VOCABULARY


@pytest.mark.parametrize(
    ("tables", "head"),
    [
        ({"token_embd": "F32"}, "token_embd"),
        ({"token_embd": "F32", "output": "BF16"}, "output"),
        ({"token_embd": "F32", "output": "Q8_0"}, None),
    ],
)
def test_the_quantized_gguf_is_near_the_export_and_the_targets_head(
    tables, head, export, target_folder, tmp_path
):
    save_gguf(tmp_path / "a.gguf", export("dflash2"), target_folder, TargetConfig(model="x"))
    rng, writer = np.random.default_rng(0), gguf.GGUFWriter(tmp_path / "target.gguf", "llama")
    drawn = {name: rng.normal(size=(tiny.VOCABULARY, 64)).astype("f4") for name in tables}
    for name, kind in tables.items():
        kind = gguf.GGMLQuantizationType[kind]
        writer.add_tensor(f"{name}.weight", gguf.quantize(drawn[name], kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    save_quantized(tmp_path / "b.gguf", tmp_path / "a.gguf", tmp_path / "target.gguf")
    exact, small = (gguf.GGUFReader(tmp_path / name) for name in ("a.gguf", "b.gguf"))
    wanted = {one.name: (one.data, 0.01) for one in exact.tensors}
    wanted |= {"output.weight": (drawn[head], 0.1)} if head else {}
    assert [one.name for one in small.tensors] == list(wanted)
    for one, (values, bound) in zip(small.tensors, wanted.values(), strict=True):
        error = gguf.dequantize(one.data, one.tensor_type) - values
        assert np.linalg.norm(error) <= bound * np.linalg.norm(values)
    kinds = {one.name: one.tensor_type.name for one in small.tensors}
    assert (kinds["fc.weight"], kinds["blk.0.attn_conv_proj.weight"]) == ("Q8_0", "F32")
    for name in exact.fields.keys() - {"GGUF.tensor_count"}:
        assert small.fields[name].contents() == exact.fields[name].contents()


def test_what_gguf_cannot_hold_gets_a_note_and_no_file(export, target_folder, tmp_path):
    words = Tokenizer(models.WordLevel({"text": 0, "?": 1}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    for kind, target, cause in [
        ("dflash", tmp_path, "tokenizer"),
        ("foreign", target_folder, "causal"),
    ]:
        (tmp_path / "a.gguf").write_text("of an earlier run")
        assert cause in save_gguf(
            tmp_path / "a.gguf", export(kind), target, TargetConfig(model="x")
        )
        assert not (tmp_path / "a.gguf").exists()


def test_a_head_that_only_repeats_the_targets_is_no_head_of_its_own(
    export, target_folder, tmp_path
):
    weights, shape = (
        load_file(export("dflash") / "model.safetensors"),
        SimpleNamespace(tied_head=False),
    )
    head = load_file(target_folder / "model.safetensors")["lm_head.weight"]
    for own, problems in [(head.bfloat16(), 0), (head * 1.1, 1), (head[:99], 1)]:
        save_file(weights | {"lm_head.weight": own}, tmp_path / "model.safetensors")
        assert len(list(own_head_problems(tmp_path, target_folder, shape))) == problems
