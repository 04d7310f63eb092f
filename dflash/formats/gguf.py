"""drafter.gguf: the export as llama.cpp reads it. Its names are newer than the gguf package's."""

import json
import re
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors.torch import load_file

from dflash.config import TargetConfig
from dflash.drafter.spec import DrafterSpec
from dflash.formats.config import gguf_unsupported_reason, read_spec
from dflash.system.files import atomic, read_json
from dflash.tokens.template import Template

ARCHITECTURE = "dflash"
RENAMES = {  # parts of the export's tensor names, and llama.cpp's for them
    r"^layers": "blk",
    r"^hidden_norm": "enc.output_norm",
    r"^norm": "output_norm",
    r"input_layernorm": "attn_norm",
    r"post_attention_layernorm": "ffn_norm",
    r"self_attn\.o_proj": "attn_output",
    r"self_attn\.([qkv])_proj": r"attn_\1",
    r"self_attn\.([qk])_norm": r"attn_\1_norm",
    r"mlp\.(\w+)_proj": r"ffn_\1",
    r"attention_conv\.": "attn_conv_",
    r"mlp_conv\.": "ffn_conv_",
    r"base_kernel": "base",
    r"kernel_projection": "proj",
    r"candidate_selector\.hidden_projection": "selector_hidden",
    r"candidate_selector\.(\w+)_codebook": r"selector_\1.weight",
    r"markov_head\.": "",
}


def save_gguf(path: Path, export: Path, target: Path, settings: TargetConfig) -> str:
    """Write the export as GGUF, from its folder and its target's.

    Gives an empty string, or else why there can be no such file.
    """
    (spec, _), tokenizer = read_spec(export), Template.load(target, settings).tokenizer
    core = getattr(tokenizer, "backend_tokenizer", None)
    description = json.loads(core.to_str()) if core else {}
    kind = _tokenizer_kind(description)
    if reason := gguf_unsupported_reason(spec) or (
        not kind and "the target's tokenizer is neither byte-level BPE nor SentencePiece's BPE"
    ):
        path.unlink(missing_ok=True)
        return f"There is no {path.name} for llama.cpp, since {reason}."
    stored = load_file(export / "model.safetensors")
    with atomic(path) as partial, closing(gguf.GGUFWriter(partial, ARCHITECTURE)) as writer:
        _add_shape(writer, spec, read_json(target / "config.json"))
        _add_vocabulary(writer, spec, tokenizer, kind, description["model"]["merges"])
        for name, tensor in stored.items():
            for pattern, replacement in RENAMES.items():
                name = re.sub(pattern, replacement, name)
            if tensor.ndim == 2 and tensor.dtype == torch.bfloat16:  # numpy has no such type
                bits = tensor.view(torch.int16).numpy()
                writer.add_tensor(name, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
            else:  # llama.cpp multiplies by norms and kernels in fp32 only
                writer.add_tensor(name, tensor.float().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    return ""


def _add_shape(
    writer: gguf.GGUFWriter, spec: DrafterSpec, target_config: Mapping[str, Any]
) -> None:
    writer.add_block_count(spec.layers)
    writer.add_context_length(spec.max_positions)
    writer.add_embedding_length(spec.hidden_size)
    writer.add_feed_forward_length(spec.intermediate_size)
    writer.add_head_count(spec.heads)
    writer.add_head_count_kv(spec.kv_heads)
    writer.add_key_length(spec.head_dim)
    writer.add_value_length(spec.head_dim)
    writer.add_rope_freq_base(spec.rope_theta)
    writer.add_layer_norm_rms_eps(spec.norm_eps)
    writer.add_causal_attention(spec.mask_specs[0].causal)
    writer.add_embedding_scale(spec.input_embedding_scale)
    # llama.cpp taps a layer's input.
    writer.add_array(f"{ARCHITECTURE}.target_layers", [tap + 1 for tap in spec.target_layer_ids])
    sizes = {} if spec.kind.export_keys else spec.head  # as in config.json's dflash_config
    for key, size in {"block_size": spec.block_size, **sizes}.items():
        writer.add_uint32(f"{ARCHITECTURE}.{key}", size)
    for key, flag in spec.kind.gguf_flags.items():
        writer.add_bool(f"{ARCHITECTURE}.{key}", flag)
    if spec.sliding_window:
        writer.add_sliding_window(spec.sliding_window)
        writer.add_sliding_window_pattern([bool(mask.window) for mask in spec.mask_specs])
    if spec.output_multiplier != 1:
        writer.add_logit_scale(spec.output_multiplier)
    if spec.final_logit_softcapping:
        writer.add_final_logit_softcapping(spec.final_logit_softcapping)
    text = target_config.get("text_config") or target_config
    if "mrope_section" in (text.get("rope_parameters") or text.get("rope_scaling") or {}):
        writer.add_rope_dimension_sections([spec.head_dim // 2, 0, 0, 0])  # time alone


def _tokenizer_kind(description: Mapping[str, Any]) -> str:
    """GGUF's name for this kind of tokenizer, or an empty string if it is not supported."""
    model = description.get("model", {})
    if model.get("type") != "BPE":
        return ""
    if '"ByteLevel"' in json.dumps([description["pre_tokenizer"], description["decoder"]]):
        return "gpt2"
    return "llama" if model.get("byte_fallback") else ""


def _add_vocabulary(
    writer: gguf.GGUFWriter, spec: DrafterSpec, tokenizer: Any, kind: str, merges: list[list[str]]
) -> None:
    """Write the target's vocabulary to the GGUF file.

    A drafter is given ids and never splits text. But the mask's id is kept in its vocabulary.
    """
    tokens = {index: token for token, index in tokenizer.get_vocab().items()}
    types = dict.fromkeys(tokens, gguf.TokenType.NORMAL)
    if kind == "llama":
        types |= {i: gguf.TokenType.BYTE for i, t in tokens.items() if re.fullmatch("<0x..>", t)}
    for index, added in tokenizer.added_tokens_decoder.items():
        types[index] = gguf.TokenType.CONTROL if added.special else gguf.TokenType.USER_DEFINED
    ids = range(spec.vocab_size)
    writer.add_tokenizer_model(kind)
    writer.add_tokenizer_pre("default")
    writer.add_token_list([tokens.get(index, f"[PAD{index}]") for index in ids])
    writer.add_token_types([types.get(index, gguf.TokenType.UNUSED) for index in ids])
    if kind == "gpt2":
        writer.add_token_merges([" ".join(pair) for pair in merges] or [""])  # it must have the key
    for name in ("bos", "eos"):
        if (token := getattr(tokenizer, f"{name}_token_id")) is not None:
            writer.add_uint32(f"tokenizer.ggml.{name}_token_id", token)
    writer.add_mask_token_id(spec.mask_token_id)
