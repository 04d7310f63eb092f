"""Working folders that the latest release made and ran, under today's code.

The release is taken from git's history, so these need a full clone.
"""

import io
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from chats import INPUTS, chat, jsonl
from folders import ROOT, Folder

RELEASE = "12a62e6"
COSTLY = {"prepare", "generate", "capture", "train"}


@pytest.fixture(scope="module")
def release(once):
    def unpack(folder):
        archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
        if archive.returncode:
            pytest.skip(f"this copy has no commit {RELEASE}")
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder, filter="data")

    return once("release", unpack)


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


@pytest.mark.full
def test_finished_work_is_reused_and_interrupted_training_resumes(release, target_folder, tmp_path):
    target = shutil.copytree(target_folder, tmp_path / "target")
    (target / "trainer_state.json").write_text("{}")  # it was in that release's keys
    old = init(tmp_path / "work", release).make_tiny(target)
    old.run()
    (target / "notes.txt").write_text("Dropped in since.")
    before, unbroken = stored(old), losses(old)
    interrupted = old.copy(tmp_path / "interrupted", release)

    new = Folder(old.path)
    assert not new.rules() & COSTLY
    assert stored(new) == before and new.read("summary.json")["lossless"]

    (target / "notes.txt").unlink()
    interrupted.forget("train")
    interrupted.trap("logging step 7")
    run = interrupted.start()
    interrupted.wait_for_trap(run)
    for process in interrupted.processes():
        process.kill()
    run.wait()
    interrupted.release()
    new = Folder(interrupted.path)
    assert new.rules("train") & COSTLY == {"train"}
    assert "Resuming after step 4" in new.screen.read_text()
    assert losses(new) == unbroken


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
    new.forget(*COSTLY)
    assert new.rules("train", *smoke) >= COSTLY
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
