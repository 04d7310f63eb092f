"""The export: the config.json and model.safetensors that servers and the authors' package read."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from dflash.drafter.model import Drafter
from dflash.drafter.spec import DrafterSpec
from dflash.errors import UserError, check_version
from dflash.runtime.files import atomic, read_json, write_json

VERSION = 1
KEYS = {  # config.json's name for each of the spec's fields
    "layers": "num_hidden_layers",
    "block_size": "block_size",
    "num_target_layers": "num_target_layers",
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "intermediate_size": "intermediate_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "max_positions": "max_position_embeddings",
    "rope_theta": "rope_theta",
    "norm_eps": "rms_norm_eps",
}


def serving_config(spec: DrafterSpec, dtype: str) -> dict[str, Any]:
    """Everything is explicit, because servers' defaults differ. Nothing is copied from the target's
    config: a server would obey a key that training ignored."""
    return {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        **{key: getattr(spec, field) for field, key in KEYS.items()},
        "dtype": dtype,
        "hidden_act": "silu",
        "attention_bias": False,
        "tie_word_embeddings": False,
        "rope_parameters": {"rope_type": "default", "rope_theta": spec.rope_theta},
        "layer_types": ["full_attention"] * spec.layers,
        "sliding_window": None,
        "use_sliding_window": False,
        "is_causal": False,
        "dflash_config": {
            "block_size": spec.block_size,
            "mask_token_id": spec.mask_token_id,
            "target_layer_ids": spec.target_layer_ids,
            "input_embedding_scale": 1.0,
        },
        "dflash_workflow_version": VERSION,
    }


def save_drafter(
    folder: Path, spec: DrafterSpec, weights: Mapping[str, Tensor], dtype: str
) -> None:
    folded = dict(weights)
    folded["fc.weight"] = folded["fc.weight"] * folded.pop("context_scale")
    tensors = {name: weight.to(getattr(torch, dtype)) for name, weight in folded.items()}
    write_json(folder / "config.json", serving_config(spec, dtype))
    with atomic(folder / "model.safetensors") as partial:
        save_file(tensors, partial, {"format": "pt"})
        partial.chmod((folder / "config.json").stat().st_mode)  # a server may be another user


def load_drafter(folder: Path, device: torch.device, dtype: torch.dtype) -> Drafter:
    try:
        config = read_json(folder / "config.json")
        check_version(folder, config.get("dflash_workflow_version", VERSION), VERSION)
        spec = DrafterSpec(
            **{field: config[key] for field, key in KEYS.items()},
            mask_token_id=config["dflash_config"]["mask_token_id"],
            target_layer_ids=config["dflash_config"]["target_layer_ids"],
        )
        with torch.device("meta"):
            drafter = Drafter(spec)
        weights = load_file(folder / "model.safetensors")
        weights["context_scale"] = torch.ones(spec.context_width)
        drafter.load_state_dict(weights, assign=True)
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        raise UserError(
            f"Cannot load the drafter in {folder}: {error}\n"
            "Write it again by adding `-R export` to your snakemake command."
        ) from None
    return drafter.to(device, dtype).requires_grad_(False)
