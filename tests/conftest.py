import base64
import json
import os
import shutil
import sys
from contextlib import suppress

import psutil
import pytest
import torch
from filelock import FileLock
from folders import Folder
from huggingface_hub import constants
from mocks import serving

from dflash.__main__ import main

torch.set_num_threads(1)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_modifyitems(items):
    """Whole runs first. One worker then starts on those, and the other need not wait for it."""
    items.sort(key=lambda item: "unbroken" not in item.fixturenames)


@pytest.fixture(autouse=True)
def one_thread():
    """A stage that runs in this process takes every core, and would then fight the other worker."""
    yield
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """Builds a folder once for all of pytest's workers."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def build(name, fill):
        with FileLock(base / f"{name}.lock"):
            if not (base / f"{name}.built").exists():
                shutil.rmtree(base / name, ignore_errors=True)
                fill(base / name)
                (base / f"{name}.built").touch()
        return base / name

    return build


@pytest.fixture(scope="session")
def target_folder(once):
    import tiny  # it imports Triton, which must first be told to interpret

    return once("target", tiny.save_target)


@pytest.fixture(scope="session")
def unbroken(once, target_folder):
    """A finished run: cached, on one rank. Not to be changed."""

    def run(path):
        folder = Folder.create(path, target_folder)
        folder.configure(evaluate={"show_own_prompts": True})
        folder.env["NOTE_SOURCES"] = "1"
        folder.run()

    return Folder(once("unbroken", run))


@pytest.fixture
def finished(unbroken, tmp_path):
    folder = unbroken.copy(tmp_path / "work")
    yield folder
    for process in folder.processes():  # only after a failure
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.fixture
def untrained(finished):
    finished.forget("train")
    return finished


@pytest.fixture
def fresh(tmp_path, target_folder):
    return Folder.create(tmp_path / "fresh", target_folder)


@pytest.fixture(scope="session")
def target(target_folder):
    from dflash.target.model import Target

    return Target.load(target_folder, torch.device("cpu"), torch.float32, [1, 3])


@pytest.fixture(scope="session")
def export(once, target):
    """Gives the folder of a kind of trained drafter."""
    import trained

    return lambda kind: once(f"export-{kind}", lambda path: trained.train(path, target, kind))


@pytest.fixture
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text("{}")
    (tmp_path / "a.jsonl").write_text("one")


@pytest.fixture
def command(monkeypatch, capsys):
    def run(folder, *words):
        monkeypatch.chdir(folder)
        monkeypatch.setattr(sys, "argv", ["dflash-workflow", *words])
        main()
        return capsys.readouterr()

    return run


@pytest.fixture
def hub(monkeypatch):
    """A mock of the hub: whether its one repository is private, and that repository's files."""
    held = {"private": None, "files": {}}

    def answer(path, headers, body):
        if "denied" in json.dumps([path, str(body)[:99]]):
            return 403, {"error": "no"}, {}
        if path == "/api/repos/create":
            if held["private"] is None:
                held["private"] = body.get("private") or body.get("visibility") == "private"
            return 200, {"url": f"{url}/us/drafter"}, {}
        if "/preupload/" in path:
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return 200, {"files": [{"path": one["path"]} | mode for one in body["files"]]}, {}
        if "/commit/" in path:
            for one in (json.loads(line)["value"] for line in body.splitlines()[1:]):
                held["files"].pop(one["path"], None)
                if "content" in one:  # or else it is deleted
                    held["files"][one["path"]] = base64.b64decode(one["content"])
            return 200, {"commitUrl": f"{url}/us/drafter/commit/a", "commitOid": "a"}, {}
        siblings = [{"rfilename": name} for name in held["files"]]
        return 200, {"id": "us/drafter", "private": held["private"], "siblings": siblings}, {}

    with serving(answer) as url:
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield held
