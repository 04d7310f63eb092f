"""The target on vLLM: which engine is chosen, its commands, and a stand-in's faults.

test_vllm.py runs the real one.
"""

import json
import shutil
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import plans
import pytest
import shapes
import tiny
import torch
from fake_replica import reply
from folders import ROOT
from safetensors.torch import load_file, save_file

from dflash.checks.engines import engine_problems, obtain
from dflash.config import TopologyConfig
from dflash.engines import vllm_states as extraction
from dflash.engines.engine import Placement
from dflash.engines.lookup import load_engine
from dflash.errors import UserError
from dflash.planning.engines import Engines, MemoryFit, choose_engines
from dflash.planning.topology import Rates, target_layout, training_layout
from dflash.runtime.job import Job, ShardTask
from dflash.runtime.rank import Rank
from dflash.system import machine
from dflash.target.head import load_embedding_and_head
from dflash.target.reference import check_states, state_cosines
from dflash.target.spec import read_config, shape_of
from dflash.tokens.excerpts import Excerpt
from dflash.tokens.shards import Shard

pytestmark = pytest.mark.usefixtures("in_a_folder")

FAKE = [sys.executable, str(ROOT / "tests/fake_replica.py")]
ON_FAKE = {"engines": {"vllm": {"command": FAKE}}}
H100 = 81559 << 20
LARGE = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LARGE["layer_types"] = ["full_attention"] * 80
SHAPES = {
    "8b": ("8b", {}),
    "27b": ("27b", {}),
    "30b-moe": ("30b-moe", {}),
    "small": ("8b", {"hidden_size": 576, "intermediate_size": 1536}),
    "70b": ("8b", LARGE),
    "70b-awq": ("8b", LARGE | {"quantization_config": {"quant_method": "awq", "bits": 4}}),
    "8b-fp8": ("8b", {"quantization_config": {"quant_method": "fp8"}}),
}


def fit(name, gpus=8):
    config = shapes.config(SHAPES[name][0])
    config.update(SHAPES[name][1])
    return MemoryFit(shape_of(config), 2, gpus, H100, True)


@pytest.mark.parametrize(
    ("name", "changes", "on_vllm", "size"),
    [
        ("small", {}, "", 1),
        ("small", {"target": {"engine": "vllm"}}, "generate", 1),
        ("small", {"capture": {"engine": "vllm"}}, "capture", 1),
        ("8b", {}, "generate", 1),
        ("8b", {"server": {"url": "http://localhost:1"}}, "", 1),
        ("8b", {"target": {"tensor_parallel": 2}}, "generate", 2),
        ("27b", {}, "generate capture", 1),
        ("27b", {"target": {"engine": "builtin"}}, "", 1),
        ("30b-moe", {}, "generate capture", 1),
        ("30b-moe", {"capture": {"engine": "builtin"}}, "generate", 1),
        ("8b-fp8", {}, "generate capture evaluate", 1),
        ("70b", {}, "generate capture evaluate", 2),
        ("70b-awq", {}, "generate capture evaluate", 1),
    ],
)
def test_the_engines_that_are_chosen(name, changes, on_vllm, size):
    engines = choose_engines(plans.config(**changes), fit(name))
    assert engines.on_vllm == on_vllm.split()
    assert engines.tensor_parallel == size


def test_the_bits_of_compressed_tensors():
    config, groups = (
        shapes.config("8b"),
        {"a": {"weights": {"num_bits": 4}}, "b": {"weights": None}},
    )
    config.quantization_config = {"quant_method": "compressed-tensors", "config_groups": groups}
    assert (shape_of(config).weight_bits, shape_of(config).needs_vllm) == (4, True)


@pytest.mark.parametrize(
    ("name", "gpus", "changes", "remedy"),
    [
        ("70b", 1, {}, "more GPUs on a node"),
        ("70b", 8, {"target": {"engine": "builtin"}}, "only vLLM can run it"),
        ("8b-fp8", 8, {"capture": {"engine": "builtin"}}, "bf16 original"),
        ("70b", 8, {"target": {"tensor_parallel": 1}}, "one of [2, 4, 8]"),
        ("8b", 8, {"target": {"tensor_parallel": 3}}, "one of [1, 2, 4, 8]"),
        ("70b", 8, {"topology": {"targets": 5, "drafters": 3}}, "targets: auto"),
        ("70b", 2, {"topology": {"mode": "streaming"}}, "mode: cached"),
    ],
)
def test_engines_that_cannot_work(name, gpus, changes, remedy):
    topology = {"gpus": gpus} | changes.get("topology", {})
    experiment = plans.experiment(**changes | {"topology": topology})
    engines = choose_engines(experiment.config, fit(name, gpus))
    (problem,) = engine_problems(experiment, engines, fit(name, gpus))
    assert remedy in problem


def test_without_vllm_ours_is_used_where_it_can_be_and_was_not_ruled_out(caplog):
    def engines(name, **changes):
        missing = {"vllm": {"command": "no-such-program"}}
        experiment = plans.experiment(engines=missing, topology={"gpus": 8}, **changes)
        chosen = choose_engines(experiment.config, fit(name))
        return obtain(experiment, chosen, fit(name), tiny.spec())

    assert not engines("27b").on_vllm and "times as long and as dear" in caplog.text
    with pytest.raises(UserError, match=r"engines\.vllm\.command"):
        engines("8b", target={"engine": "vllm"})
    with pytest.raises(UserError, match=r"quantized \(fp8\), so only vLLM"):
        engines("8b-fp8")


def test_a_driver_too_old_for_the_wheel_is_seen_before_it_is_installed(monkeypatch, caplog):
    monkeypatch.setattr(machine, "visible_gpus", lambda: [machine.Gpu("0", "H100", "550.54")])
    monkeypatch.setattr("dflash.engines.vllm.install_pinned", pytest.fail)
    experiment = plans.experiment(topology={"gpus": 1})
    chosen = choose_engines(experiment.config, fit("8b"))
    assert not obtain(experiment, chosen, fit("8b"), tiny.spec()).on_vllm
    assert "driver is 550.54" in caplog.text


def test_no_engine_changes_a_costly_key_or_the_export():
    chosen = {"target": {"engine": "vllm", "tensor_parallel": 2}, "capture": {"engine": "vllm"}}
    before, after = plans.experiment().keys, plans.experiment(**chosen, **ON_FAKE).keys
    assert {stage for stage in before if before[stage] != after[stage]} == {"validate", "warmup"}


def test_a_quantized_head_is_refused(target_folder):
    weights = load_file(target_folder / "model.safetensors")
    weights["lm_head.weight"] = weights["lm_head.weight"].to(torch.float8_e4m3fn)
    save_file(weights, "model/model.safetensors")
    with pytest.raises(UserError, match=r"lm_head\.weight is quantized"):
        load_embedding_and_head(Path("model"), False, tiny.CPU, torch.float32)


def validated(target_folder, chosen, shape=None, **changes):
    """An experiment, as if validate had run."""
    data = {"max_length": 128}
    experiment = plans.experiment(target={"model": str(target_folder)}, data=data, **changes)
    shape = shape or shape_of(read_config(target_folder))
    vars(experiment).update(target_folder=target_folder, target_shape=shape, engines=chosen)
    return experiment


def launch_of(experiment, gpus=()):
    return load_engine("vllm", experiment).launch(
        Placement(experiment, "capture", gpus, Path("spool"))
    )


def launches(target_folder, name, layout, monkeypatch):
    """Those of every target rank of every node, and the GPUs of a node's drafters."""
    cards = [machine.Gpu(f"GPU-{n}", "H100", bytes=H100) for n in range(8)]
    monkeypatch.setattr(machine, "visible_gpus", lambda: cards)
    engines = choose_engines(plans.config(), fit(name))
    experiment = validated(target_folder, engines, fit(name).shape, **ON_FAKE)
    job = Job.model_construct(
        experiment=experiment, layout=layout, task=ShardTask(shards=[]), folder=Path(), cores=1
    )
    ranks = [Rank(job, number) for number in range(layout.nodes * layout.ranks)]
    drafters = [rank.gpus[0].id for rank in ranks[layout.targets : layout.ranks]]
    return [
        load_engine("vllm", experiment).launch(Placement.of(rank, "train"))
        for rank in ranks
        if rank.role == "target"
    ], drafters


def flag(command, name):
    return command[len(command) - command[::-1].index(name)]


def test_tensor_parallel_replicas_have_their_own_gpus_on_every_node(target_folder, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    topology = TopologyConfig(nodes=2, node_command="ssh gpu{node}")
    pairs = [f"GPU-{n},GPU-{n + 1}" for n in (0, 2, 4, 6)]
    layout = target_layout(topology, 8, streams=True, shards=100, each=2)
    replicas, _ = launches(target_folder, "70b", layout, monkeypatch)
    assert [one.env["CUDA_VISIBLE_DEVICES"] for one in replicas] == 2 * pairs
    assert len({one.env.get("VLLM_CACHE_ROOT") for one in replicas}) == 8
    for one in replicas:
        assert flag(one.for_text(), "--tensor-parallel-size") == "2"
        assert "--kv-cache-memory-bytes" not in one.for_text()
        assert "TORCHELASTIC_USE_AGENT_STORE" not in one.env

    layout = training_layout(topology, 8, True, 48, Rates(3.0, 1.0, 0.0), each=2)
    replicas, drafters = launches(target_folder, "70b", layout, monkeypatch)
    assert [one.env["CUDA_VISIBLE_DEVICES"] for one in replicas] == 2 * pairs[:3]
    assert drafters == ["GPU-6", "GPU-7"] and layout.backend == "nccl"


def test_five_replicas_feed_three_drafters_and_share_a_gpu_if_they_must(target_folder, monkeypatch):
    layout = training_layout(TopologyConfig(targets=5), 8, True, 24, Rates(1.0, 1.0, 0.0))
    replicas, drafters = launches(target_folder, "27b", layout, monkeypatch)
    used = [one.env["CUDA_VISIBLE_DEVICES"] for one in replicas] + drafters
    assert used == [f"GPU-{n}" for n in range(8)]
    replicas, _ = launches(target_folder, "small", replace(layout, gpus=1), monkeypatch)
    shares = [flag(one.for_states(Path()), "--gpu-memory-utilization") for one in replicas]
    assert 0 < sum(map(float, shares)) < 5 / 8


def test_the_users_flags_win_except_over_what_must_hold(target_folder):
    args = "--max-num-seqs 7 --generation-config auto --enable-prefix-caching"
    engines = {"vllm": {"command": FAKE, "args": args}}
    command = launch_of(validated(target_folder, Engines(), engines=engines)).for_states(Path())
    assert (flag(command, "--max-num-seqs"), flag(command, "--generation-config")) == ("7", "vllm")
    assert command[-1] == "--no-enable-prefix-caching"


def test_wrong_states_are_never_stored(target_folder, monkeypatch):
    monkeypatch.setattr(extraction, "PAUSE_SECONDS", 0.0)
    drafter, topology = {"target_layers": [1, 3]}, {"restarts": 0}
    experiment = validated(target_folder, Engines(), drafter=drafter, topology=topology, **ON_FAKE)
    documents = [replace(one, states=None) for one in tiny.documents([20, 9])]
    faults = {
        "zeros": "zero or not finite at layer 3",
        "nan": "zero or not finite at layer 1",
        "short": r"\[(19|8), 2, 64\], not torch.float32 \[(20|9), 2, 64\]",
        "tokens": "other tokens",
        "unwritten": r"gave no states in 5 tries.*spool_dir",
    }
    with extraction.extracting(launch_of(experiment)) as extractor:

        def write(fault):
            Path("fault").write_text(fault)
            return list(
                extractor.write([(Path(f"{fault}.arrow"), [*map(Excerpt.whole, documents)])])
            )

        def check(fault):
            Path("fault").write_text(fault)
            prompts, states = (
                [one.tokens.tolist() for one in documents],
                extractor.states([*map(Excerpt.whole, documents)]),
            )
            cosines = state_cosines(tiny.language_model(), [1, 3], prompts, states)
            return check_states(cosines, [1, 3], "vLLM")

        assert write("none") == [29] and check("none") > 0.9999
        for fault, message in faults.items():
            with pytest.raises(UserError, match=message):
                write(fault)
        for fault, message in {"shift": "layer 0's than to layer 1's", "noise": "unlike"}.items():
            with pytest.raises(UserError, match=message):
                check(fault)
        with pytest.raises(UserError, match=r"(?s)topology\.restarts.*engine core died"):
            write("die")
    assert [path.name for path in Path().glob("*.arrow")] == ["none.arrow"]
    assert not list(Path("spool").iterdir())


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.full
def test_a_quantized_target_streams_to_a_report_through_dying_replicas(fresh, target_folder):
    tiny.quantize(shutil.copytree(target_folder, fresh.path / "fp8"))
    fresh.configure(
        target={"model": "fp8"}, topology={"mode": "streaming", "targets": 2}, **ON_FAKE
    )
    (fresh.path / "kill-text").touch()
    run = fresh.start("generate")
    assert run.wait(300) == 0 and "Restart 1 of 2" in fresh.screen.read_text()
    asked = Counter(tuple(body["prompt"]) for body in lines(fresh.path / "asked.jsonl"))
    written = [d for path in sorted(fresh.cache("generate").glob("*.arrow")) for d in Shard(path)]
    assert len(written) == 320 and not list(fresh.cache("generate").glob("journal*"))
    for document in written[:300]:
        prompt = document.tokens[~document.supervised].tolist()
        assert document.tokens[document.supervised].tolist() == reply(prompt, 32)
    assert (
        sum(asked[tuple(d.tokens[~d.supervised])] for d in written[:300]) <= 300 + 20
    )  # in flight

    (fresh.path / "kill-states").touch()
    fresh.configure(train={"steps": 48})
    assert "[train] vLLM replica" in fresh.run() and not (fresh.path / "kill-states").exists()
    summary = fresh.read("summary.json")
    assert (summary["acceptance_length"], summary["slot_acceptance"]) == (2, [1, 0, 0, 0, 0, 0, 0])
    assert summary["lossless"] is None and "Measured by vLLM alone" in summary["warnings"]
    assert summary["stages"]["train"]["restarts"] == 0
    assert not any(start["RANK"] for start in lines(fresh.path / "starts.jsonl"))
    fresh.assert_tidy()


@pytest.mark.full
def test_states_through_a_replica_train_as_ours_do_and_finished_work_stays(finished, unbroken):
    finished.configure(target={"engine": "vllm"}, capture={"engine": "vllm"}, **ON_FAKE)
    assert not finished.rules() & {"generate", "capture", "train"}
    finished.forget("capture", "train")
    finished.run("train")
    assert finished.record("capture")["engine"] == "vllm"
    finished.assert_trained_like(unbroken)
    finished.assert_tidy()


def test_tensor_parallel_leaves_room_for_the_drafter_and_a_cache():
    def size(gpus, drafter):
        crowded = replace(fit("70b", gpus), drafter_parameters=drafter)
        return (
            crowded.tensor_parallel_sizes
            and choose_engines(plans.config(), crowded).tensor_parallel
        )

    assert [size(8, 5 * 10**9), size(2, 5 * 10**9), size(2, 9 * 10**9)] == [4, 2, []]


def test_a_replica_leaves_memory_free_and_gets_nothing_that_would_stop_it(
    target_folder, monkeypatch
):
    cards = [machine.Gpu("0", "NVIDIA B200", bytes=H100)]
    monkeypatch.setattr(machine, "visible_gpus", lambda: cards)
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "0")
    launch = launch_of(validated(target_folder, Engines(vllm_version="0.36.0"), **ON_FAKE), cards)
    assert flag(launch.for_states(Path()), "--gpu-memory-utilization") == "0.92"
    assert flag(launch.for_text(), "--attention-backend") == "FLASH_ATTN"
    assert "VLLM_USE_V2_MODEL_RUNNER" not in launch.env


@pytest.mark.parametrize(
    ("version", "name", "waits"),
    [("0.36.0", "", True), ("0.26.0", "", False), ("0.36.0", "8b", False)],
)
def test_only_a_small_targets_prompts_wait_for_a_common_step(target_folder, version, name, waits):
    shape, cards = fit(name).shape if name else None, [machine.Gpu("0", "H100", bytes=H100)]
    experiment = validated(target_folder, Engines(vllm_version=version), shape, **ON_FAKE)
    assert ("--prefill-schedule-interval" in launch_of(experiment, cards).for_text()) == waits


def test_every_package_of_vllms_environment_is_pinned():
    from dflash.engines.vllm import LOCK, PINNED

    pins = dict(line.split("==") for line in LOCK.read_text().splitlines()[1:])
    assert pins["vllm"] == PINNED == "0.36.0" and {"torch", "transformers", "numpy"} < pins.keys()
