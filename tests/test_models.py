"""Targets and drafters as users bring them: those of inputs/models."""

import json
import logging
import os
import runpy
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import plans
import pytest
import tiny
import torch
import transformers
from folders import ROOT
from safetensors.torch import save_file

from dflash.checks.fit import fit_problems, serving_problems
from dflash.config import DrafterConfig
from dflash.drafter.spec import design_drafter
from dflash.engines.decoder import Proposer, SpeculativeDecoder
from dflash.engines.deployment import Deployment
from dflash.engines.engine import Program
from dflash.engines.interface import Request
from dflash.engines.vllm import install_pinned
from dflash.engines.vllm_options import serving_options
from dflash.engines.vllm_taps import tapping_impl
from dflash.errors import UserError
from dflash.formats.config import read_spec
from dflash.formats.weights import load_drafter
from dflash.planning.engines import MemoryFit, choose_engines
from dflash.planning.paths import Paths
from dflash.target.head import load_embedding_and_head
from dflash.target.model import Target
from dflash.target.spec import read_config, shape_of
from dflash.tokens.sampling import Sampling
from dflash.validate import validate

INPUTS = ROOT / "tests/inputs/models"
FOR_VLLM = ["latent_attention", "indexed_attention", "gated_delta", "mamba_hybrid"]
pytestmark = pytest.mark.usefixtures("in_a_folder")


@pytest.fixture(scope="session")
def models(once):
    return once(
        "models", lambda to: subprocess.check_call([sys.executable, INPUTS / "build.py", to])
    )


def validated(target, **changes):
    Path("a.jsonl").write_text(json.dumps({"prompt": "Hi"}))
    Path("results").mkdir(exist_ok=True)
    return validate(plans.experiment(target={"model": str(target)}, **changes))


def on_gpus(folder, **changes):
    config = read_config(folder)
    fit = MemoryFit(replace(shape_of(config), **changes), 2, 8, 80 * 2**30, True)
    experiment = plans.experiment()
    problems = [*fit_problems(experiment, config, fit), *serving_problems(experiment, fit)]
    return problems, choose_engines(experiment.config, fit)


@pytest.mark.parametrize("name", FOR_VLLM)
def test_what_vllm_taps_is_neither_refused_nor_warned_of(name, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("dflash"), "propagate", True)
    problems, engines = on_gpus(INPUTS / name)
    assert not problems and not caplog.text and len(engines.on_vllm) == 3
    assert "says that it does not" in on_gpus(INPUTS / name, vllm_impl="")[0][-1]


@pytest.mark.parametrize("name", FOR_VLLM[1:])
def test_layers_that_ours_lacks_go_to_vllm_and_are_still_checked_against_transformers(name):
    problems, engines = on_gpus(INPUTS / name, quantization="", weight_bits=0)
    assert not problems and len(engines.on_vllm) == 3 and engines.has_reference


def test_sizes_are_those_of_the_model_and_of_a_servers_cache():
    latent, mamba = (shape_of(read_config(INPUTS / name)) for name in FOR_VLLM[::3])
    assert (latent.cache_values, mamba.cache_values, mamba.parameters) == (144, 64, 983_328)
    idle = 3 * (32 - 2) * 2 * 64 * 64  # the experts that a token is not sent to
    assert mamba.active_parameters == mamba.parameters - idle - 320 * 64
    deepseek = shape_of(transformers.DeepseekV3Config())
    assert deepseek.cache_values == 35_136
    assert (deepseek.parameters, deepseek.active_parameters) == pytest.approx((671e9, 37e9), 0.02)
    spec = design_drafter(DrafterConfig(), deepseek, 0)
    assert (spec.heads, spec.kv_heads, spec.head_dim) == (32, 8, 128)


@pytest.mark.parametrize("name", FOR_VLLM[1:])
def test_estimate_prices_what_validate_takes_and_refuses_what_it_would(name, models, command):
    Path("config").mkdir()
    Path("results").mkdir()
    settings = {"name": "x", "target": {"model": str(models / name)}, "data": {"self_prompts": 9}}
    Path("config/config.yaml").write_text(json.dumps(settings))
    assert "GPU-hours" in command(".", "estimate", "--gpu", "h100").out
    Path("ours.yaml").write_text("target: {engine: builtin}")
    with pytest.raises(SystemExit, match=r"(?s)Validate would refuse.*only vLLM can run it"):
        command(".", "estimate", "ours.yaml", "--gpu", "h100")


def test_a_mamba_hybrids_embedding_is_found():
    config = read_config(INPUTS / "mamba_hybrid")
    del config.quantization_config
    (model := transformers.AutoModelForCausalLM.from_config(config)).save_pretrained("saved")
    shared = load_embedding_and_head(Path("saved"), False, tiny.CPU, model.dtype)
    assert shared.embedding.equal(model.get_input_embeddings().weight)


def test_transformers_own_class_wins_over_an_auto_map(models):
    folder = models / "wrapper_with_auto_map"
    assert validated(folder).served
    asked = Request([1, 2, 3], 6, Sampling())
    (reply,) = SpeculativeDecoder(Target.load(folder, tiny.CPU, torch.float32)).decode([asked])
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    logits = model(torch.tensor([[1, 2, 3, *reply.tokens]])).logits[0, 2:-1]
    assert logits.argmax(-1).tolist() == reply.tokens


def test_a_head_that_cannot_be_unpacked_is_refused_from_the_config():
    assert "pip install nvidia-modelopt" in on_gpus(INPUTS / "quantized_head")[0][0]
    config = json.loads((INPUTS / "plain/config.json").read_text())
    packed = {"quantization_config": {"quant_method": "gptq", "bits": 4, "lm_head": True}}
    Path("model/config.json").write_text(json.dumps(config | packed))
    assert "lm_head, which is in gptq" in on_gpus(Path("model"))[0][0]


@pytest.mark.parametrize(
    ("method", "error"), [("fp8", 0.04), pytest.param("nvfp4", 0.12, marks=pytest.mark.full)]
)
def test_a_quantized_head_is_unpacked(method, error):
    table = torch.randn(320, 64, generator=torch.Generator().manual_seed(0))
    parts = runpy.run_path(str(INPUTS / "build.py"))[method](table)
    weights = {f"lm_head.{name}": part for name, part in parts.items()}
    save_file(weights | {"model.embed_tokens.weight": table}, "model/model.safetensors")
    code = (
        "import pathlib, torch; from dflash.target.head import load_embedding_and_head as load\n"
        "both = load(pathlib.Path('model'), False, torch.device('cpu'), torch.float32)\n"
        "print(float((both.head - both.embedding).norm() / both.embedding.norm()))"
    )
    env = os.environ | {"PYTHONPATH": f"{ROOT}:{Path(sys.prefix, 'modelopt')}"}
    assert 0 < float(subprocess.check_output([sys.executable, "-c", code], env=env)) < error


@pytest.mark.full
def test_the_installed_vllm_says_how_it_taps_a_target(models):
    program = Program([str(install_pinned() / "bin/vllm")], "0.36.0", os.environ)
    gemma = {"num_hidden_layers": 2, "architectures": ["Gemma3ForCausalLM"]}
    transformers.Gemma3TextConfig(**gemma).save_pretrained("gemma")
    assert tapping_impl(program, models / "mamba_hybrid", False, Path("log")) == "auto"
    impl = tapping_impl(program, Path("gemma"), False, Path("log"))
    shape = replace(shape_of(read_config(Path("gemma"))), vllm_impl=impl)
    deployment = Deployment.of(plans.config(), "", tiny.spec(), Paths("x", {}, False), shape)
    assert (
        shape.tapped_by == {"vllm"} and serving_options(deployment)["model-impl"] == "transformers"
    )


def test_others_configs_are_read_as_vllm_reads_them():
    older = read_spec(INPUTS / "drafter_older_dspark")[0]
    assert (older.architecture, older.block_size, older.sample_from_anchor) == ("dspark", 8, False)
    assert read_spec(INPUTS / "drafter_window_everywhere")[0].mask_specs == [(32, False)] * 2


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("mask_embedding", "mask_embedding.pt"),
        ("quantized", "is quantized"),
        ("anchor_first", "drafts from its anchor's slot.*compare"),
    ],
)
def test_a_drafter_that_cannot_be_trained_on_is_refused_by_name(name, said, models):
    with pytest.raises(UserError, match=said):
        validated(models / "plain", drafter={"init": str(models / f"drafter_{name}")})


def test_compare_measures_the_others(models, command):
    names = [
        f"drafter_{name}" for name in ("plain", "older_dspark", "anchor_first", "window_everywhere")
    ]
    words = "--target", "plain", "--max-prompts", "1", "--max-new-tokens", "12", "--json"
    drafters = json.loads(command(models, "compare", *names, *words).out)["drafters"]
    assert [(one["block_size"], one["acceptance_length"] >= 1) for one in drafters] == [
        (8, True)
    ] * 4


def test_a_drafter_that_samples_from_its_anchor_drafts_a_slot_earlier(models):
    def first_drafts(folder):
        target, blocks = Target.load(models / "plain", tiny.CPU, torch.float32, [1, 3]), []
        proposer = Proposer(load_drafter(folder, tiny.CPU, torch.float32), target)
        propose = proposer.propose
        proposer.propose = lambda *given: blocks.append(propose(*given)) or blocks[-1]
        SpeculativeDecoder(target, proposer).decode([Request([1, 2, 3], 4, Sampling())])
        return blocks[0][0, 1:].tolist()

    usual = Path(shutil.copytree(models / "drafter_anchor_first", "usual"))
    config = json.loads((usual / "config.json").read_text())
    (usual / "config.json").write_text(json.dumps(config | {"sample_from_anchor": False}))
    drafts = first_drafts(models / "drafter_anchor_first")
    assert len(drafts) == 7 and drafts[1:] == first_drafts(usual)
