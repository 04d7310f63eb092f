"""Give these folders random weights and a tokenizer:  python build.py DESTINATION [NAME ...]

Run it with the product's Python. A target's tokenizer is byte-level, with a ChatML template.
Those in CONFIG_ONLY get no weights: what they show comes before any are read.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CONFIG_ONLY = ("latent_attention", "indexed_attention", "gated_delta", "mamba_hybrid")
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def write_tokenizer(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|im_start|>", "<|im_end|>", "<|spare|>"])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", chat_template=CHATML
    ).save_pretrained(folder)


def fp8(weight):
    """The weight is `weight` times `weight_scale`."""
    scale = weight.float().abs().max() / 448
    return {"weight": (weight.float() / scale).to(torch.float8_e4m3fn), "weight_scale": scale}


def nvfp4(weight):
    """Two values to a byte, the first in its low half; times a scale for each 16, and another."""
    groups = weight.float().unflatten(1, (-1, 16))
    overall = groups.abs().max() / (6 * 448)
    scales = (groups.abs().amax(-1) / (6 * overall)).to(torch.float8_e4m3fn)
    values = (groups / (scales.float()[..., None] * overall)).flatten(1)
    codes = (values.abs()[..., None] - E2M1).abs().argmin(-1) + 8 * (values < 0)
    packed = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)
    return {"weight": packed, "weight_scale": scales, "weight_scale_2": overall}


def quantize(weights, module, method, static=True):
    parts = method(weights.pop(f"{module}.weight"))
    parts |= {"input_scale": torch.tensor(0.05)} if static else {}
    weights |= {f"{module}.{name}": tensor for name, tensor in parts.items()}


def projections(weights):
    return [name.removesuffix(".weight") for name in weights if name.endswith("_proj.weight")]


def target(folder, config):
    write_tokenizer(folder)
    if folder.name in CONFIG_ONLY:
        return
    plain = {k: v for k, v in config.items() if k not in ("auto_map", "quantization_config")}
    if "text_config" in config:
        model = transformers.AutoModelForImageTextToText.from_config(
            transformers.AutoConfig.for_model(**plain)
        )
        model.save_pretrained(folder)
        (folder / "config.json").write_text(json.dumps(config, indent=1))
        return
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**plain)
    )
    weights = {name: weight.bfloat16() for name, weight in model.state_dict().items()}
    if (sidecar := folder / "hf_quant_config.json").exists():
        method = {"FP8": fp8, "NVFP4": nvfp4}[
            json.loads(sidecar.read_text())["quantization"]["quant_algo"]
        ]
        for module in projections(weights):
            quantize(weights, module, method)
    for module, how in config.get("quantization_config", {}).get("quantized_layers", {}).items():
        is_fp8 = how["quant_algo"] == "FP8"
        quantize(weights, module, fp8 if is_fp8 else nvfp4, static=is_fp8)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def drafter(folder, config):
    """All are for the target `plain`, and have the same layers."""
    sizes = config.get("transformer_layer_config", config)
    hidden, inner, head = (sizes[k] for k in ("hidden_size", "intermediate_size", "head_dim"))
    queries, keys = head * sizes["num_attention_heads"], head * sizes["num_key_value_heads"]
    layer = {
        "self_attn.q_proj": (queries, hidden), "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden), "self_attn.o_proj": (hidden, queries),
        "self_attn.q_norm": (head,), "self_attn.k_norm": (head,),
        "mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
        "input_layernorm": (hidden,), "post_attention_layernorm": (hidden,),
    }  # fmt: skip
    shapes = {"fc": (hidden, 2 * hidden), "hidden_norm": (hidden,), "norm": (hidden,)}
    shapes |= {
        f"layers.{i}.{k}": v for i in range(sizes["num_hidden_layers"]) for k, v in layer.items()
    }
    if rank := config.get("markov_rank"):
        shapes |= {f"markov_head.markov_w{i}": (sizes["vocab_size"], rank) for i in (1, 2)}
    weights = {
        f"{name}.weight": (
            0.1 * torch.randn(shape) if len(shape) > 1 else torch.ones(shape)
        ).bfloat16()
        for name, shape in shapes.items()
    }
    for module in projections(weights) if "quantization_config" in config else ():
        quantize(weights, module, fp8, static=False)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    if folder.name == "drafter_mask_embedding":
        own = {"mask_token_id": 300, "embedding": torch.randn(hidden).bfloat16()}
        torch.save(own, folder / "mask_embedding.pt")


if __name__ == "__main__":
    for path in sorted(Path(__file__).parent.glob("*/config.json")):
        if (name := path.parent.name) in (sys.argv[2:] or [name]):
            folder = Path(
                shutil.copytree(path.parent, Path(sys.argv[1]) / name, dirs_exist_ok=True)
            )
            torch.manual_seed(0)
            (drafter if name.startswith("drafter") else target)(
                folder, json.loads(path.read_text())
            )
