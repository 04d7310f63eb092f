"""A target's config, and its shape."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dflash.catalog.engines import VLLM
from dflash.catalog.families import family
from dflash.errors import UserError
from dflash.target.quantization import quantization, settings_beside, stated_settings, weight_bits

LINEAR = "linear_attention"  # as transformers calls any recurrent layer


@dataclass(frozen=True)
class TargetShape:
    model_type: str
    layers: int
    layer_types: list[str]
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    max_positions: int
    tied_head: bool
    experts: int = 0
    active_experts: int = 0  # for each token
    expert_size: int = 0
    recurrent_layers: int = 0
    quantization: str = ""  # its method
    weight_bits: int = 0  # if it is quantized
    # Of the model that transformers builds without weights:
    parameters: int = 0
    active_parameters: int = 0  # that one token is multiplied by
    cache_values: int = 0  # that one token takes in a server's KV cache
    attention_layers: int = 0
    is_latent: bool = False  # its keys and values come from one shared vector
    reads_images: bool = False
    foreign: str = ""  # what it has that our engine cannot run
    vllm_impl: str | None = None  # its --model-impl that taps it, if it was asked; "" if none does

    @property
    def is_packed(self) -> bool:
        """Whether its weights stay quantized. Our engine unpacks only gpt-oss's."""
        return self.quantization not in ("", "mxfp4")

    @property
    def needs_vllm(self) -> bool:
        return self.is_packed or bool(self.foreign)

    @property
    def model_impl(self) -> str:
        """The --model-impl that vLLM must be given, if any."""
        return (self.vllm_impl or "").removeprefix("auto")

    @property
    def tapped_by(self) -> set[str]:
        """The servers that give a drafter its states. vLLM's own word wins over the table's."""
        listed = {*family(self.model_type).tapped_by}
        if self.vllm_impl is None:
            return listed
        return listed | {VLLM} if self.vllm_impl else listed - {VLLM}

    @property
    def recurrent_bytes(self) -> int:
        """The bytes of one sequence's recurrent states.

        They are fp32 heads of 128, a bit wider than the model.
        """
        return 5 * self.recurrent_layers * self.hidden_size * 128 * 4 // 4

    @property
    def is_all_full_attention(self) -> bool:
        return self.layer_types == ["full_attention"]

    @property
    def packs(self) -> bool:
        return not (self.experts or self.recurrent_layers) and self.head_dim in (64, 128)


def read_config(folder: Path, trusted: bool = False) -> Any:
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
    except Exception as error:  # transformers checks configs with errors of many kinds
        advice = (
            "It brings its own code. Read that, and then set `target: {trust_remote_code: true}`."
            if "trust_remote_code" in str(error)
            else "If the model is new, run `pip install -U 'transformers<5.28'`."
        )
        cause = str(error).strip().split("\n")[0][:200]
        raise UserError(
            f"transformers cannot read {folder / 'config.json'} ({cause}). {advice}"
        ) from None
    if not stated_settings(config) and (beside := settings_beside(folder)):
        config.quantization_config = beside
    return config


def shape_of(config: Any, trusted: bool = False) -> TargetShape:
    try:
        text = config.get_text_config()
        first = layer_config(text, 0)
        heads = first.num_attention_heads

        usual = "sliding_attention" if getattr(text, "sliding_window", None) else "full_attention"

        def any_of(*names: str) -> int:
            return next((size for name in names if (size := getattr(first, name, None))), 0)

        types = list(getattr(text, "layer_types", None) or [usual] * text.num_hidden_layers)
        shape = TargetShape(
            model_type=text.model_type,
            layers=text.num_hidden_layers,
            layer_types=sorted(set(types)),
            hidden_size=text.hidden_size,
            intermediate_size=getattr(first, "intermediate_size", None) or 3 * text.hidden_size,
            heads=heads,
            kv_heads=getattr(first, "num_key_value_heads", None) or heads,
            head_dim=getattr(first, "head_dim", None) or text.hidden_size // heads,
            vocab_size=text.vocab_size,
            max_positions=context_length(text),
            tied_head=any(getattr(c, "tie_word_embeddings", False) for c in (config, text)),
            experts=any_of("num_experts", "num_local_experts", "n_routed_experts"),
            active_experts=any_of("num_experts_per_tok", "top_k_experts"),
            expert_size=any_of("moe_intermediate_size", "intermediate_size"),
            recurrent_layers=types.count(LINEAR),
            attention_layers=sum(kind.endswith("_attention") and kind != LINEAR for kind in types),
            is_latent=bool(any_of("kv_lora_rank")),
            reads_images=reads_images(config),
            quantization=quantization(config),
            weight_bits=weight_bits(config),
        )
    except (ValueError, AttributeError) as error:
        raise UserError(
            f"The target is not a language model with attention ({error}). Set target.model to a "
            "decoder-only one."
        ) from None
    latent = any_of("kv_lora_rank") + any_of("qk_rope_head_dim")
    each = latent if shape.is_latent else 2 * shape.kv_heads * shape.head_dim
    shape = replace(
        shape, cache_values=each * shape.attention_layers, foreign=_foreign(text, shape)
    )
    return _with_parameters(shape, config, trusted)


def _foreign(text: Any, shape: TargetShape) -> str:
    known = {"full_attention", "sliding_attention", *[LINEAR] * family(shape.model_type).recurrent}
    if others := set(shape.layer_types) - known:
        return f"{' and '.join(sorted(others))} layers"
    return "capped attention scores" if getattr(text, "attn_logit_softcapping", None) else ""


def _with_parameters(shape: TargetShape, config: Any, trusted: bool) -> TargetShape:
    """The shape with its counts of parameters, from a model on the meta device."""
    import torch

    try:
        with torch.device("meta"):
            model = model_class(config).from_config(config, trust_remote_code=trusted)
    except Exception as error:  # any of the model's own
        cause = str(error).strip().split("\n")[0][:200]
        raise UserError(
            f"The target is not a causal language model ({cause}). Set `target: {{model: ...}}` to "
            "one of the families in docs/targets.md."
        ) from None
    routed = shape.active_experts / max(1, shape.experts)
    # The embedding is only looked up, and stands here for the head, which is of its size.
    weights = model.get_decoder().named_parameters()
    active = sum(one.numel() * (routed if ".experts." in name else 1) for name, one in weights)
    return replace(shape, parameters=model.num_parameters(), active_parameters=round(active))


def reads_images(config: Any) -> bool:
    return getattr(config, "vision_config", None) is not None


def context_length(text: Any) -> int:
    """The most tokens that the target reads. YaRN is often added without raising the stated one."""
    rope = getattr(text, "rope_parameters", None) or {}
    kinds = [rope, *(own for own in rope.values() if isinstance(own, dict))]  # by layer type
    scaled = (
        int(own["original_max_position_embeddings"] * (own.get("factor") or 1))
        for own in kinds
        if own.get("rope_type") == "yarn" and own.get("original_max_position_embeddings")
    )
    return max(text.max_position_embeddings, min(scaled, default=0))


def layer_config(text: Any, layer: int) -> Any:
    """The config of one layer. In some models, such as Gemma 4, the layers' heads differ."""
    return text.per_layer_config[layer] if getattr(text, "is_heterogeneous", False) else text


def model_class(config: Any, images: bool = False) -> Any:
    """The transformers class that gives the model with its head, and for `images` its tower."""
    from transformers import (
        MODEL_FOR_CAUSAL_LM_MAPPING,
        AutoModelForCausalLM,
        AutoModelForImageTextToText,
    )

    is_native = type(config).__module__.startswith("transformers.")  # whatever its auto_map says
    wrapped = config.get_text_config() is not config and is_native
    known = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    return (
        AutoModelForImageTextToText if images or (wrapped and not known) else AutoModelForCausalLM
    )
