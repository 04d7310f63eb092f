"""The dflash-workflow command."""

import shutil
import subprocess
import sys
import zipfile

import pytest
import tiny
import torch
from folders import ROOT, Folder

from dflash.system.files import try_lock


def test_a_wheel_alone_gives_a_working_folder(tmp_path):
    source, unwanted = tmp_path / "source", shutil.ignore_patterns(".*", "results", "build")
    shutil.copytree(ROOT, source, symlinks=True, ignore=unwanted)
    build = [
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
    ]
    subprocess.run([*build, "--quiet", source], cwd=tmp_path, check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    shutil.rmtree(source)
    ours, packed = (
        {
            p.relative_to(top)
            for p in top.glob("dflash/**/*.*")
            if not {"__pycache__", "starter"} & {*p.parts}
        }
        for top in (ROOT, tmp_path / "site")
    )
    assert packed == ours

    folder = Folder(tmp_path / "my folder")
    folder.env |= {"PYTHONPATH": str(tmp_path / "site"), "HF_HUB_OFFLINE": "1"}
    subprocess.run(
        [sys.executable, "-m", "dflash", "init", "."], cwd=folder.path, env=folder.env, check=True
    )
    screen = folder.run("-n", "--configfile", "config/smoke.yaml")
    assert "results/smoke/report.html" in screen and "workflow/profiles/default" in screen
    assert (folder.path / "docs/data.md").exists()


def test_init_keeps_what_the_user_changed(command, tmp_path):
    command(tmp_path, "init", "work")
    (tmp_path / "work/config/config.yaml").write_text("mine")
    (tmp_path / "work/config/smoke.yaml").unlink()
    assert "Kept your work/config/config.yaml" in command(tmp_path, "init", "work").out
    assert (tmp_path / "work/config/config.yaml").read_text() == "mine"
    assert (tmp_path / "work/config/smoke.yaml").exists()
    assert "experiment" in command(tmp_path / "work", "ls").out
    with pytest.raises(SystemExit, match="not a working folder"):
        command(tmp_path, "clean")


def test_clean_shows_and_then_removes_only_what_no_experiment_uses(command, finished):
    cache = finished.path / "results/cache"
    stray = shutil.copytree(finished.cache("capture"), cache / "capture-0123456789ab")
    (cache / "my-notes").mkdir()
    # A later config that never got far must not cost the finished results their caches.
    saved = finished.home / "stages/experiment.json"
    saved.write_text(
        saved.read_text()
        .replace('"train": "', '"train": "0')
        .replace('"report": "', '"report": "0')
    )
    before, listing = set(cache.iterdir()), command(finished.path, "ls").out
    assert "unfinished, with earlier results" in listing
    assert [line.split()[0] for line in listing.splitlines() if line.endswith("none")] == [
        stray.name
    ]
    assert stray.name in command(finished.path, "clean").out and stray.exists()
    with try_lock(cache / "run.lock"), pytest.raises(SystemExit, match="A run is alive"):
        command(finished.path, "clean", "--yes")
    assert stray.name in command(finished.path, "clean", "--yes").out
    assert set(cache.iterdir()) == before - {stray}
    for unknown in ("{", '{"unresolved": {"target": "offline"}}'):
        saved.write_text(unknown)
        with pytest.raises(SystemExit, match="what it uses is not known"):
            command(finished.path, "clean", "--yes")


def test_generate_streams_the_targets_own_answer(command, finished, monkeypatch):
    monkeypatch.setattr("dflash.system.machine.fastest_dtype", lambda gpu: "float32")
    monkeypatch.setattr("dflash.system.machine.cores", lambda: 1)
    shutil.rmtree(finished.path / "results/cache")
    tokenizer, asked = tiny.tokenizer(), [{"role": "user", "content": "Count to 9."}]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    tokens = tiny.language_model().generate(torch.tensor([prompt]), max_new_tokens=30)
    said = command(finished.path, "generate", "Count to 9.", "--max-new-tokens", "30")
    assert said.out == tokenizer.decode(tokens[0, len(prompt) :], skip_special_tokens=True) + "\n"
    assert "tiny: acceptance length" in said.err
    with pytest.raises(SystemExit, match="Those that have one: tiny"):
        command(finished.path, "generate", "Hi", "--name", "other")


def test_show_marks_the_replies_and_needs_no_run(command, finished):
    shown = command(finished.path, "show", "-n", "2").out
    assert shown.count("--- tiny, document") == 2 and "<s>u\nCount to 1.</s>\n<s>a\n«" in shown
    (finished.path / "a.jsonl").write_text('{"prompt": "Q\\u001b[2J", "response": "A"}')
    (finished.path / "mine.yaml").write_text("data: {sources: a.jsonl, replies: keep}")
    shown = command(finished.path, "show", "--configfile", "mine.yaml").out
    assert "2 supervised" in shown and "<s>u\nQ\\x1b[2J</s>\n<s>a\n«A</s>»" in shown
    with pytest.raises(SystemExit, match="a --name of: tiny"):
        command(finished.path, "show", "--name", "other")
