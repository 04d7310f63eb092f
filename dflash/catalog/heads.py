"""The draft heads, by their name in `drafter.architecture`."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class HeadKind:
    title: str
    module: str  # "file.Class" in drafter/: a `model.DraftHead`, built from the drafter's spec
    export_class: str  # `architectures` in the export's config.json
    attribute: str = "head"  # the prefix of its tensors' names
    sizes: Mapping[str, int] = field(default_factory=dict)  # a new drafter's `spec.head`
    divisors: tuple[str, ...] = ()  # the sizes that must divide the hidden size
    method: str = "dflash"  # what servers call it
    # The first version of each engine that serves it. "" is any, and one that is absent cannot.
    least_versions: Mapping[str, str] = field(default_factory=dict)
    # With these, config.json has them and the sizes at its top level, and not in dflash_config.
    export_keys: Mapping[str, str | bool] = field(default_factory=dict)
    gguf_flags: Mapping[str, bool] = field(default_factory=dict)


HEADS = {
    "dflash": HeadKind(
        "DFlash",
        "model.Argmax",
        "DFlashDraftModel",
        least_versions={"vllm": "0.26", "sglang": "", "llama.cpp": ""},
    ),
    "dflash2": HeadKind(
        "DFlash 2",
        "dflash2.Selector",
        "DFlash2DraftModel",
        attribute="candidate_selector",
        sizes={
            "conv_kernel_size": 2,
            "conv_group_size": 16,
            "selector_rank": 256,
            "selector_top_k": 16,
        },
        divisors=("conv_group_size",),
        least_versions={"vllm": "0.28", "sglang": "", "llama.cpp": ""},
    ),
    "dspark": HeadKind(
        "DSpark",
        "dspark.MarkovHead",
        "Qwen3DSparkModel",
        attribute="markov_head",
        sizes={"markov_rank": 256},
        method="dspark",
        # An earlier SGLang ignores `sample_from_anchor`, and reads the wrong slots.
        least_versions={"vllm": "0.26", "sglang": "0.5.19", "llama.cpp": ""},
        export_keys={
            "markov_head_type": "vanilla",
            "sample_from_anchor": False,
            "dspark_bonus_anchor": True,  # the same, and all that vLLM 0.26 reads
            "enable_confidence_head": False,
            "confidence_head_with_markov": False,
        },
        gguf_flags={"sample_from_anchor": False, "has_confidence_head": False},
    ),
}
