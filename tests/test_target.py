"""The target's states and tables, against transformers' own."""

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

from dflash.errors import UserError
from dflash.target.agreement import count_agreement
from dflash.target.capture import Capturer
from dflash.target.head import load_embedding_and_head
from dflash.target.model import Target
from dflash.target.spec import read_config, shape_of
from dflash.tokens.excerpts import Excerpt
from dflash.tokens.sampling import Sampling
from dflash.tokens.shards import Document


def test_captured_states_equal_a_hook_on_the_tapped_layer():
    model, (document,), hooked = tiny.language_model(), tiny.documents([9]), []
    model.model.layers[3].register_forward_hook(lambda _, __, output: hooked.append(output[0]))
    with torch.no_grad():
        model(torch.from_numpy(document.tokens)[None].long())
    states = Capturer(Target(model, [1, 3])).states([Excerpt.whole(document)])
    torch.testing.assert_close(states[:, 64:], hooked[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("value", [0.0, float("nan"), float("inf")])
def test_zero_or_non_finite_states_are_refused(value, tmp_path):
    model = tiny.language_model()
    model.model.layers[3].register_forward_hook(lambda _, __, out: torch.full_like(out, value))
    shard = tmp_path / "shard", [Excerpt.whole(*tiny.documents([9]))]
    with pytest.raises(UserError, match="layer 3 is zero or not finite"):
        list(Capturer(Target(model, [1, 3])).write([shard]))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("family", "tied"), [("llama", True), ("llama", False), ("gpt2", True)])
def test_tables_equal_the_targets(family, tied, tmp_path):
    model = tiny.language_model(family, tie_word_embeddings=tied)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    tables = load_embedding_and_head(
        tmp_path, shape_of(read_config(tmp_path)).tied_head, tiny.CPU, torch.float32
    )
    assert torch.equal(tables.embedding, model.get_input_embeddings().weight)
    assert torch.equal(tables.head, model.get_output_embeddings().weight)


def test_tables_are_found_inside_a_multimodal_wrapper(tmp_path):
    names = "model.language_model.embed_tokens", "mtp.embed_tokens", "audio.embed_tokens", "lm_head"
    tensors = {f"{name}.weight": torch.full((2, 2), float(i)) for i, name in enumerate(names)}
    save_file(tensors, tmp_path / "model.safetensors")
    tables = load_embedding_and_head(tmp_path, False, tiny.CPU, torch.float32)
    assert (tables.embedding[0, 0], tables.head[0, 0]) == (0, 3)


def test_a_missing_untied_head_is_an_error(tmp_path):
    save_file({"model.embed_tokens.weight": torch.ones(2, 2)}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="lm_head"):
        load_embedding_and_head(tmp_path, False, tiny.CPU, torch.float32)


def test_a_layer_that_goes_round_our_cache_is_refused():
    model = tiny.language_model()
    model.model.layers[2].self_attn.forward = lambda hidden_states, **_: (hidden_states, None)
    with pytest.raises(UserError, match="not supported"):
        Target(model)


def test_missing_weights_are_not_left_random(tmp_path):
    tiny.save_target(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["model.layers.2.mlp.up_proj.weight"]
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match=r"layers\.2\.mlp\.up_proj"):
        Target.load(tmp_path, tiny.CPU, torch.float32)


def test_mxfp4_weights_are_unpacked(tmp_path):
    model = tiny.language_model("gpt_oss")
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.config.save_pretrained(tmp_path)
    weights = {name: weight.bfloat16() for name, weight in model.state_dict().items()}
    for name in [name for name in weights if name.endswith(("gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        shape = experts, outputs, inputs // 32
        weights[f"{name}_blocks"] = torch.full((*shape, 16), 0x22, dtype=torch.uint8)  # 1, twice
        weights[f"{name}_scales"] = torch.full(shape, 127 - 6, dtype=torch.uint8)
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    experts = Target.load(tmp_path, tiny.CPU, torch.bfloat16).layers[0].mlp.experts
    assert experts.down_proj.unique().tolist() == [2**-6]


def test_agreement_counts_the_targets_own_choices(target):
    tokens = (
        tiny.language_model()
        .generate(torch.tensor([[3, 4, 5]]), max_new_tokens=9, eos_token_id=263)[0]
        .numpy()
    )
    own = Document(tokens.astype(np.int32), np.arange(12) >= 3)
    assert count_agreement(target, own, Sampling()) == (9, 9)
    own.tokens[-1] += 1
    assert count_agreement(target, own, Sampling()) == (8, 9)
