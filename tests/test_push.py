"""The model card, and dflash-workflow push against a mock of the hub."""

import base64
import json

import pytest
from huggingface_hub import ModelCard, constants
from mocks import serving


@pytest.fixture
def hub(monkeypatch):
    """What it holds: whether the repository is private, and its files."""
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
            sent = [json.loads(line)["value"] for line in body.splitlines()[1:]]
            held["files"] = {one["path"]: base64.b64decode(one["content"]) for one in sent}
            return 200, {"commitUrl": f"{url}/us/drafter/commit/a", "commitOid": "a"}, {}
        return 200, {"id": "us/drafter", "private": held["private"]}, {}

    with serving(answer) as url:
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield held


def test_push_is_private_and_its_card_names_no_local_path(command, finished, hub, target_folder):
    finished.configure(export={"license": "apache-2.0"})
    finished.run()
    said = command(finished.path, "push", "tiny", "us/drafter").out
    assert "which is private" in said and "Its card has no base_model." in said
    files = hub["files"]
    assert hub["private"] and files.keys() == {
        "config.json",
        "model.safetensors",
        "provenance.json",
        "drafter.gguf",
        "README.md",
    }
    assert files["model.safetensors"] == (finished.home / "drafter/model.safetensors").read_bytes()
    card = ModelCard(files["README.md"].decode())
    assert card.data.license == "apache-2.0" and "speculative-decoding" in card.data.tags
    assert str(target_folder.parent) not in card.text and "results/" not in card.text
    assert "vLLM, 0.26 or later" in card.text and "| 320 conversations, of " in card.text
    assert 'vllm serve "$TARGET"' in card.text and '"model": "us/drafter"' in card.text
    assert f"| {finished.read('summary.json')['acceptance_length']:.2f} |" in card.text


def test_push_refuses_a_public_repository_unless_told(command, unbroken, hub):
    hub["private"] = False
    with pytest.raises(SystemExit, match=r"is public\. Add --public"):
        command(unbroken.path, "push", "tiny", "us/drafter")
    with pytest.raises(SystemExit, match="hf auth login"):
        command(unbroken.path, "push", "tiny", "us/denied")
    assert not hub["files"]
    assert "which is public" in command(unbroken.path, "push", "tiny", "us/drafter", "--public").out
