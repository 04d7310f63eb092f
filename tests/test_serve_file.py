"""serve.yaml and the flags that were measured, as vLLM's own parser reads them."""

import json
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from dflash.config import EngineConfig
from dflash.engines.deployment import Deployment
from dflash.engines.vllm import Vllm, install_pinned
from dflash.engines.vllm_options import as_file, as_words, serving_options, with_flags
from dflash.planning.served import Tuning

EVERYTHING = Tuning(
    schedule=((1, 8, 7), (9, 64, 0)),
    prefill_graphs=2048,
    **dict.fromkeys(["adaptive", "fp8", "sampled_drafts", "all_graphs", "flat_cache"], True),
)
OURS = Deployment(
    *("us/big", "0123", True, Path("results/é x"), Path(), 7, None, 64, "dflash"),
    tuning=EVERYTHING,
    has_template=True,
    variables={"enable_thinking": False, "note": "no: #1"},
)
FLAGS = [
    "",
    "-tp 2 -q fp8 --kv_cache_dtype=fp8 --seed -1 --gpu-memory-utilization 0.50",
    "--served-model-name no 007 --enable-prefix-caching --no-enable-prefix-caching",
    "--max-model-len 32k --reasoning-parser qwen3 -asc 2 --served-model-name on",
    """--hf-overrides '{"a": [1, null]}' --attention-config.flash_attn_version 2""",
]
PARSE = """
import json, sys
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser
current_platform.device_type = "cpu"
parser = FlexibleArgumentParser()
ServeSubcommand().subparser_init(parser.add_subparsers(dest="command"))
for words in json.load(sys.stdin):
    found = vars(parser.parse_args(words))
    found["model"] = found.pop("model_tag") or found["model"]
    print("=", json.dumps({k: repr(v) for k, v in found.items() if k != "config"}))
"""


def test_a_users_flags_win_key_by_key_and_secrets_stay_out():
    own = """-cc.mode=0 --max_num_seqs 9 -sc '{"quantization": null}' --x=${DFLASH_SECRET_1} -z 1"""
    options, rest = with_flags(serving_options(OURS), shlex.split(own))
    assert options["compilation-config"] == {
        "max_decode_cudagraph_capture_requests": 64,
        "max_prefill_cudagraph_capture_tokens": 2048,
        "mode": 0,
    }
    drafting = options["speculative-config"]
    assert (options["max-num-seqs"], drafting["quantization"]) == (9, None)
    assert drafting["rejection_sample_method"] == "block"
    assert rest == ["--x=${DFLASH_SECRET_1}", "-z", "1"]
    assert yaml.safe_load(as_file(options, "a\nb: c")) == options


def test_a_hybrid_is_served_without_a_kernel_that_needs_nvcc():
    engine = Vllm("vllm", EngineConfig(), 0, Path())
    assert engine.options(replace(OURS, is_hybrid=True))[0]["gdn-prefill-backend"] == "triton"
    assert "gdn-prefill-backend" not in engine.options(OURS)[0]


def test_no_baseline_remembers_replies_or_matches_one_length_alone():
    def drafting(method):
        own = replace(OURS, method=method, baseline={}, tuning=Tuning())
        return serving_options(own)["speculative-config"]

    assert drafting("suffix")["suffix_decoding_corpus_tokens"] == 0
    assert drafting("ngram")["prompt_lookup_min"] < drafting("ngram")["prompt_lookup_max"]
    assert drafting("mtp") == {"method": "mtp", "num_speculative_tokens": 7}


@pytest.mark.parametrize("theirs", ['{"method": "ngram"}', '{"draft_temperature_scale": 0.5}'])
def test_a_users_own_drafting_never_passes_for_ours_or_for_a_baseline(theirs):
    engine = Vllm("vllm", EngineConfig(args=["--speculative-config", theirs]), 0, Path())
    ours, plain = (engine.options(d)[0] for d in (OURS, replace(OURS, draft_length=0, baseline={})))
    assert ours["speculative-config"]["method"] == "dflash" and "speculative-config" not in plain
    assert ("draft_temperature_scale" in ours["speculative-config"]) == ("scale" in theirs)


@pytest.mark.full
def test_vllm_reads_the_file_as_it_reads_our_flags_with_the_users_after_them(tmp_path):
    commands = []
    for number, line in enumerate(FLAGS):
        options, rest = with_flags(serving_options(OURS), own := shlex.split(line))
        (path := tmp_path / f"{number}.yaml").write_text(as_file(options, "A comment."))
        commands += [[*as_words(serving_options(OURS)), *own], [*as_words(options), *rest]]
        commands.append(["serve", "--config", str(path), *rest])
    python = install_pinned() / "bin/python"
    said = subprocess.check_output([python, "-c", PARSE], input=json.dumps(commands), text=True)
    parsed = [json.loads(line[2:]) for line in said.splitlines() if line.startswith("= ")]
    assert len(parsed) == len(commands) and "probabilistic" in parsed[0]["speculative_config"]
    assert parsed[0::3] == parsed[1::3] == parsed[2::3]
