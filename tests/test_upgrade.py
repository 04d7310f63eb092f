"""Working folders that releases made and ran, under today's code.

The releases are taken from git's history, so these need a full clone.
"""

import io
import json
import shutil
import subprocess
import sys
import tarfile
from functools import partial
from pathlib import Path

import pytest
from chats import INPUTS, chat, jsonl
from folders import ROOT, Folder
from plans import RELEASED

from dflash.planning.overlays import read_config
from dflash.planning.resolve import plan_experiment

FIRST, SECOND = "12a62e6", "2a50516"
COSTLY = {"prepare", "generate", "capture", "train"}


@pytest.fixture
def code_of(once):
    def unpack(commit, folder):
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
        if archive.returncode:
            pytest.skip(f"this copy has no commit {commit}")
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder, filter="data")

    return lambda commit: once(commit, partial(unpack, commit))


@pytest.fixture
def release(code_of):
    return code_of(FIRST)


def init(path, code):
    folder = Folder(path, code)
    command = [sys.executable, "-m", "dflash", "init", "."]
    subprocess.run(command, cwd=path, env=folder.env, check=True, capture_output=True)
    return folder


def stored(folder):
    """The costly stages' files, and when each was written."""
    paths = (path for stage in COSTLY for path in folder.path.glob(f"results/cache/{stage}-*/*"))
    return {path: path.stat().st_mtime_ns for path in paths}


def losses(folder):
    return [line["loss"] for line in folder.metrics()]


@pytest.mark.parametrize("commit", [pytest.param(FIRST, marks=pytest.mark.full), SECOND])
def test_finished_work_is_reused_and_interrupted_training_resumes(
    commit, code_of, unbroken, target_folder, tmp_path
):
    target = shutil.copytree(target_folder, tmp_path / "target")
    (target / "trainer_state.json").write_text("{}")  # it was in the first release's keys
    old = init(tmp_path / "work", code_of(commit)).make_tiny(target)
    old.kill_at("logging step 7")
    stopped = old.copy(tmp_path / "stopped")
    old.run()
    before, released = stored(old), losses(old)

    assert stopped.rules("train") & COSTLY == {"train"}
    assert "Resuming after step 4" in stopped.screen.read_text()
    assert losses(stopped) == released

    (target / "notes.txt").write_text("Dropped in since.")
    finished = Folder(old.path)
    assert not finished.rules() & COSTLY
    assert stored(finished) == before and finished.read("summary.json")["lossless"]
    for holder in "prepare-*", "generate-*", "capture-*", "train-*/prompts.u64":
        (path,) = finished.path.glob(f"results/cache/{holder}")
        assert not path.stat().st_mode & 0o077  # as private as pytest's folder makes the sources

    # Today's code, from nothing, writes the same text and trains alike.
    for stage in ("prepare", "generate"):
        assert unbroken.record(stage)["digest"] == old.record(stage)["digest"]
    finished.forget("train")
    finished.run("train")
    assert losses(finished) == released


def test_a_clones_run_outlives_the_upgrade_of_its_overlay(code_of, target_folder, tmp_path):
    old = init(tmp_path / "work", code_of(SECOND))
    old.write_prompts("train.jsonl", [f"Count to {n}." for n in range(40)])
    mine = {
        "name": "tiny",
        "target": {"model": str(target_folder)},
        "data": {"sources": ["train.jsonl"], "self_prompts": 0}
        | {"max_new_tokens": 16, "max_length": 128},
        "drafter": {"layers": 1},
        "train": {"steps": 2, "row_slots": 128},
        "topology": {"gpus": 0},
    }
    (old.path / "mine.yaml").write_text(json.dumps(mine))
    words = ["train", "--configfile", "config/smollm2-gpu.yaml", "mine.yaml"]
    old.run(*words)

    shutil.copytree(ROOT / "config", old.path / "config", dirs_exist_ok=True)  # as a pull does
    new = Folder(old.path)
    assert not new.rules(*words) & COSTLY
    said = new.screen.read_text()
    assert 'drafter.architecture stays "dflash" (today "dflash2")' in said
    assert "train.steps stays" not in said  # that one is the user's
    assert not new.rules("-n", *words) & COSTLY  # now that today's code has saved the plan
    asked = new.rules("-n", *words, "--config", "drafter={architecture: dflash2}")
    assert asked & COSTLY == {"train"}
    new.run("-n", *words, "--config", "name=other")
    assert " stays " not in new.screen.read_text()


@pytest.mark.parametrize("overlay", sorted(path.name for path in ROOT.glob("config/*.yaml")))
def test_each_shipped_config_keeps_its_released_keys(overlay, code_of, in_a_folder):
    shutil.copytree(code_of(SECOND) / "config", "config")
    Path("mine.yaml").write_text("{dtype: float32, target: {model: model}, topology: {gpus: 0}}")
    Path("released.yaml").write_text(json.dumps(RELEASED))
    stack = [Path("config/config.yaml"), Path("config", overlay), Path("mine.yaml")]
    old = plan_experiment(read_config([Path("released.yaml"), *stack]))
    old.model_copy(update={"defaults": {}}).save()  # that release recorded none
    old.paths.folder("generate").mkdir(parents=True)

    shutil.copytree(ROOT / "config", "config", dirs_exist_ok=True)
    new = plan_experiment(read_config(stack))
    assert all(new.keys[stage] == old.keys[stage] for stage in COSTLY)


@pytest.mark.parametrize("is_clone", [True, False])
def test_a_users_edit_of_a_shipped_config_is_obeyed(is_clone, code_of, in_a_folder):
    """In a clone it was made before the upgrade, and in a folder of `init` after it."""
    shutil.copytree(code_of(SECOND) / "config", "config")
    Path("mine.yaml").write_text("{dtype: float32, target: {model: model}}")
    stack = [Path("config/config.yaml"), Path("config/smollm2-gpu.yaml"), Path("mine.yaml")]
    edited = stack[1].read_text().replace("drafter: {", "drafter: {architecture: dflash2, ")
    if is_clone:
        stack[1].write_text(edited)
    old = plan_experiment(read_config(stack))
    old.model_copy(update={"defaults": {}}).save()
    old.paths.folder("generate").mkdir(parents=True)

    stack[1].write_text((ROOT / stack[1]).read_text() if is_clone else edited)
    config = read_config(stack)
    assert (config.drafter.architecture, config.train.steps) == ("dflash2", 2500)


def test_a_new_default_redoes_no_finished_work(finished, tmp_path):
    shutil.copytree(ROOT / "dflash", tmp_path / "next/dflash")
    settings = tmp_path / "next/dflash/config.py"
    text = settings.read_text()
    for old, new in [
        ('temperature: Auto | NonNegativeFloat = "auto"', "0.7"),
        ("causal: bool = False", "True"),
    ]:
        assert old in text
        text = text.replace(old, f"{old.split(' = ')[0]} = {new}", 1)
    settings.write_text(text)
    upgraded = Folder(finished.path, tmp_path / "next")
    assert not upgraded.rules("-n") & COSTLY
    assert 'data.temperature stays "auto" (today 0.7)' in upgraded.screen.read_text()
    assert upgraded.rules("-n", "--config", "name=new") >= {"generate", "capture", "train"}


@pytest.mark.full
@pytest.mark.parametrize(("lr", "held_out"), [("auto", 0), (1e-3, 256)])
def test_a_run_with_large_steps_keeps_its_rate(lr, held_out, release, target_folder, tmp_path):
    """The second is a production overlay, then and now."""
    old = init(tmp_path / "work", release).make_tiny(target_folder)
    old.configure(train={"lr": lr, "row_slots": 1024, "steps": 2})
    old.run("train")
    new = Folder(old.path)
    new.configure(train={"lr": "auto"}, evaluate={"held_out": held_out})
    assert not new.rules("-n") & COSTLY
    assert "The learning rate stays" in new.screen.read_text()
    assert new.rules("-n", "--config", "train={lr: 0.007}") & COSTLY == {"train"}


@pytest.mark.full
def test_replies_and_states_are_lent_to_more_data(release, target_folder, tmp_path):
    old = init(tmp_path / "work", release).make_tiny(target_folder)
    old.run("train")
    new = Folder(old.path)
    grown = new.copy(tmp_path / "grown")
    grown.write_prompts("train.jsonl", ["New.", *(f"Count to {n}." for n in range(300))])
    assert "states of 320 documents were captured before" in grown.run("capture")
    assert "of the text was written before" in grown.screen.read_text()
    assert not new.rules("-n", "--config", "evaluate={held_out: 256}") & COSTLY
    assert new.rules("-n", "--config", "evaluate={held_out: 9}") >= COSTLY


@pytest.mark.full
@pytest.mark.parametrize("architecture", ["dflash", "dflash2"])
def test_the_smoke_run_is_reused_and_trains_to_the_same_losses(architecture, release, tmp_path):
    smoke = [
        "--configfile",
        "config/smoke.yaml",
        "--config",
        f"drafter={{architecture: {architecture}}}",
    ]
    old = init(tmp_path / "work", release)
    new = Folder(old.path)
    old.home = new.home = old.path / "results/smoke"
    old.run(*smoke)
    before, released = stored(old), losses(old)
    assert not new.rules(*smoke) & COSTLY and stored(new) == before
    assert new.rules("train", "-R", "prepare", *smoke) >= COSTLY  # under the defaults that it keeps
    assert not stored(new).items() & before.items()
    assert losses(new) == released


@pytest.mark.full
@pytest.mark.parametrize(
    ("template", "replies", "stage", "right"),
    [
        ("answer_closed_by_marker.jinja", "keep", "prepare", True),
        ("effort_variable.jinja", "generate", "generate", True),
        ("prompt_opens_thought.jinja", "keep", "prepare", False),
        ("prompt_opens_thought.jinja", "generate", "generate", False),  # with the same digest
        ("chat_template.json", None, "generate", False),  # the target's own prompts alone
    ],
)
def test_data_is_read_anew_only_if_it_was_read_wrongly(
    template, replies, stage, right, release, target_folder, tmp_path
):
    target = shutil.copytree(target_folder, tmp_path / "target")
    (target / "chat_template.jinja").unlink()
    shutil.copy(INPUTS / "templates" / template, target / f"chat_template{Path(template).suffix}")
    old = init(tmp_path / "work", release).make_tiny(target)
    (old.path / "train.jsonl").write_text(
        jsonl({"messages": chat(f"Q{n}", "A", "R", "B")} for n in range(4))
    )
    data = {"replies": replies, "self_prompts": 0} if replies else {"sources": []}
    old.configure(data=data | {"max_length": 256, "max_new_tokens": 8}, train={"row_tokens": 256})
    old.run(stage)
    before, new = stored(old), Folder(old.path)
    assert (stage in new.rules(stage)) != right
    assert stored(new).items() >= before.items()
    for name in ("memory.json", "pins.json"):
        (new.path / "results/cache" / name).unlink()
    assert stage not in new.rules(stage, "-n")
