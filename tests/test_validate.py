"""Each of validate's checks is made to fail, and says what to type."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import plans
import pytest
import tiny
from folders import ROOT

from dflash import validate
from dflash.checks import devices, packages
from dflash.checks.devices import Torch
from dflash.checks.engines import check_warmup_covers
from dflash.config import TrainConfig
from dflash.drafter.recipe import RECIPES
from dflash.errors import UserError
from dflash.planning.estimate import foreseen_lack_of_space
from dflash.planning.experiment import Experiment
from dflash.planning.records import PrepareRecord
from dflash.prepare import prepare
from dflash.system import machine
from dflash.system.machine import Gpu
from dflash.target.model import Target

pytestmark = pytest.mark.usefixtures("in_a_folder")

CUDA_TORCH = ["nvidia-cudnn-cu13==9.1", "nvidia-cusparselt-cu13==0.8", "nvidia-nccl-cu13==2.2"]
H100 = Gpu("0", "H100", "580.1", 80 << 30)
SOUND = Torch("2.13.0", "13.0", 1, [9, 0])


def install(name, version, requires=()):
    """The metadata of a package, and a library of its own."""
    info, library = Path("site", f"{name.replace('-', '_')}-{version}.dist-info"), f"lib{name}.so.1"
    for old in Path("site").glob(f"{name.replace('-', '_')}-*.dist-info"):
        shutil.rmtree(old)
    info.mkdir(parents=True)
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    (info / "METADATA").write_text("\n".join(lines))
    (info / "RECORD").write_text(f"{library},,\n")
    Path("site", library).touch()


def package_problems():
    return list(packages.problems(packages.installed([str(Path("site").resolve())])))


@pytest.fixture
def site(in_a_folder):
    install("torch", "2.13.0", [*CUDA_TORCH, "nvidia-nccl-cu12; sys_platform == 'none'"])
    install("transformers", "5.27.1")
    install("nvidia-cuda-nvcc-cu12", "12.8")
    install("vllm", "0.30", ["torch==2.13.0"])
    for requirement in CUDA_TORCH:
        install(*requirement.split("=="))
    assert package_problems() == []


@pytest.mark.usefixtures("site")
@pytest.mark.parametrize(
    ("package", "command"),
    [
        (("transformers", "4.57.0"), "pip install 'transformers>=5.17,<5.28'"),
        (("torch", "2.15.0", CUDA_TORCH), "pip install 'torch>=2.11,<2.15'"),
        (("dflash", "0.1.0"), "pip uninstall -y dflash"),
        (("sglang", "1.0.1", ["torch==2.15.0"]), "pip uninstall -y sglang"),
        (("vllm", "0.35.0", ["torch==2.14.0"]), "pip uninstall -y vllm"),
        (("flashinfer-python", "0.2", ["torch<2.8"]), "pip uninstall -y flashinfer-python"),
        (
            ("nvidia-cublas-cu12", "12.8"),
            "pip uninstall -y nvidia-cublas-cu12 nvidia-cuda-nvcc-cu12`.",
        ),
        (
            ("nvidia-nccl-cu12", "2.1"),
            "pip uninstall -y nvidia-cuda-nvcc-cu12 nvidia-nccl-cu12`, and then "
            "`pip install --force-reinstall --no-deps 'nvidia-nccl-cu13==2.2'`",
        ),
    ],
)
def test_a_package_that_does_not_belong(package, command):
    install(*package)
    assert command in package_problems()[0]


@pytest.mark.usefixtures("site")
@pytest.mark.parametrize("requirement", CUDA_TORCH)
def test_a_library_whose_files_or_package_are_gone(requirement):
    name = requirement.split("==")[0]
    Path("site", f"lib{name}.so.1").unlink()  # as uninstalling its twin does
    (problem,) = package_problems()
    assert f"pip install --force-reinstall --no-deps '{requirement}'" in problem
    shutil.rmtree(next(Path("site").glob(f"{name.replace('-', '_')}-*")))
    assert package_problems() == [problem]


def test_the_supported_versions_are_the_projects():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {name + wanted for name, wanted in packages.SUPPORTED.items()} <= set(listed)


def test_validate_imports_or_looks_for_every_dependency():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    names = (re.split("[<>]", one)[0].replace("-", "_") for one in listed)
    modules = {{"pyyaml": "yaml", "pillow": "PIL"}.get(name, name) for name in names}
    code = "import sys, dflash.validate, snakemake.cli, transformers; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    planning = {"datasets"}  # a config that needs it fails before any stage
    assert modules - {*imported, *planning, *packages.SUPPORTED, *packages.IMPORTED_LATER} == set()


def test_a_package_that_only_the_export_needs_is_missed_before_training(monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(UserError, match="Run `pip install gguf`"):
        validate.validate(plans.experiment())


@pytest.mark.parametrize(
    ("torch", "card", "changes", "remedy"),
    [
        (Torch("2.13.0+cpu"), H100, {}, "pip install --force-reinstall"),
        (Torch("2.13.0", "13.0"), Gpu("0", "H100", "550.54"), {}, "apt install nvidia-driver-580"),
        (SOUND, H100, {"topology": {"gpus": 8}}, "topology: {gpus: 1}"),
        (Torch("2.13.0", "13.0", 1, [7, 5]), H100, {}, "topology: {gpus: 0}"),
        (SOUND, H100, {"train": {"fp8": True}}, "train: {fp8: false}"),
        (SOUND, H100, {"train": {"compile": False}}, "train: {compile: auto}"),
    ],
)
def test_a_gpu_that_cannot_serve(torch, card, changes, remedy):
    assert not list(devices.gpu_problems(TrainConfig(), "float32", 1, SOUND, [H100]))
    config = plans.config(**{"topology": {"gpus": 1}} | changes)
    (problem,) = devices.gpu_problems(config.train, "float32", config.topology.gpus, torch, [card])
    assert remedy in problem


@pytest.mark.parametrize("init", ["", "earlier"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_fp8_is_warned_of_where_all_steps_have_a_rounded_head(recipe, init, caplog):
    settings = {"train": {"fp8": True, "recipe": recipe}, "drafter": {"init": init}}
    config = plans.config(**settings)
    assert not list(devices.gpu_problems(config.train, "bfloat16", 1, SOUND, [H100]))
    devices.warn_of_a_rounded_head(config)
    assert ("rounds the target's head" in caplog.text) == (recipe == "paper" and not init)


def test_busy_gpus_as_nvidia_smi_lists_them(monkeypatch):
    listing = "0, GPU-a, 580.1, 81559, 70000, NVIDIA H100\n1, GPU-b, 580.1, 81559, 4, NVIDIA H100"
    Path("nvidia-smi").write_text(f"#!/bin/sh\necho '{listing}'")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    gpus = machine.visible_gpus.__wrapped__
    assert "export CUDA_VISIBLE_DEVICES=1" in next(devices.busy_problems(gpus(), 1, False))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert len(gpus()) == 1 and not list(devices.busy_problems(gpus(), 1, False))


@pytest.mark.parametrize(
    ("shares", "warns"), [([5, 3], False), ([100, 90], True), ([100, 100, 0, 0], False)]
)
def test_busy_cores_are_warned_of(shares, warns, monkeypatch, caplog):
    monkeypatch.setattr(machine, "cores", lambda: 2)
    monkeypatch.setattr(devices.psutil, "cpu_percent", lambda *_, **__: shares)
    devices.warn_of_busy_cores(0)
    assert ("fewer --cores" in caplog.text) == warns


def test_no_compiler_and_too_little_shared_memory(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=64 << 20))
    compiler, memory = devices.tool_problems(2, compiles=True)
    assert "apt install build-essential" in compiler and "--shm-size" in memory


@pytest.fixture
def refusal(target_folder, monkeypatch):
    """What validate says of a tiny experiment, after changes to it and to the target's config."""
    monkeypatch.setattr(validate, "probe_torch", lambda gpus: Torch("2.13.0"))
    shutil.copytree(target_folder, "model", dirs_exist_ok=True)

    def refusal(model=None, data=None, **changes):
        path = Path("model/config.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | (model or {})))
        try:
            validate.validate(plans.experiment(data={"max_length": 128} | (data or {}), **changes))
        except UserError as error:
            return str(error)

    return refusal


@pytest.mark.parametrize(
    ("changes", "remedy"),
    [
        ({"data": {"max_length": 513}}, "data: {max_length: 512}"),
        ({"evaluate": {"max_new_tokens": 512}}, "evaluate: {max_new_tokens: 256}"),
        ({"evaluate": {"sources": []}}, "nothing to evaluate on"),
        ({"drafter": {"target_layers": [5]}}, "only layers 0 to 4"),
        ({"model": {"intermediate_size": 10**10}}, "dtype: bfloat16"),
        ({"model": {"model_type": "gemma3_text", "rope_parameters": None}}, "allow_unserved: true"),
        ({"model": {"model_type": "gemma2"}}, "capped attention scores, so only vLLM"),
        ({"model": {"model_type": "qwen3_next"}}, "linear_attention layers, so only vLLM"),
        ({"model": {"model_type": "from_next_year"}}, "pip install -U 'transformers"),
        ({"model": {"model_type": "vit"}}, "not a causal language model"),
        ({"model": {"quantization_config": {"quant_method": "awq"}}}, "bf16 original"),
        ({"topology": {"mode": "streaming", "spool_dir": "gone"}}, "mkdir -p gone"),
        ({"topology": {"mode": "cached"}, "data": {"self_prompts": 10**8}}, "{mode: streaming}"),
    ],
)
def test_a_target_or_a_setting_that_cannot_work(changes, remedy, refusal):
    Path("results").mkdir()
    assert remedy in refusal(**changes)


def test_a_spool_and_prepared_text_beyond_the_disk(refusal, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=64 << 20))
    assert "topology: {spool_gib: 0.031}" in refusal(topology={"mode": "streaming"})
    cached = plans.experiment(topology={"mode": "cached"})
    foreseen = partial(foreseen_lack_of_space, cached.config, cached.paths, 4096, 0)
    assert not foreseen(PrepareRecord.model_construct(tokens=9000, documents=1))
    assert "streaming" in foreseen(PrepareRecord.model_construct(tokens=9000, documents=900))


def test_missing_or_damaged_files(refusal):
    assert refusal() is None
    os.truncate("model/model.safetensors", 100)
    assert "hf download --force-download" in refusal()
    for name in ("model.safetensors", "tokenizer.json"):
        Path("model", name).unlink()
    assert "save_pretrained" in refusal() and "tokenizer files" in refusal()


def test_a_drafter_that_does_not_fit_is_refused_with_the_difference(refusal, export):
    drafter = {"init": str(export("dflash"))}
    assert refusal(drafter=drafter) is None
    message = refusal({"vocab_size": 300, "num_hidden_layers": 8}, drafter=drafter)
    assert "vocabulary is 264, and the target's 300; its number of target layers is 6" in message


def test_remote_code_runs_only_when_allowed(refusal, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(Path("m").resolve())
    )
    Path("model/own.py").write_text(
        "from pathlib import Path\nfrom transformers import LlamaConfig, LlamaForCausalLM\n"
        "Path('ran').touch()\nclass Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    assert "trust_remote_code: true" in refusal({"model_type": "own", "auto_map": classes})
    with pytest.raises(UserError, match="trust_remote_code"):
        Target.load(Path("model"), tiny.CPU, tiny.torch.float32)
    assert not Path("ran").exists()
    assert refusal(target={"trust_remote_code": True}) is None and Path("ran").exists()
    assert len(Target.load(Path("model"), tiny.CPU, tiny.torch.float32, trusted=True).layers) == 6


def test_all_problems_are_listed_even_if_torch_does_not_import(fresh):
    install("dflash", "0.1.0")
    Path("site/torch.py").write_text("raise ImportError('libcudnn.so.9: cannot open')")
    fresh.env["PYTHONPATH"] += os.pathsep + str(Path("site").resolve())
    (fresh.path / "held.jsonl").write_text('{"id": 1}')
    screen = fresh.run(fails=True)
    assert all(part in screen for part in ("libcudnn.so.9", "uninstall -y dflash", "data.columns"))
    assert "Traceback" not in screen and "libcudnn" in screen.split("Error in rule")[-1]


def test_the_authors_package_in_our_place(fresh):
    Path("site/dflash").mkdir(parents=True)
    for name in ("__init__.py", "workflow.py"):  # an editable install would still find ours
        Path("site/dflash", name).touch()
    fresh.env["PYTHONPATH"] = str(Path("site").resolve())
    screen = fresh.run("-n", fails=True)
    assert "pip uninstall -y dflash" in screen and "Traceback" not in screen


@pytest.mark.parametrize(("status", "is_broken"), [(18, True), (6, False)])
def test_a_broken_driver_is_not_taken_for_a_machine_without_gpus(status, is_broken, monkeypatch):
    Path("nvidia-smi").write_text(
        f"#!/bin/sh\necho 'Driver/library version mismatch'; exit {status}"
    )
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(machine, "visible_gpus", machine.visible_gpus.__wrapped__)
    assert plans.experiment().gpus == 0
    if is_broken:
        with pytest.raises(UserError, match=r"version mismatch.*gpus: 0"):
            plans.experiment(topology={"gpus": "auto"})
    else:
        assert plans.experiment(topology={"gpus": "auto"}).gpus == 0


def test_compiling_needs_pythons_headers(monkeypatch):
    assert not list(devices.tool_problems(1, True))
    monkeypatch.setattr("sysconfig.get_path", lambda name: "nowhere")
    assert "-dev`" in next(devices.tool_problems(1, True))


@pytest.mark.parametrize(
    ("changes", "free", "remedy"),
    [
        (
            {"topology": {"mode": "streaming", "spool_gib": 0.002}},
            2**22,
            "Checkpoints and the export",
        ),
        ({"capture": {"engine": "vllm"}}, 2**21, "vLLM's hidden states may take"),
    ],
)
def test_a_disk_that_would_fill_later_is_seen_now(
    changes, free, remedy, target_folder, monkeypatch
):
    Path("results").mkdir()
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free))
    small = {"data": {"max_length": 128}, "train": {"row_tokens": 128}}
    with pytest.raises(UserError, match=remedy):
        validate.validate(plans.experiment(target={"model": str(target_folder)}, **small | changes))


def test_a_column_that_seems_to_matter_stops_prepare_until_it_is_named(target_folder):
    def prepared(**columns):
        experiment = plans.experiment(
            target={"model": str(target_folder)}, data={"columns": columns}
        )
        return prepare(plans.as_if_validated(experiment, target_folder))

    Path("a.jsonl").write_text('{"prompt": "Hi", "sys_prompt": "Be brief."}')
    with pytest.raises(UserError, match=r"columns: \{system: sys_prompt\}"):
        prepared()
    assert prepared(system="sys_prompt").tokens > prepared(system="none").tokens


def test_a_warmup_that_did_not_check_the_runs_engines_is_done_again(untrained, monkeypatch):
    monkeypatch.chdir(untrained.path)
    saved = (untrained.home / "stages/experiment.json").read_bytes()
    experiment = Experiment.model_validate_json(saved)
    check_warmup_covers(experiment, experiment.engines)
    with_images = replace(experiment.engines, images=True)
    with pytest.raises(UserError, match="Run the same command again"):
        check_warmup_covers(experiment, with_images)
    check_warmup_covers(experiment, with_images)
    assert "warmup" in untrained.rules("-n")
