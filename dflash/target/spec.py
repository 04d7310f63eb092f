"""A target's config, and its shape."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dflash.errors import UserError
from dflash.target.quantization import quantization, settings_beside, stated_settings, weight_bits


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

    @property
    def needs_vllm(self) -> bool:
        """Whether the target's quantization needs vLLM.

        Our engine unpacks only gpt-oss's weights.
        """
        return self.quantization not in ("", "mxfp4")

    @property
    def parameters(self) -> int:
        """The approximate number of parameters. The figures that follow are approximate too."""
        return (
            self._parameters(self.experts)
            + (not self.tied_head) * self.vocab_size * self.hidden_size
        )

    @property
    def active_parameters(self) -> int:
        """The approximate number of parameters that one token is multiplied by."""
        return self._parameters(self.active_experts)

    @property
    def cache_values(self) -> int:
        """The number of values that one token's keys and values take in the KV cache."""
        return 2 * self.kv_heads * self.head_dim * (self.layers - self.recurrent_layers)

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

    def _parameters(self, experts: int) -> int:
        mlp = 3 * (experts * self.expert_size or self.intermediate_size)
        attention = (
            2 * self.head_dim * (self.heads + self.kv_heads) * (self.layers - self.recurrent_layers)
        )
        recurrence = 9 * self.hidden_size // 2 * self.recurrent_layers
        return self.hidden_size * (self.layers * mlp + attention + recurrence + self.vocab_size)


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


def shape_of(config: Any) -> TargetShape:
    try:
        text = config.get_text_config()
        first = layer_config(text, 0)
        heads = first.num_attention_heads

        usual = "sliding_attention" if getattr(text, "sliding_window", None) else "full_attention"

        def any_of(*names: str) -> int:
            return next((size for name in names if (size := getattr(first, name, None))), 0)

        return TargetShape(
            model_type=text.model_type,
            layers=text.num_hidden_layers,
            layer_types=sorted(set(getattr(text, "layer_types", None) or [usual])),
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
            recurrent_layers=list(getattr(text, "layer_types", None) or []).count(
                "linear_attention"
            ),
            quantization=quantization(config),
            weight_bits=weight_bits(config),
        )
    except (ValueError, AttributeError) as error:
        raise UserError(
            f"The target is not a language model with attention ({error}). Set target.model to a "
            "decoder-only one."
        ) from None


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


def model_class(config: Any) -> Any:
    """The transformers class that gives the model with its head."""
    from transformers import (
        MODEL_FOR_CAUSAL_LM_MAPPING,
        AutoModelForCausalLM,
        AutoModelForImageTextToText,
    )

    wrapped = config.get_text_config() is not config and not hasattr(config, "auto_map")
    known = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    return AutoModelForImageTextToText if wrapped and not known else AutoModelForCausalLM
