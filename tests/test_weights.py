"""No model and no drafter runs while weights that change its output are passed over."""

import json
import shutil
from pathlib import Path

import plans
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

from dflash.errors import UserError
from dflash.formats.weights import load_drafter, save_drafter
from dflash.target.model import load_model
from dflash.target.spec import read_config, shape_of
from dflash.validate import validate

pytestmark = pytest.mark.usefixtures("in_a_folder")


@pytest.fixture
def model(target_folder, in_a_folder):
    Path("a.jsonl").write_text(json.dumps({"prompt": "Hi"}))
    Path("results").mkdir()
    return shutil.copytree(target_folder, Path("model"), dirs_exist_ok=True)


def quantize_unnamed(folder):
    """As ModelOpt saves it: config.json is the original's."""
    config = (folder / "config.json").read_bytes()
    tiny.quantize(folder)
    (folder / "config.json").write_bytes(config)


def add_tensor(folder, name):
    weights = load_file(folder / "model.safetensors") | {name: torch.ones(64)}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def planned(**changes):
    return plans.experiment(data={"max_length": 128}, **changes)


@pytest.mark.parametrize(("algorithm", "bits"), [("FP8", 8), ("NVFP4", 4)])
def test_quantization_that_is_named_beside_the_config_needs_vllm(algorithm, bits, model):
    quantize_unnamed(model)
    unnamed = planned().keys
    stated = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm}}
    (model / "hf_quant_config.json").write_text(json.dumps(stated))
    shape = shape_of(read_config(model))
    assert shape.needs_vllm and shape.weight_bits == bits
    with pytest.raises(UserError, match=f"quantized .ModelOpt {algorithm}., so only vLLM"):
        validate(planned())
    with pytest.raises(UserError, match="is quantized"):
        load_model(model, tiny.CPU, torch.float32, False)
    # So what an earlier release wrote, without the scales, is not reused.
    assert all(planned().keys[stage] != unnamed[stage] for stage in ("generate", "capture"))


def test_quantization_that_only_the_tensors_show_is_refused(model):
    quantize_unnamed(model)
    with pytest.raises(UserError, match=r"tensors are quantized, as model\.layers.*bf16 original"):
        validate(planned())
    with pytest.raises(UserError, match="tensors are quantized"):
        load_model(model, tiny.CPU, torch.float32, False)


@pytest.mark.parametrize(
    ("name", "matters"),
    [
        ("model.layers.2.self_attn.q_proj.bias", True),
        ("model.layers.2.self_attn.q_norm.weight", True),
        ("lm_head.bias", True),
        ("model.layers.2.self_attn.rotary_emb.inv_freq", False),
        ("model.layers.6.eh_proj.weight", False),  # a layer that predicts a further token
        ("visual.merger.weight", False),
    ],
)
def test_a_target_is_refused_if_a_weight_of_its_own_layers_has_no_place(name, matters, model):
    add_tensor(model, name)
    if matters:
        with pytest.raises(UserError, match=f"such as {name}, that its config"):
            load_model(model, tiny.CPU, torch.float32, False)
    else:
        assert load_model(model, tiny.CPU, torch.float32, False).num_parameters()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda folder: (folder / "mask_embedding.pt").touch(), r"mask_embedding\.pt"),
        (quantize_unnamed, "is quantized"),
    ],
)
def test_a_drafter_with_weights_that_we_would_pass_over_is_refused(change, cause, model):
    drafter, folder = tiny.drafter(), Path("theirs")
    save_drafter(folder, drafter.spec, drafter.state_dict(), "float32")
    change(folder)
    with pytest.raises(UserError, match=cause):
        validate(planned(drafter={"init": "theirs"}))
    with pytest.raises(UserError, match=cause):
        load_drafter(folder, tiny.CPU, torch.float32)
