"""The shapes of three production targets, and a standard load of requests. Weights are random."""

import string
from pathlib import Path

import numpy as np
import transformers
from tokenizers import Tokenizer, models

MAX_PROMPT, MAX_REPLY = 1024, 2048


def config(shape: str) -> transformers.PretrainedConfig:
    qwen3 = {
        "vocab_size": 151936,
        "head_dim": 128,
        "num_attention_heads": 32,
        "dtype": "bfloat16",
        "max_position_embeddings": 40960,
        "tie_word_embeddings": False,
    }
    if shape == "8b":  # Qwen3-8B
        return transformers.Qwen3Config(
            hidden_size=4096,
            intermediate_size=12288,
            num_hidden_layers=36,
            num_key_value_heads=8,
            architectures=["Qwen3ForCausalLM"],
            **qwen3,
        )
    if shape == "30b-moe":  # Qwen3-30B-A3B
        return transformers.Qwen3MoeConfig(
            hidden_size=2048,
            intermediate_size=6144,
            num_hidden_layers=48,
            num_key_value_heads=4,
            num_experts=128,
            num_experts_per_tok=8,
            moe_intermediate_size=768,
            norm_topk_prob=True,
            architectures=["Qwen3MoeForCausalLM"],
            **qwen3,
        )
    assert shape == "27b", shape  # Qwen3.5-27B and Qwen3.6-27B: three layers in four are recurrent
    rope = {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    }
    text = {
        "vocab_size": 248320,
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_hidden_layers": 64,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
        "max_position_embeddings": 262144,
        "rope_parameters": rope,
        "dtype": "bfloat16",
        "mamba_ssm_dtype": "float32",
    }
    return transformers.Qwen3_5Config(
        text_config=text,
        vision_config={"out_hidden_size": 5120},
        dtype="bfloat16",
        architectures=["Qwen3_5ForConditionalGeneration"],
    )


def write(shape: str, folder: Path) -> transformers.PretrainedConfig:
    """All that vLLM needs of a target under `--load-format dummy`."""
    letters = Tokenizer(models.BPE({c: i for i, c in enumerate(string.ascii_letters + ".")}, []))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters, eos_token=".")
    tokenizer.save_pretrained(folder)
    (model := config(shape)).save_pretrained(folder)
    return model


def requests(count: int) -> list[tuple[list[int], int]]:
    """Prompts and reply lengths, log-normal about 100 and 450 tokens. Fewer are a prefix."""
    load = []
    for index in range(count):
        rng = np.random.default_rng(index)
        prompt = int(np.clip(rng.lognormal(np.log(100), 0.8), 8, MAX_PROMPT))
        reply = int(np.clip(rng.lognormal(np.log(450), 0.8), 8, MAX_REPLY))
        load.append((rng.integers(1000, 100_000, prompt).tolist(), reply))
    return load


def conversations(count: int) -> list[list[int]]:
    """Those requests with a reply of that length: what capture reads."""
    rng = np.random.default_rng(0)
    return [p + rng.integers(1000, 100_000, n).tolist() for p, n in requests(count)]
