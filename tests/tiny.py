"""Tiny models with random weights, and data for them."""

import json

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from dflash.drafter.model import Drafter
from dflash.drafter.spec import DrafterSpec
from dflash.target.head import EmbeddingAndHead
from dflash.tokens.shards import Document
from dflash.training.loader import Collator

CPU = torch.device("cpu")
VOCABULARY, STOP, SPARE = 264, 257, 258
DFLASH2 = {
    "architecture": "dflash2",
    "head": {
        "conv_kernel_size": 3,
        "conv_group_size": 16,
        "selector_rank": 32,
        "selector_top_k": 4,
    },
}
DSPARK = {"architecture": "dspark", "head": {"markov_rank": 16}}
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>a\n{% if enable_thinking %}hm{% endif %}{% endif %}"
)


def tokenizer(template=TEMPLATE):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", "<spare>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=template,
    )


HYBRID = {
    "layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 3}
VISION = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 8},
    "qwen3": {},
    "qwen3_moe": EXPERTS,
    "qwen3_5": HYBRID,
    "qwen3_5_moe": HYBRID | EXPERTS | {"shared_expert_intermediate_size": 32},
    "gemma4": WINDOWS
    | {
        "global_head_dim": 32,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
        "final_logit_softcapping": 30.0,
        "pad_token_id": 263,
    },
    "gpt_oss": WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt2": {},
    "phi": {},
    "granite": {"logits_scaling": 0.25, "embedding_multiplier": 3.0, "residual_multiplier": 0.5},
    "cohere": {"logit_scale": 3.0, "pad_token_id": 263},
}
WRAPPERS = {  # the other towers of multimodal families
    "qwen3_5": {"vision_config": VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 64}},
    "gemma4": {"vision_config": None, "audio_config": None},
}
WRAPPERS["qwen3_5_moe"] = WRAPPERS["qwen3_5"]


def language_model(family="llama", **changes):
    torch.manual_seed(0)
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 6,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 512,
        "initializer_range": 0.08,
        "bos_token_id": 256,
        "eos_token_id": STOP,
        "tie_word_embeddings": False,
    }
    settings |= FAMILIES.get(family, {}) | changes
    if family == "gpt2":
        del settings["head_dim"], settings["num_key_value_heads"]
    if family in WRAPPERS:
        outer = WRAPPERS[family] | {"tie_word_embeddings": False, "initializer_range": 0.08}
        config = AutoConfig.for_model(family, text_config=settings, **outer)
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    for name, weight in model.named_parameters():  # so that these matter
        if name.endswith("sinks"):
            torch.nn.init.normal_(weight, 1.0, 2.0)
        elif name == "lm_head.bias":
            torch.nn.init.normal_(weight, 0.0, 0.5)
        elif name.endswith("A_log"):
            torch.nn.init.normal_(weight, -3.0, 1.0)
    return model.eval()


def save_target(folder, family="llama"):
    language_model(family).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def spec(**changes):
    settings = {
        "layers": 2,
        "block_size": 8,
        "mask_token_id": SPARE,
        "target_layer_ids": [1, 3],
        "num_target_layers": 6,
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "heads": 4,
        "kv_heads": 2,
        "head_dim": 16,
        "max_positions": 512,
    }
    return DrafterSpec(**settings | changes)


def drafter(**changes):
    """With weights large enough for attention to matter."""
    torch.manual_seed(1)
    model = Drafter(spec(**changes))
    for weight in model.parameters():
        torch.nn.init.normal_(weight, mean=float(weight.ndim == 1), std=0.15)
    return model


def tables(dtype=torch.float32, device=CPU):
    torch.manual_seed(2)
    return EmbeddingAndHead(
        *(torch.randn(VOCABULARY, 64).mul(0.2).to(device, dtype) for _ in range(2))
    )


def documents(lengths, seed=0, dtype=torch.float32):
    """Random tokens and states; the first third of each is its prompt."""
    rng = np.random.default_rng(seed)
    return [
        Document(
            rng.integers(256, size=length, dtype=np.int32),
            np.arange(length) >= length // 3,
            states=torch.tensor(rng.normal(size=(length, 128))).to(dtype).view(torch.uint8).numpy(),
        )
        for length in lengths
    ]


def collator(row_tokens=128, row_slots=128, dtype=torch.float32, device=CPU):
    return Collator(spec(), row_tokens, row_slots, device, dtype)


def quantize(folder):
    """Turn a saved target into an FP8 checkpoint, with one scale for each matrix of its layers."""
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith("proj.weight")]:
        scale = weights[f"{name}_scale"] = weights[name].abs().max().float() / 448
        weights[name] = (weights[name] / scale).to(torch.float8_e4m3fn)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    (folder / "config.json").write_text(json.dumps(config))
