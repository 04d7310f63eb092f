"""An export's config.json: as we write it, and as we and others have written it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from dflash.catalog.engines import ENGINES
from dflash.catalog.heads import HEADS
from dflash.drafter.spec import DrafterSpec
from dflash.errors import UserError, check_version
from dflash.formats.imports import in_authors_layout, spread_taps
from dflash.system.files import read_json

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
    "attention_bias": "attention_bias",
    "sliding_window": "sliding_window",
    "is_causal": "is_causal",
}
OWN_KEYS = ("block_size", "mask_token_id", "target_layer_ids", "input_embedding_scale")
HEAD_KEYS = ("output_multiplier", "final_logit_softcapping")
DEFAULTS: dict[str, Any] = {  # what the authors' package takes for a key that is missing
    "block_size": 16,
    "head_dim": 128,
    "max_position_embeddings": 32768,
    "max_window_layers": 28,
    "rope_theta": 10000.0,
    "hidden_act": "silu",
    "sliding_window": 4096,
}
# Settings of others' drafters that we compute in one way only, with the value that means that way.
FIXED: dict[str, Any] = {
    "hidden_act": "silu",
    "partial_rotary_factor": 1,
    "is_neox_style": True,
    "rope_is_neox_style": True,
    "mlp_bias": False,
    "use_aux_hidden_state": True,
    "fc_norm": False,
    "markov_head_type": "vanilla",
}
TARGETS_OWN = {
    "embed_tokens.weight": "embedding",
    "lm_head.weight": "head",
}  # some exports repeat them
FIXED_ROPES = ("linear", "llama3", "yarn")  # the others change with the length of the text


def serving_config(spec: DrafterSpec) -> dict[str, Any]:
    """The contents of an export's config.json.

    Everything is explicit, because servers' defaults differ. Nothing is copied from the target's
    config: a server would obey a key that training ignored.
    """
    head = [key for key in HEAD_KEYS if getattr(spec, key) != getattr(DrafterSpec, key)]
    config: dict[str, Any] = {
        "architectures": [spec.kind.export_class],
        "model_type": "qwen3",
        **{key: getattr(spec, field) for field, key in KEYS.items()},
        # What to serve it in, whatever its tensors are. SGLang would run "float32" in float16.
        "dtype": "bfloat16",
        "hidden_act": "silu",
        "tie_word_embeddings": False,
        "rope_parameters": {"rope_type": "default", "rope_theta": spec.rope_theta}
        | spec.rope_scaling,
        "layer_types": [
            "sliding_attention" if layer in spec.sliding_layers else "full_attention"
            for layer in range(spec.layers)
        ],
        "use_sliding_window": spec.sliding_window is not None,
        "dflash_config": {key: getattr(spec, key) for key in (*OWN_KEYS, *head)},
        "dflash_workflow_version": VERSION,
    }
    if spec.kind.export_keys:  # NeMo reads the last two there as well
        config |= {**spec.head, **spec.kind.export_keys}
        config |= {"target_layer_ids": spec.target_layer_ids, "mask_token_id": spec.mask_token_id}
    else:
        config["dflash_config"] |= spec.head
    if spec.is_causal is None:  # only its absence can say that the layers differ in this
        del config["is_causal"]
    else:
        config["dflash_config"]["causal"] = spec.is_causal  # all that vLLM 0.26 reads
    return config


def gguf_unsupported_reason(spec: DrafterSpec) -> str | None:
    """Why llama.cpp would not compute what this drafter does, if it would not."""
    if len({mask.causal for mask in spec.mask_specs}) > 1:
        return "some of its layers are causal and others are not"
    if spec.attention_bias:
        return "its attention has biases"
    if spec.rope_scaling:
        return f"its RoPE is {spec.rope_scaling['rope_type']}"
    if not any(ENGINES[name].reads_gguf for name in spec.kind.least_versions):
        return f"it has no {spec.kind.title} head"
    top_k = spec.head.get("selector_top_k", 0)
    if spec.hidden_size < (least := top_k * (top_k + 1)):
        return f"its selector needs a hidden size of {least} there"
    return None


def read_spec(folder: Path) -> tuple[DrafterSpec, list[int]]:
    """The drafter's shape, and its taps in the order of its `fc`, which may be any."""
    path = folder / "config.json"
    try:
        config = read_json(path)
        check_version(folder, config.get("dflash_workflow_version", VERSION), VERSION)
        spec = _spec(in_authors_layout(config))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise UserError(
            f"{path} is not the config of a DFlash drafter that we can run ({cause}). Name a "
            "folder such as results/<name>/drafter, or a DFlash, DFlash 2 or DSpark drafter of the "
            "authors, speculators or TorchSpec."
        ) from None
    return replace(spec, target_layer_ids=sorted(set(spec.target_layer_ids))), spec.target_layer_ids


def _spec(config: dict[str, Any]) -> DrafterSpec:
    names = {kind.export_class: name for name, kind in HEADS.items()}
    stated_class = (config.get("architectures") or [*names])[0]
    stated = config | (config.get("dflash_config") or {})
    values = DEFAULTS | {key: value for key, value in stated.items() if value is not None}
    if stated_class not in names:
        raise ValueError(f"it is a {stated_class}")
    kind = HEADS[names[stated_class]]
    if "sample_from_anchor" in kind.export_keys:  # unless told, slot 0 drafts too
        values.setdefault("sample_from_anchor", not values.get("dspark_bonus_anchor"))
    rope = dict(values.get("rope_scaling") or values.get("rope_parameters") or {})
    _refuse_unknown(config, values | rope)
    rope.pop("partial_rotary_factor", None)
    values["rope_theta"] = rope.pop("rope_theta", values["rope_theta"])
    rope["rope_type"] = rope.pop("type", None) or rope.get("rope_type", "default")
    if rope["rope_type"] not in ("default", *FIXED_ROPES):
        raise ValueError(f"its RoPE is {rope['rope_type']}, not one of {', '.join(FIXED_ROPES)}")
    values.setdefault("num_key_value_heads", values["num_attention_heads"])
    taps = spread_taps(values["num_hidden_layers"], values["num_target_layers"])
    values.setdefault("target_layer_ids", taps)
    fields = {field: values[key] for field, key in KEYS.items() if key in values}
    fields |= {key: values[key] for key in (*OWN_KEYS, *HEAD_KEYS) if key in values}
    fields |= {"mask_token_id": values["mask_token_id"], "architecture": names[stated_class]}
    fields |= {"head": {size: values[size] for size in kind.sizes}}
    fields |= _masks(values) | {"rope_scaling": rope if rope["rope_type"] != "default" else {}}
    if values.get("sample_from_anchor"):  # our block counts the anchor, and then the drafts
        fields |= {"sample_from_anchor": True, "block_size": fields["block_size"] + 1}
    if not all(fields["head"].values()):  # a head of no size leaves the plain drafter
        del fields["head"], fields["architecture"]
    return TypeAdapter(DrafterSpec).validate_python(fields)


def _refuse_unknown(config: dict[str, Any], values: dict[str, Any]) -> None:
    """Refuse a drafter's config that has an unknown or unsupported setting.

    A setting that we passed over would change what the drafter computes, without a sign.
    """
    known = {*KEYS.values(), *OWN_KEYS, *HEAD_KEYS, *FIXED}
    known |= {"causal", "mask_token", "use_swa", "swa_window_size", "sample_from_anchor"}
    known |= {*(size for kind in HEADS.values() for size in kind.sizes)}
    if unknown := sorted((config.get("dflash_config") or {}).keys() - known):
        raise ValueError(
            f"its dflash_config has {', '.join(unknown)}, which this release does not know"
        )
    for key, usual in FIXED.items():
        if values.get(key, usual) != usual:
            raise ValueError(f"its {key} is {values[key]}, and only {usual} is supported")
    if values.get("target_hidden_size", values["hidden_size"]) != values["hidden_size"]:
        raise ValueError("its target_hidden_size is not its own hidden_size")
    if values.get("draft_vocab_size", values["vocab_size"]) != values["vocab_size"]:
        raise ValueError("it has a head of its own, over draft_vocab_size tokens")
    if len({values[key] for key in ("causal", "is_causal") if key in values}) > 1:
        raise ValueError("its causal and is_causal differ, and servers read one or the other")


def _masks(values: dict[str, Any]) -> dict[str, Any]:
    layers = range(values["num_hidden_layers"])
    window = values["sliding_window"] if values.get("use_sliding_window") else None
    if "layer_types" in values:
        sliding = [i for i in layers if values["layer_types"][i] == "sliding_attention"]
    else:
        sliding = [i for i in layers if window and i >= values["max_window_layers"]]
    alike = {0: False, len(layers): True}.get(len(sliding))
    if values.get("use_swa"):  # as vLLM reads it
        sliding, window = sliding or [*layers], values["sliding_window"]
    window = values.get("swa_window_size", window)
    return {
        "sliding_layers": sliding,
        "sliding_window": window if sliding else None,
        "is_causal": values.get("is_causal", values.get("causal", alike)),
    }
