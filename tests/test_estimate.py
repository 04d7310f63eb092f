"""Pricing a run, following one, and what changes at production size."""

import json
import re
import shutil
import time
from dataclasses import replace

import plans
import pytest
import shapes
import tiny
import torch
import transformers
from folders import wait_until

from dflash.commands.status import time_left
from dflash.config import DrafterConfig
from dflash.drafter.precision import trains_in_fp8
from dflash.drafter.spec import design_drafter
from dflash.errors import explain
from dflash.planning.cost import Model, Text, card
from dflash.planning.train_state import spec_to_train
from dflash.system.progress import Progress
from dflash.target.head import blank_tokens
from dflash.target.spec import shape_of
from dflash.training import checkpoints

DENSE, MOE = shapes.config("8b"), shapes.config("30b-moe")
MOE.intermediate_size = 768  # as narrow as an expert


def corpus(documents, tokens, written):
    """Whole documents of one length, which share nothing."""
    length = tokens / documents
    attended, decoded = tokens * length / 2, written * (length - written / documents / 2)
    return Text(documents, tokens, written, tokens, tokens, attended, decoded)


def test_wide_heads_and_experts_get_a_drafter_that_suits_our_kernels():
    def sizes(target, **settings):
        spec = design_drafter(DrafterConfig(**settings), target, 0)
        return spec.heads, spec.kv_heads, spec.head_dim, spec.intermediate_size

    wide = replace(shape_of(DENSE), hidden_size=5120, heads=24, kv_heads=4, head_dim=256)
    assert sizes(wide) == (32, 8, 128, 12288)
    assert sizes(shape_of(MOE))[3] == 6144
    assert sizes(shape_of(DENSE), heads=12, head_dim=64) == (12, 4, 64, 12288)


def test_training_that_has_begun_keeps_its_shape(in_a_folder):
    planned, spec = plans.experiment(), tiny.spec(head_dim=256)
    progress = {"spec": vars(spec), "step": 1}
    checkpoints.save(planned.paths.folder("train"), checkpoints.Checkpoint(progress, {}, {}), 1)
    assert spec_to_train(planned) == spec


def test_the_model_gives_the_rates_that_were_measured_at_8b(in_a_folder):
    """They are in docs/performance.md."""
    data, drafter = {"max_new_tokens": 2048}, {"layers": 5, "block_size": 16}
    train = {"recipe": "paper", "steps": 10**4, "checkpoint_every": 10**4}
    experiment = plans.experiment(
        dtype="bfloat16", topology={"gpus": 1}, data=data, drafter=drafter, train=train
    )
    costs = Model(experiment, shape_of(DENSE), card("h100"), corpus(1e6, 3e9, 0)).costs()
    assert 3e9 / (3600 * costs["capture"].hours) == pytest.approx(39_700, rel=0.1)
    assert 3600 * costs["train"].hours / 10**4 == pytest.approx(0.478, rel=0.1)
    assert costs["train"].peak_gib == pytest.approx(35.3, rel=0.15)


def test_the_model_gives_what_dflash_2_was_measured_to_add_at_8b(in_a_folder):
    """It is in docs/performance.md."""

    def training(architecture):
        drafter = {"architecture": architecture, "layers": 5, "block_size": 16}
        train = {"recipe": "paper", "fp8": True, "steps": 10**4, "checkpoint_every": 10**4}
        experiment = plans.experiment(
            dtype="bfloat16", topology={"gpus": 1}, drafter=drafter, train=train
        )
        model = Model(experiment, shape_of(DENSE), card("h100"), corpus(1e6, 3e9, 0))
        return model.costs()["train"]

    one, two = training("dflash"), training("dflash2")
    assert 3600 * (two.hours - one.hours) / 10**4 == pytest.approx(0.392 - 0.327, rel=0.1)
    assert two.peak_gib - one.peak_gib == pytest.approx(40.5 - 30.8, rel=0.1)


def test_every_stage_is_charged_the_gpus_of_its_node_as_in_the_report(in_a_folder):
    experiment = plans.experiment(dtype="bfloat16", topology={"gpus": 8})
    costs = Model(experiment, shape_of(DENSE), card("h100"), corpus(1e6, 3e9, 1e9)).costs()
    assert costs["prepare"].hours > 0 and costs["export"].hours > 0
    assert [one.gpu_hours for one in costs.values()] == pytest.approx(
        [8 * one.hours for one in costs.values()]
    )


def test_estimate_needs_no_weights_counts_generation_and_knows_the_cache(
    command, finished, target_folder
):
    shutil.copytree(
        target_folder, finished.path / "bare", ignore=shutil.ignore_patterns("*.safetensors")
    )
    (finished.path / "mine.yaml").write_text("target: {model: bare}\ntrain: {steps: 1e8}")
    figures = json.loads(
        command(finished.path, "estimate", "mine.yaml", "--gpu", "H100", "--json").out
    )
    assert figures["gpu_hours"] > figures["stages"]["generate"]["gpu_hours"] > 0
    assert figures["hours"] == pytest.approx(
        sum(one["hours"] for one in figures["stages"].values())
    )
    assert figures["tokens"]["corpus"] == pytest.approx(
        finished.read("data.json")["tokens"], rel=0.3
    )
    assert "passes and not" in figures["savings"][0]["change"] and figures["disk_gib"] > 0
    (finished.path / "mine.yaml").write_text("train: {lr: 0.001}")
    figures = json.loads(command(finished.path, "estimate", "mine.yaml", "--json").out)
    cached = {stage for stage, cost in figures["stages"].items() if cost["cached"]}
    assert cached >= {"prepare", "generate", "capture"} and "train" not in cached
    assert figures["rates"] == "measured by warmup"
    assert "cached" in command(finished.path, "estimate", "mine.yaml").out


def test_estimate_charges_only_for_rows_that_are_new(command, finished):
    def to_write():
        figures = json.loads(command(finished.path, "estimate", "--json").out)
        return figures["tokens"]["generated"], figures["stages"]["capture"]["disk_gib"]

    path = finished.path / "train.jsonl"
    rows = path.read_text().splitlines(keepends=True)
    new = [json.dumps({"prompt": f"Count from {n}."}) + "\n" for n in range(100)]
    path.write_text("".join([*rows[:250], *new, *rows[250:]]))
    warm = to_write()
    (finished.path / "results/cache/origins.json").unlink()
    share = len(new) / (len(new) + finished.read("data.json")["conversations"])
    assert warm == pytest.approx([share * cold for cold in to_write()], rel=0.3)


@pytest.mark.full
def test_status_and_ls_tell_a_live_run_from_a_failed_one_and_epochs_set_the_steps(
    command, untrained
):
    untrained.configure(train={"epochs": 0.5})
    untrained.trap("logging step 12")
    run = untrained.start()
    untrained.wait_for_trap(run)
    said = command(untrained.path, "status").out
    assert "tiny: running train" in said and re.search(
        "left for the whole run|Those after it", said
    )
    assert "at step 10" in said and "The drafters wait for rows" in said
    assert "running train" in command(untrained.path, "ls").out
    assert "steps make 0.5" in untrained.screen.read_text()
    for process in untrained.processes():
        process.kill()
    run.wait()
    # A killed process keeps its lock until its last thread has ended.
    wait_until(lambda: "running" not in command(untrained.path, "status").out, 30)
    (untrained.path / "held.jsonl").write_text("")
    untrained.run(fails=True)
    said = command(untrained.path, "status").out
    assert "failed in validate" in said and "holds no conversation" in said


@pytest.mark.parametrize(
    ("spent", "pace", "said"),
    [(240, None, "About 16.0 min left"), (900, None, "longer than"), (900, 120, "About 12.0 min")],
)
def test_time_left_follows_a_stage_that_has_no_total(spent, pace, said):
    progress = Progress(stage="evaluate", began=time.time() - spent, seconds_left=pace)
    assert said in time_left(progress, {"evaluate": 600, "bench": 600})


def test_a_blank_embedding_is_never_the_mask(tmp_path):
    model = tiny.language_model()
    model.get_input_embeddings().weight.data[tiny.SPARE] = 1e-21
    model.save_pretrained(tmp_path)
    assert blank_tokens(tmp_path, False).nonzero()[0].tolist() == [tiny.SPARE]


@pytest.mark.parametrize("role", ["generate", "capture", "evaluate", "drafter"])
def test_advice_on_memory_names_the_stages_own_settings(role):
    assert ("train." in explain(torch.OutOfMemoryError("x"), role)) == (role == "drafter")


@pytest.mark.parametrize(
    ("shape", "stage", "measured"),
    [
        ("8b", "generate", 14770),
        ("27b", "generate", 2440),
        ("30b-moe", "generate", 7900),
        ("8b", "capture", 40600),
        ("30b-moe", "capture", 63600),
    ],
)
def test_the_model_gives_the_rates_of_an_h100_with_a_full_batch(
    in_a_folder, shape, stage, measured
):
    experiment = plans.experiment(dtype="bfloat16", topology={"gpus": 1})
    text = corpus(documents=1e6, tokens=7.3e8, written=6e8)
    costs = Model(experiment, shape_of(shapes.config(shape)), card("h100"), text).costs()
    tokens = text.written if stage == "generate" else text.tokens
    assert tokens / (3600 * costs[stage].hours) == pytest.approx(measured, rel=0.1)


def test_long_shared_prompts_cost_what_they_did_on_an_h100(in_a_folder):
    """The text is that of 300 sessions of `traffic.py rag`, and the card leaves a 32 GB cache."""
    text = Text(300, 1_165_192, 145_935, 901_412, 304_206, 2.417e9, 5.353e8).scaled(1000)
    experiment = plans.experiment(dtype="bfloat16", topology={"gpus": 1})
    costs = Model(experiment, shape_of(DENSE), replace(card("h100"), gib=53.3), text).costs()
    assert 3600 * costs["generate"].hours == pytest.approx(93_000, rel=0.25)


def test_a_small_target_on_vllm_writes_no_faster_than_was_measured(in_a_folder):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 49152}
    smollm2 = shape_of(transformers.LlamaConfig(**sizes, num_hidden_layers=24))
    experiment = plans.experiment(dtype="bfloat16", topology={"gpus": 1})
    costs = Model(experiment, smollm2, card("h100"), corpus(1e6, 2.5e8, 1.8e8)).costs()
    assert 1.8e8 / (3600 * costs["generate"].hours) == pytest.approx(20_000, rel=0.1)


@pytest.mark.parametrize(
    ("changes", "hidden_size", "on_hopper", "fp8"),
    [
        ({}, 4096, True, True),
        ({}, 4096, False, False),
        ({}, 576, True, False),
        ({}, 4104, True, False),
        ({"train": {"recipe": "paper"}}, 4096, True, False),
        ({"drafter": {"init": "earlier"}}, 4096, True, False),
        ({"train": {"fp8": False}}, 4096, True, False),
        ({"train": {"fp8": True}}, 576, False, True),
    ],
)
def test_fp8_is_taken_by_default_only_where_it_pays(changes, hidden_size, on_hopper, fp8):
    spec = design_drafter(DrafterConfig(), shape_of(shapes.config("8b")), 0)
    spec = replace(spec, hidden_size=hidden_size)
    assert trains_in_fp8(plans.config(**changes), spec, on_hopper) is fp8
