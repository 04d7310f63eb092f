"""The rule bench on a real llama.cpp server. The first run builds it, which takes ten minutes."""

import json
import shutil

import pytest
from folders import ROOT, Folder
from gguf import GGUFReader

from dflash.reporting.advice import ALARM, WRONG_EXPORT

pytestmark = pytest.mark.full

SUBJECTS = ["rivers", "cats", "bread", "rain", "trains", "music", "chess", "bees"]


@pytest.mark.parametrize("architecture", ["dflash", "dflash2", "dspark"])
def test_the_server_accepts_what_we_do_and_a_wrong_export_raises_the_alarm(
    architecture, command, tmp_path
):
    folder = Folder(tmp_path)
    for name in ("workflow", "config"):
        shutil.copytree(ROOT / name, tmp_path / name)
    # A few steps learn these replies by heart, and without the full stop they begin alike.
    folder.write_prompts("train.jsonl", [f"Tell me about {one}." for one in SUBJECTS] * 2)
    folder.write_prompts("held.jsonl", [f"Tell me about {one}" for one in SUBJECTS])
    folder.configure(
        name="tiny",
        dtype="float32",
        data={
            "sources": ["train.jsonl"],
            "self_prompts": 0,
            "max_new_tokens": 32,
            "max_length": 128,
        },
        drafter={"architecture": architecture, "layers": 1, "block_size": 4},
        train={"steps": 60, "rows_per_step": 1, "row_tokens": 384, "row_slots": 384},
        topology={"gpus": 0},
        evaluate={"sources": ["held.jsonl"], "max_new_tokens": 32, "timed_prompts": 0},
        bench={"engine": "llama.cpp", "concurrency": [1], "draft_lengths": [3], "prompts": 2},
    )
    folder.run(seconds=3600)
    summary = folder.read("summary.json")
    served = summary["served"]
    assert served["acceptance_length"] == pytest.approx(summary["acceptance_length"], rel=0.03)
    assert served["acceptance_length"] > 1.1 and ALARM not in summary["warnings"]
    assert {one["method"] for one in served["baselines"]} == {"plain", "ngram"}
    tried = {run["settings"] for run in served["runs"]}
    assert "3 drafts and quantized weights" in tried and not served["failures"]
    assert any("adaptive" in name for name in tried) == (architecture != "dspark")
    assert served["drift"] > 0  # the winner was started again
    (run,) = served["chosen"]["runs"]
    assert 0 < run["first_token_ms"]["median"] < 32 * run["ms_per_token"] and run["later_token_ms"]

    if architecture == "dflash":
        words = ["--target", "HuggingFaceTB/SmolLM2-135M-Instruct", "--prompts", "held.jsonl"]
        words += ["--engine", "llama.cpp", "--concurrency", "1", "--draft-lengths", "3"]
        said = command(tmp_path, "compare", "tiny", *words, "--max-new-tokens", "32", "--json")
        figures = json.loads(said.out)
        (drafted,), (free,) = figures["drafters"][0]["served"]["best"], figures["ngram"]["best"]
        assert drafted["acceptance_length"] == pytest.approx(served["acceptance_length"], rel=0.2)
        assert free["plain_tokens_per_s"] == drafted["plain_tokens_per_s"] and free["speedup"] > 0

    config = folder.read("drafter/config.json")
    taps = config["dflash_config"]["target_layer_ids"]
    config["dflash_config"]["target_layer_ids"] = [tap + 1 for tap in taps]
    (folder.home / "drafter/config.json").write_text(json.dumps(config))
    assert folder.rules() == {"bench", "report"}
    summary = folder.read("summary.json")
    # Neighbouring layers are so alike that acceptance may move either way, or not at all.
    shifted = GGUFReader(folder.home / "drafter.gguf").fields["dflash.target_layers"].contents()
    assert shifted == [tap + 2 for tap in taps]  # GGUF counts them from 1
    starts = folder.cache("bench").glob("3-drafts-and-quantized-*.json")
    assert len([path for path in starts if "a-second-time" not in path.name]) == 2
    assert WRONG_EXPORT in summary["warnings"] and summary["decision"]["deploy"] is False
    folder.assert_tidy()
