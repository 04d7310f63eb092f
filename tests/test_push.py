"""The model card, and dflash-workflow push against a mock of the hub."""

import pytest
from huggingface_hub import ModelCard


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


def test_push_removes_the_earlier_drafters_files_and_no_others(command, finished, hub):
    hub["files"] |= dict.fromkeys(["drafter.gguf", "mask_embedding.pt", "LICENSE"], b"old")
    (finished.home / "drafter.gguf").unlink()
    command(finished.path, "push", "tiny", "us/drafter")
    assert [name for name, content in hub["files"].items() if content == b"old"] == ["LICENSE"]
