"""The target on a real vLLM: the one that TEST_VLLM names, or on a GPU the pinned one."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pictures
import pytest
import tiny
import torch
from chats import jsonl
from folders import Folder, wait_until
from transformers import AutoModelForCausalLM

from dflash.catalog.heads import HEADS
from dflash.engines.vllm import install_pinned
from dflash.target.capture import Capturer
from dflash.target.model import Target
from dflash.tokens.excerpts import Excerpt
from dflash.tokens.shards import Shard

COMMAND, GPU = os.getenv("TEST_VLLM", ""), torch.cuda.is_available()
pytestmark = [pytest.mark.full, pytest.mark.skipif(not (COMMAND or GPU), reason="needs vLLM")]

# Small, so that several can share a GPU, and uncompiled, so that they start soon.
ARGS = "--enforce-eager --gpu-memory-utilization 0.04 --kv-cache-memory-bytes 500000000"
ARGS += " --max-num-seqs 32 --max-num-batched-tokens 2048"
SHAPE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.04}
OF_FAMILY = {
    "qwen3_moe": {"moe_intermediate_size": 128},
    "qwen3_5": {
        "mamba_ssm_dtype": "float32",
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "rope_parameters": tiny.HYBRID["rope_parameters"] | {"mrope_section": [6, 5, 5]},
    },
}


EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
ROUTED = EXPERTS | {"n_routed_experts": 8, "n_group": 1, "topk_group": 1}
# In sizes that vLLM's kernels take. With larger weights, a hybrid's text is too chaotic to draft.
KINDS = {
    "deepseek_v3": ROUTED  # latent attention, with experts
    | {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}  # transformers assumes these
    | {"num_attention_heads": 16, "num_key_value_heads": 16, "first_k_dense_replace": 1}
    | {"q_lora_rank": 128, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64},
    "qwen3_next": EXPERTS  # gated delta
    | {"num_experts": 8, "shared_expert_intermediate_size": 128}
    | {key: tiny.HYBRID[key] for key in ("layer_types", "linear_num_key_heads")}
    | {"linear_num_value_heads": 4, "initializer_range": 0.015},
    "nemotron_h": {  # Mamba
        "hybrid_override_pattern": "M-*M-*",
        "mamba_num_heads": 8,
        "mamba_head_dim": 64,
        "n_groups": 1,
        "initializer_range": 0.01,
    },
    "smollm3": {"pad_token_id": 263},  # only the Transformers backend runs it
}


def on_vllm(path, family="llama", shape=SHAPE, stops=True, **changes):
    model = tiny.language_model(family, **shape | (OF_FAMILY | KINDS).get(family, {}))
    model.get_output_embeddings().weight.data[tiny.STOP] *= stops
    model.bfloat16().save_pretrained(path / "target")
    tiny.tokenizer().save_pretrained(path / "target")
    folder = Folder.create(path / "work", path / "target")
    folder.configure(
        dtype="bfloat16",
        target={"engine": "vllm"},
        capture={"engine": "vllm"},
        engines={"vllm": {"command": COMMAND, "args": ARGS}},
        topology={"gpus": int(GPU)},
    )
    folder.configure(**changes)
    folder.env["SPT_NOENV"] = "1"  # so that its processes keep their environment, and are found
    return folder


def documents(folder, stage):
    return [one for path in sorted(folder.cache(stage).glob("*.arrow")) for one in Shard(path)]


def agreement(target, written):
    """The share of tokens that transformers would choose too. Random weights have many ties."""
    model, same = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32), []
    for one in written[::10]:
        tokens = torch.tensor(one.tokens).long()
        chosen = model(tokens[None]).logits[0, :-1].argmax(-1)
        same += (chosen == tokens[1:])[torch.tensor(one.supervised[1:])].tolist()
    return sum(same) / len(same)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_5"])
def test_its_stored_states_are_ours(family, tmp_path):
    folder = on_vllm(tmp_path, family, drafter={"target_layers": [0, 2, 4]})
    folder.configure(target={"engine": "builtin"}, drafter={"sliding_window": 32})
    rules = "Answer in full words, and never skip a number. "  # later requests find it cached
    folder.write_prompts("train.jsonl", [f"{rules}Count to {n}." for n in range(300)])
    folder.run("capture", seconds=1800)
    stored = documents(folder, "capture")[::10]
    texts = {one.text_hash(): one for one in documents(folder, "generate")}
    wanted = [Excerpt(texts[d.source], d.start, d.start, d.start + len(d.tokens)) for d in stored]
    ours = Capturer(Target.load(tmp_path / "target", tiny.CPU, torch.float32, [0, 2, 4]))
    theirs = torch.cat([torch.tensor(one.states).view(torch.bfloat16) for one in stored]).float()
    by_tap = (states.unflatten(1, (3, -1)) for states in (theirs, ours.states(wanted)))
    cosines = torch.cosine_similarity(*by_tap, 2).mean(0)
    print(family, "mean cosine of each tap:", cosines.tolist())
    assert cosines.min() > 0.999 and folder.record("capture")["engine"] == "vllm"
    folder.assert_tidy()


def test_it_enforces_schemas_and_counts_one_that_it_refuses(tmp_path):
    folder = on_vllm(tmp_path, data={"self_prompts": 0, "max_new_tokens": 64})
    schema = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
    held = {"type": "json_schema", "json_schema": {"schema": schema}}
    rows = [{"prompt": f"Q{n}", "response_format": held, "temperature": 1} for n in range(8)]
    odd = {"type": "json_schema", "json_schema": {"schema": {"type": "odd"}}}
    (folder.path / "train.jsonl").write_text(
        jsonl([*rows, {"prompt": "Q", "response_format": odd}])
    )
    folder.run("generate", seconds=1800)
    decode = tiny.tokenizer().decode
    replies = [decode(one.tokens[one.supervised]) for one in documents(folder, "generate")]
    assert all(reply.lstrip().startswith("{") for reply in replies[:8])
    assert folder.record("generate")["unenforced_schemas"] == 1


def kill_the_engine(folder, run, when):
    wait_until(lambda: when() or run.poll() is not None, 1800)
    assert run.poll() is None, folder.screen.read_text()
    (engine,) = [one for one in folder.processes() if one.name().startswith("VLLM::Engine")]
    engine.send_signal(signal.SIGKILL)


def test_a_killed_replica_loses_nothing_in_generate_or_in_streaming(tmp_path):
    folder = on_vllm(tmp_path, topology={"mode": "streaming", "spool_gib": 0.002})
    folder.write_prompts("train.jsonl", [f"Count to {n}." for n in range(700)])
    folder.trap("logging step 3")
    run = folder.start()
    kill_the_engine(folder, run, lambda: any(folder.path.glob("results/cache/*/journal-*")))
    kill_the_engine(folder, run, (folder.path / "sprung").exists)
    folder.release()
    assert run.wait(1800) == 0, folder.screen.read_text()
    restarted = re.findall(r"\[(\w+)\] vLLM replica 0 died", folder.screen.read_text())
    assert restarted == ["generate", "train"] and folder.record("train")["restarts"] == 0
    assert [line["step"] for line in folder.metrics()] == list(range(1, 25))
    assert folder.read("summary.json")["lossless"]

    written = documents(folder, "generate")
    assert len(written) >= 700 + 15  # an empty prompt of its own is left out
    assert agreement(tmp_path / "target", written) > 0.9
    folder.assert_tidy()


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_an_fp8_checkpoint_goes_from_validate_to_the_report(tmp_path):
    folder = on_vllm(tmp_path, target={"engine": "auto"}, capture={"engine": "auto"})
    tiny.quantize(tmp_path / "target")
    folder.run(seconds=1800)
    summary = folder.read("summary.json")
    engines = [summary["stages"][stage]["engine"] for stage in ("generate", "capture", "evaluate")]
    assert engines == ["vllm"] * 3 and "Measured by vLLM alone" in summary["warnings"]
    assert len(summary["slot_acceptance"]) == 7
    assert summary["acceptance_length"] == pytest.approx(1 + sum(summary["slot_acceptance"]))


@pytest.mark.parametrize("kind", KINDS)
def test_any_kind_that_it_taps_gets_a_drafter_that_it_accepts(kind, tmp_path):
    folder = on_vllm(
        tmp_path,
        kind,
        train={"steps": 400, "log_every": 100, "validate_every": 400, "checkpoint_every": 400},
        bench={"engine": "vllm", "baselines": [], "draft_lengths": [7], "concurrency": [4]},
    )
    folder.configure(bench={"max_servers": 2}, evaluate={"held_out": 32, "timed_prompts": 0})
    cosine = re.search(r"a cosine of ([\d.]+)", folder.run(seconds=3600))[1]
    accepted = folder.read("summary.json")["served"]["acceptance_length"]
    print(kind, "cosine:", cosine, "acceptance length:", accepted)
    assert float(cosine) >= 0.99 and accepted > 1.2  # by chance it is 1 + 1 / 264


@pytest.mark.parametrize(("family", "spread"), [("qwen3_moe", 0.1), ("qwen3_5", 0.015)])
def test_it_accepts_of_dflash_2_what_we_do_for_experts_and_for_hybrids(family, spread, tmp_path):
    folder = on_vllm(
        tmp_path,
        family,
        SHAPE | {"initializer_range": spread},  # so that its text is neither a loop nor chaos
        stops=False,  # or replies may be too short to measure
        drafter={"architecture": "dflash2", "mask_token_id": 262},
        train={"steps": 400, "log_every": 100, "validate_every": 400, "checkpoint_every": 400},
        bench={"engine": "vllm", "baselines": [], "draft_lengths": [7], "concurrency": [4]},
    )
    args = f"{ARGS} --language-model-only"  # the hybrid has no image processor
    folder.configure(engines={"vllm": {"command": COMMAND, "args": args}})
    folder.configure(target={"engine": "builtin"}, capture={"engine": "builtin"})
    folder.configure(bench={"max_servers": 2}, evaluate={"held_out": 64, "timed_prompts": 0})
    folder.run(seconds=3600)
    summary = folder.read("summary.json")
    ours, served = summary["acceptance_length"], summary["served"]["delivered_length"]
    print(family, "acceptance lengths:", ours, served)
    assert ours > 1.2  # by chance it is 1 + 1 / 264
    assert served == pytest.approx(ours, rel=0.15)


def test_calls_with_images_go_from_a_log_to_a_verdict(tmp_path):
    folder = on_vllm(tmp_path, target={"engine": "auto"}, capture={"engine": "auto"})
    pictures.save_target(tmp_path / "target", **SHAPE)
    calls = [pictures.call(f"Count to {n}.", *[pictures.url(n)] * (n % 4 > 0)) for n in range(60)]
    (folder.path / "train.jsonl").write_text(jsonl(calls))
    folder.configure(
        data={"self_prompts": 0, "max_new_tokens": 8},
        evaluate={"sources": [], "held_out": 12, "max_new_tokens": 8},
        bench={"engine": "vllm", "baselines": [], "draft_lengths": [7], "concurrency": [2]},
    )
    folder.configure(bench={"max_servers": 2, "prompts": 4})
    said = folder.run(seconds=3600)
    assert float(re.search(r"In an image it is ([\d.]+\d)", said)[1]) >= 0.99
    summary = folder.read("summary.json")
    assert [*summary["breakdown"]["images"]] == ["without images", "with images"]
    assert "images" in {one["kind"] for one in summary["served"]["comparisons"]}
    assert folder.read("data.json")["dropped"] == {"in evaluate.held_out": 12}


ADAPT = """
import sys, peft, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
settings = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
peft.get_peft_model(model, settings).save_pretrained(sys.argv[2])
"""


def test_an_adapter_goes_from_validate_to_the_report(tmp_path):
    folder = on_vllm(tmp_path, target={"adapter": "adapter"})
    folder.env["PYTHONPATH"] += os.pathsep + str(Path(sys.prefix, "peft"))
    words = [sys.executable, "-c", ADAPT, tmp_path / "target", folder.path / "adapter"]
    subprocess.run(words, env=folder.env, check=True)
    folder.run(seconds=1800)
    assert folder.read("summary.json")["stages"]["generate"]["engine"] == "vllm"
    written = documents(folder, "generate")
    assert agreement(folder.cache("merged") / "model", written) > 0.9
    assert agreement(tmp_path / "target", written) < 0.7


RESOLVE = """
import sys
from vllm.model_executor.models.registry import ModelRegistry
for name in sys.argv[1:]:
    ModelRegistry.models[name].load_model_cls()
"""


def test_its_environment_imports_each_family_and_each_drafter():
    targets = "Llama Mistral Qwen2 Qwen3 Qwen3Moe Qwen3_5 Gemma4 GptOss"
    names = [f"{name}ForCausalLM" for name in targets.split()]
    names += ["Mistral3ForConditionalGeneration", *(kind.export_class for kind in HEADS.values())]
    programs = Path(COMMAND).parent if COMMAND else install_pinned() / "bin"
    words = [programs / "python", "-c", RESOLVE, *names]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
