"""The whole workflow on a tiny target: what it writes, and what a change reruns."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from folders import ROOT

from dflash.planning.hashes import code_files
from dflash.tokens.shards import Corpus

STAGES = [
    "validate",
    "warmup",
    "prepare",
    "generate",
    "capture",
    "train",
    "export",
    "evaluate",
    "report",
]
FROM_TRAIN = set(STAGES[5:])


def stamps(folder, pattern):
    return {path: path.stat().st_mtime_ns for path in folder.path.glob(f"results/cache/{pattern}")}


def test_results(unbroken):
    summary, data = unbroken.read("summary.json"), unbroken.read("data.json")
    assert summary["lossless"] is True and summary["speedup"] > 0
    assert summary["best_speedup"] >= summary["speedup"] and 1 <= summary["best_draft_length"] <= 7
    assert summary["served"] is None and (unbroken.home / "drafter.gguf").exists()
    assert summary["acceptance_length"] == summary["datasets"]["held"]["acceptance_length"] >= 1
    assert summary["datasets"]["held"]["dropped"] == {"in the training data": 1}
    assert summary["datasets"]["held"]["prompts"] == summary["datasets"]["held"]["identical"] == 3
    assert list(summary["stages"]) == STAGES
    assert all(stage["seconds"] > 0 for stage in summary["stages"].values())
    assert all(summary["stages"][stage]["tokens_per_s"] > 0 for stage in STAGES[3:6])
    assert (data["rows_read"], data["rows_kept"], data["dropped"]) == (300, 300, {})
    assert (data["conversations"], data["documents"], data["duplicates"]) == (320, 320, 0)
    corpus = list(Corpus(unbroken.cache("generate"), 3))
    lengths = [len(document.tokens) for document in corpus]
    assert (data["lengths"]["min"], data["lengths"]["max"]) == (min(lengths), max(lengths))
    assert data["cut_off_fraction"] == sum(d.tokens[-1] != tiny.STOP for d in corpus) / 320
    assert data["passes"] == 24 * 4 * 128 / sum(lengths)
    metrics = unbroken.metrics()
    assert [line["step"] for line in metrics] == list(range(1, 25))
    assert [line["step"] for line in metrics if "val_acceptance_length" in line] == [10, 20, 24]
    assert metrics[11]["loss"] < metrics[0]["loss"]
    card = (unbroken.home / "drafter/README.md").read_text()
    assert "--speculative-algorithm DFLASH" in card and "| thinking | off |" in card
    assert f"--spec-draft-n-max {summary['best_draft_length']}" in card
    assert all((unbroken.home / "logs" / f"{stage}.log").read_text() for stage in STAGES)
    assert len(list(unbroken.cache("train").glob("step-*"))) == 2
    unbroken.assert_tidy()


@pytest.mark.parametrize("stage", STAGES)
def test_a_stages_code_hash_covers_all_that_it_and_its_ranks_executed(stage, unbroken):
    noted = (unbroken.path / f"tmp/executed-dflash.{stage}").read_text().splitlines()
    executed = {Path(name) for name in noted if Path(name).is_relative_to(ROOT / "dflash")}
    assert ROOT / f"dflash/{stage}.py" in executed
    assert executed <= set(code_files(f"dflash.{stage}"))


def test_a_second_run_does_nothing(finished):
    assert "Nothing to be done" in finished.run()


def test_a_new_rate_trains_again_and_going_back_trains_nothing(finished, unbroken):
    trained = stamps(finished, "train-*/*")
    assert finished.rules("--config", "train={lr: 1e-3}") == FROM_TRAIN
    assert finished.metrics()[-1]["loss"] != unbroken.metrics()[-1]["loss"]
    assert finished.rules() == {"export", "report"}
    assert stamps(finished, "train-*/*").items() >= trained.items()
    assert finished.metrics() == unbroken.metrics()
    weights = (folder.home / "drafter/model.safetensors" for folder in (finished, unbroken))
    assert len({path.read_bytes() for path in weights}) == 1


@pytest.mark.full
def test_new_evaluation_prompts_are_validated_and_rerun_no_training(finished):
    finished.write_prompts("held.jsonl", ["Something else."])
    finished.configure(evaluate={"temperature": 0.7, "timed_prompts": 0})
    assert finished.rules() == {"validate", "evaluate", "report"}
    summary = finished.read("summary.json")
    assert summary["datasets"]["held"]["prompts"] == 1 and summary["speedup"] is None


@pytest.mark.full
def test_validate_runs_again_if_the_machine_or_the_prompts_have_turned_bad(untrained):
    untrained.configure(topology={"mode": "streaming", "spool_dir": "spool"})
    (untrained.path / "spool").mkdir()
    untrained.run("validate")
    (untrained.path / "spool").rmdir()
    assert "[validate] This run cannot start" in untrained.run(fails=True)
    (untrained.path / "spool").mkdir()
    untrained.write_prompts("held.jsonl", ["Too long. " * 99])
    assert "No prompt is left to evaluate" in untrained.run(fails=True)
    assert not list(untrained.path.glob("results/cache/train-*/*"))


@pytest.mark.full
def test_a_second_experiment_shares_the_shards(finished):
    shards = stamps(finished, "*/shard-*")
    drafter = {"architecture": "dflash2", "causal": True}
    finished.configure(
        name="other",
        drafter=drafter,
        train={"recipe": "paper", "steps": 3},
        topology={"drafters": 2},
    )
    assert finished.rules("prepare", "export") == {
        "validate",
        "warmup",
        "prepare",
        "train",
        "export",
    }
    assert stamps(finished, "*/shard-*") == shards
    ours, other = finished.read("data.json"), finished.read("../other/data.json")
    assert other == ours | {"passes": pytest.approx(ours["passes"] * 3 / 24)}


@pytest.mark.full
def test_what_is_wrong_with_kept_data_is_said_before_training(finished):
    rows = [{"ask": f"Q{n % 3}", "say": "Another model's words.", "sys": "S"} for n in range(9)]
    (finished.path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    columns = {"prompt": "ask", "response": "say"}
    finished.configure(
        data={"replies": "keep", "self_prompts": 0, "columns": columns | {"tools": "tols"}}
    )
    assert "tools: tols, which matches nothing" in finished.run("prepare", fails=True)
    finished.configure(data={"columns": columns})
    assert "sys seems to hold a system prompt" in finished.run("prepare", fails=True)
    finished.configure(data={"columns": columns | {"system": "sys"}})
    screen = finished.run("capture")
    assert "Not the target's text" in screen
    assert "6 of 9 conversations repeat" in screen
    assert finished.read("data.json")["cut_off_fraction"] == 0


@pytest.mark.full
def test_a_warm_start_is_only_evaluated_or_fine_tuned(finished):
    first = finished.home
    drafter = {"init": "results/tiny/drafter", "layers": 9}
    finished.configure(name="again", drafter=drafter, train={"steps": 0})
    assert not finished.rules() & {"warmup", "generate", "capture"}
    finished.home = first.with_name("again")
    for name in ("drafter/config.json", "drafter/model.safetensors"):
        assert (finished.home / name).read_bytes() == (first / name).read_bytes()
    assert finished.read("summary.json")["datasets"]["held"]["prompts"] == 3  # it knows one
    finished.configure(train={"steps": 1, "lr": 1e-9})
    assert "were captured before" in finished.run("train")
    trained = json.loads((first / "metrics.jsonl").read_text().splitlines()[-1])
    score = finished.metrics()[0]["val_acceptance_length"]
    assert score == trained["val_acceptance_length"] > 1


def test_finished_training_outlives_other_ranks_logging_and_deleted_shards(finished):
    finished.configure(topology={"mode": "streaming", "drafters": 2}, train={"log_every": 5})
    finished.forget("capture", "generate", "warmup", "validate")
    assert finished.rules("-n") == set()


@pytest.mark.full
def test_training_starts_afresh_when_forced_or_deleted(finished):
    before = stamps(finished, "train-*/step-*")
    assert finished.rules("-n", "-R", "train") == FROM_TRAIN
    (finished.cache("train") / "record.json").write_text("")
    finished.run("train", "-R", "train")
    assert not stamps(finished, "train-*/step-*").items() & before.items()
    assert finished.rules("-n") == FROM_TRAIN - {"train"}
    finished.forget("train")
    assert finished.rules("-n") == FROM_TRAIN
    shutil.rmtree(finished.path / "results/cache")
    assert finished.rules("-n") == set(STAGES)


def test_finished_training_is_kept_if_snakemake_takes_it_for_incomplete(finished):
    before = stamps(finished, "train-*/step-*")
    (finished.cache("train") / "done.json").unlink()
    assert "Reusing" in finished.run("train")
    assert stamps(finished, "train-*/step-*") == before


def test_a_stage_runs_by_itself(finished):
    shutil.rmtree(finished.home / "drafter")
    next(finished.home.glob("stages/export-*")).unlink()
    command = [sys.executable, "-m", "dflash.evaluate"]
    early = subprocess.run(
        command, cwd=finished.path, env=finished.env, capture_output=True, text=True
    )
    assert early.returncode and "Run the stage export first" in early.stderr
    command = [sys.executable, "-m", "dflash.export"]
    subprocess.run(command, cwd=finished.path, env=finished.env, check=True)
    config = json.loads((finished.home / "drafter/config.json").read_text())
    assert config["dflash_config"]["target_layer_ids"] == [1, 2, 3]
    assert config["dtype"] == "bfloat16" and config["dflash_config"]["causal"] is False
    assert config["rope_theta"] == config["rope_parameters"]["rope_theta"] == 1e6


def test_bad_settings_fail_with_the_remedy_and_no_traceback(fresh):
    (fresh.path / "wide.yaml").write_text("seed: 1", encoding="utf-16")
    (fresh.path / "twice.yaml").write_text("train: {lr: 1}\ntrain: {steps: 2}")
    (fresh.path / "broken.yaml").write_text("seed: 1\ntrain: {steps: 2\n")
    screens = {
        'broken.yaml", line 2': ["--configfile", "broken.yaml"],
        "there is no config prepare": ["--configfile", "config/smoke.yaml", "prepare"],
        "wide.yaml cannot be read as UTF-8": ["--configfile", "wide.yaml"],
        "train is set again on line 2": ["--configfile", "twice.yaml"],
        "the nearest known one is train.steps": ["--config", "train={step: 3}"],
        "no file matches gone.jsonl": ["--config", "data={sources: [gone.jsonl]}"],
        "has no config.json": ["--config", "target={model: config}"],
    }
    for message, words in screens.items():
        screen = fresh.run(*words, fails=True)
        assert message in screen and "Traceback" not in screen


@pytest.mark.parametrize("overlay", sorted(path.name for path in ROOT.glob("config/*.yaml")))
def test_every_overlay_passes_a_dry_run(overlay, fresh):
    shutil.copy(ROOT / "config/config.yaml", fresh.path / "config")
    fresh.env["HF_HUB_OFFLINE"] = "1"
    served = ["bench"] if overlay.startswith(("qwen", "smollm2-gpu")) else []
    assert fresh.rules("-n", "--configfile", f"config/{overlay}") == {*STAGES, *served}


def test_snakemakes_own_views(finished):
    dag = [sys.executable, "-m", "snakemake", "--dag"]  # without --cores
    assert b"digraph" in subprocess.check_output(dag, cwd=finished.path, env=finished.env)
    finished.run("--report", "whole.html")
    assert "report.html" in (finished.path / "whole.html").read_text()
    # All rules share the environment that Snakemake runs in, and validate checks that one.
    lints = set(re.findall(r"\* (.*):", finished.run("--lint", fails=True)))
    assert lints == {"Specify a conda environment or container for each rule."}


def test_what_only_plans_or_supervises_imports_no_torch():
    modules = ", ".join(f"dflash.{name}" for name in ("workflow", "generate", "capture", "train"))
    code = f"import sys, {modules}; assert not {{'torch', 'transformers'}} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=False).returncode == 0
