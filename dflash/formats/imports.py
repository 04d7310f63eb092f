"""Other trainers' drafters, put into the authors' layout: those of speculators and TorchSpec."""

import re
from typing import Any

from dflash.catalog.heads import HEADS

RENAMES = {  # parts of their tensors' names, and the authors' for them
    r"^context_proj\.": "fc.",
    r"^context_norm\.": "hidden_norm.",
    r"^final_norm\.": "norm.",
    r"codebook\.weight$": "codebook",
}
# Copies of the target's own, and a head that only shortens what some servers verify.
UNUSED = re.compile(r"embed_tokens\.|lm_head\.|verifier_|confidence_head\.|t2d$|d2t$")
UNKNOWN_DEPTH = 0  # speculators does not record how many layers the target has


def in_authors_layout(config: dict[str, Any]) -> dict[str, Any]:
    if "speculators_model_type" in config:
        return _from_speculators(config)
    if "target_num_hidden_layers" in config:
        return _from_torchspec(config)
    return config


def tensor_name(name: str) -> str | None:
    """Our name for a tensor of another trainer's drafter, or None for one that we do not need."""
    for pattern, replacement in RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return None if UNUSED.match(name) else name


def spread_taps(count: int, target_layers: int) -> list[int]:
    """Evenly spread target layers to tap, for a drafter's config that names none."""
    if count == 1:
        return [target_layers // 2]
    return [round(1 + i * (target_layers - 4) / (count - 1)) for i in range(count)]


def _from_speculators(config: dict[str, Any]) -> dict[str, Any]:
    if (kind := config["speculators_model_type"]) not in HEADS:
        raise ValueError(f"it is speculators' {kind}, and not one of {', '.join(HEADS)}")
    layers, taps = config["transformer_layer_config"], config["aux_hidden_state_layer_ids"]
    non_causal = config.get("sliding_window_non_causal", kind == "dflash2")
    return (
        _with_head_dim(layers | config)
        | {
            "architectures": [HEADS[kind].export_class],
            "num_target_layers": UNKNOWN_DEPTH,
            "target_layer_ids": [tap - 1 for tap in taps],  # it numbers a layer's input
            "layer_types": layers.get("layer_types")
            or ["full_attention"] * layers["num_hidden_layers"],
            "use_sliding_window": True,
            "sample_from_anchor": config.get("sample_from_anchor", False),
        }
        | ({"is_causal": False} if non_causal else {})
    )


def _from_torchspec(config: dict[str, Any]) -> dict[str, Any]:
    """A TorchSpec config in the authors' layout. Its num_target_layers counts the taps."""
    depth = config["target_num_hidden_layers"]
    taps = config.get("target_layer_ids") or spread_taps(config["num_target_layers"], depth)
    return _with_head_dim(config) | {"num_target_layers": depth, "target_layer_ids": taps}


def _with_head_dim(config: dict[str, Any]) -> dict[str, Any]:
    usual = config["hidden_size"] // config["num_attention_heads"]
    return config | {"head_dim": config.get("head_dim") or usual}
