"""The target's states and tables, against transformers' own."""

import pytest
import tiny
import torch
from safetensors.torch import save_file

from dflash.errors import UserError
from dflash.target.capturing import Capturer
from dflash.target.files import read_shape
from dflash.target.model import Target
from dflash.target.tables import load_tables


@pytest.mark.parametrize("family", ["llama", "qwen3", "mistral", "gpt2"])
def test_captured_states_are_the_outputs_of_the_tapped_layers(family):
    changes = {"sliding_window": 8} if family == "mistral" else {}
    model, documents = tiny.language_model(family, **changes), tiny.documents([9, 30, 17])
    expected, hooked = [], []
    layers = model.transformer.h if family == "gpt2" else model.model.layers
    hook = layers[3].register_forward_hook(lambda _, __, output: hooked.append(output[0]))
    with torch.no_grad():
        for document in documents:
            ids = torch.from_numpy(document.tokens)[None].long()
            hidden = model(ids, output_hidden_states=True).hidden_states
            expected.append(torch.cat([hidden[1 + 1], hidden[3 + 1]], -1)[0])
    hook.remove()
    states = Capturer(Target(model, [1, 3])).states(documents)
    torch.testing.assert_close(states, torch.cat(expected), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(states[:, 64:], torch.cat(hooked), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("value", [0.0, float("nan"), float("inf")])
def test_zero_or_non_finite_states_are_refused(value, tmp_path):
    model = tiny.language_model()
    model.model.layers[3].register_forward_hook(lambda _, __, out: torch.full_like(out, value))
    with pytest.raises(UserError, match="layer 3 is zero or not finite"):
        list(Capturer(Target(model, [1, 3])).write([(tmp_path / "shard", tiny.documents([9]))]))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("family", "tied"), [("llama", True), ("llama", False), ("gpt2", True)])
def test_tables_equal_the_targets(family, tied, tmp_path):
    model = tiny.language_model(family, tie_word_embeddings=tied)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    tables = load_tables(tmp_path, read_shape(tmp_path).tied_head, tiny.CPU, torch.float32)
    assert torch.equal(tables.embedding, model.get_input_embeddings().weight)
    assert torch.equal(tables.head, model.get_output_embeddings().weight)


def test_tables_are_found_inside_a_multimodal_wrapper(tmp_path):
    names = "model.language_model.embed_tokens", "mtp.embed_tokens", "audio.embed_tokens", "lm_head"
    tensors = {f"{name}.weight": torch.full((2, 2), float(i)) for i, name in enumerate(names)}
    save_file(tensors, tmp_path / "model.safetensors")
    tables = load_tables(tmp_path, False, tiny.CPU, torch.float32)
    assert (tables.embedding[0, 0], tables.head[0, 0]) == (0, 3)


def test_a_missing_untied_head_is_an_error(tmp_path):
    save_file({"model.embed_tokens.weight": torch.ones(2, 2)}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="lm_head"):
        load_tables(tmp_path, False, tiny.CPU, torch.float32)
