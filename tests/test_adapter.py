"""A LoRA adapter on its base. peft runs apart, in .venv/peft, and is the reference."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from plans import experiment
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from dflash.errors import UserError
from dflash.planning.origins import origin
from dflash.tokens.shards import Shard

PEFT = Path(sys.prefix, "peft")
KINDS = {
    "plain": {"target_modules": "all-linear"},
    "scaled": {"target_modules": ["q_proj", "up_proj"], "use_rslora": True, "use_dora": True},
    "head": {"target_modules": ["v_proj", "lm_head"]},
    "embedding": {"target_modules": ["embed_tokens"]},
    "own head": {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]},
}
TOKENS = [[40, 50, 60, 70, 80, 90]]
SAVE = """
import json, sys, peft, torch, transformers
from safetensors.torch import save_file
base, out, kinds, tokens = sys.argv[1:3] + [json.loads(one) for one in sys.argv[3:]]
for name, settings in kinds.items():
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, **settings)).eval()
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight += 0.05 * torch.randn_like(weight)
        model.save_pretrained(f"{out}/{name}")
        save_file({"logits": model(torch.tensor(tokens)).logits}, f"{out}/{name}.logits")
"""


@pytest.fixture(scope="session")
def tied(once, target_folder):
    def save(path):
        shutil.copytree(target_folder, path)
        model = AutoModelForCausalLM.from_pretrained(target_folder)
        model.config.tie_word_embeddings = True
        model.lm_head.weight = model.get_input_embeddings().weight
        model.save_pretrained(path)

    return once("tied", save)


@pytest.fixture(scope="session")
def adapters(once, tied):
    def save(path):
        words = [sys.executable, "-c", SAVE, tied, path, json.dumps(KINDS), json.dumps(TOKENS)]
        subprocess.run(words, env=os.environ | {"PYTHONPATH": str(PEFT)}, check=True)

    return once("adapters", save)


@pytest.fixture
def adapted(fresh, tied):
    fresh.env["PYTHONPATH"] += f"{os.pathsep}{PEFT}"
    fresh.configure(target={"model": str(tied), "adapter": "adapter"})
    return fresh


def test_an_adapter_is_in_every_key_and_borrows_nothing_of_its_base(in_a_folder):
    Path("lora").mkdir()
    Path("lora/adapter_config.json").write_text("{}")
    with pytest.raises(UserError, match=r"has no adapter_model\.safetensors"):
        experiment(target={"adapter": "lora"})
    plans = [experiment()]
    for content in ("one", "other"):
        Path("lora/adapter_model.safetensors").write_text(content)
        plans.append(experiment(target={"adapter": "lora"}))
    for stage in plans[0].keys:
        assert len({plan.keys[stage] for plan in plans}) == 3
    for stage in ("generate", "capture", "train"):
        assert len({origin(plan, stage).identity for plan in plans}) == 3
    with pytest.raises(UserError, match=r"set server\.model"):
        experiment(target={"adapter": "lora"}, server={"url": "http://localhost:1"})


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
def test_the_merged_target_computes_what_peft_does(kind, adapted, adapters):
    shutil.copytree(adapters / kind, adapted.path / "adapter")
    adapted.run("validate")
    merged = AutoModelForCausalLM.from_pretrained(adapted.cache("merged") / "model")
    expected = load_file(adapters / f"{kind}.logits")["logits"]
    torch.testing.assert_close(merged(torch.tensor(TOKENS)).logits, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.full
def test_an_adapter_goes_from_validate_to_the_report(adapted, adapters, command):
    shutil.copytree(adapters / "plain", adapted.path / "adapter")
    adapted.run()
    folder = adapted.cache("merged") / "model"
    merged = AutoModelForCausalLM.from_pretrained(folder)
    for document in list(Shard(adapted.cache("generate") / "shard-000000.arrow"))[:4]:
        tokens, written = torch.tensor(document.tokens).long(), document.supervised[1:].tolist()
        assert (merged(tokens[None]).logits[0, :-1].argmax(-1) == tokens[1:])[written].all()
    assert "with the adapter adapter" in (adapted.home / "drafter/README.md").read_text()
    assert str(folder.relative_to(adapted.path)) in (adapted.home / "report.html").read_text()
    assert "Every cache is in use" in command(adapted.path, "clean").out
    assert "acceptance length" in command(adapted.path, "generate", "Count to 3.").err

    adapted.forget("merged")
    adapted.configure(evaluate={"temperature": 0.5})
    assert not adapted.rules() & {"generate", "capture", "train"} and folder.exists()
    adapted.forget("merged")
    adapted.configure(export={"license": "mit"})
    assert adapted.rules("export") == {"validate", "export"}


@pytest.mark.full
def test_an_adapter_that_does_not_fit_is_refused(adapted, adapters):
    folder = shutil.copytree(adapters / "plain", adapted.path / "adapter")
    weights = folder / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes().replace(b".layers.3.", b".layers.9."))
    assert "differ in 28 weights" in adapted.run("validate", fails=True)
    weights.write_bytes(weights.read_bytes()[:-9])
    assert "does not load" in adapted.run("validate", fails=True)
    adapted.env["PYTHONPATH"] = adapted.env["PYTHONPATH"].removesuffix(f"{os.pathsep}{PEFT}")
    assert "pip install peft" in adapted.run("validate", fails=True)
