"""The families of targets, by how transformers' `model_type` begins.

Where there is a vLLM to ask, its own word on whether it taps a target wins over this table's.
"""

from dataclasses import dataclass

from dflash.catalog.engines import LLAMA_CPP, SGLANG, VLLM


@dataclass(frozen=True)
class Family:
    tapped_by: tuple[str, ...] = ()  # the servers that give a drafter its states
    is_known: bool = True
    recurrent: bool = False  # it has linear attention, which our engine runs
    unusual_attention: bool = False  # sinks or very large heads, which FlashAttention may lack
    scales_embeddings: bool = False
    merged_from_vllm: str = "0"  # the first that loads its text part alone, as merging saves it


EVERY_SERVER = VLLM, SGLANG, LLAMA_CPP
FAMILIES = {
    "llama": Family(EVERY_SERVER),
    "mistral": Family(EVERY_SERVER),
    "ministral": Family((VLLM,)),
    "qwen2": Family((VLLM,)),
    "qwen3": Family(EVERY_SERVER),
    "qwen3_5": Family(EVERY_SERVER, recurrent=True, merged_from_vllm="0.36"),
    "gemma3": Family(),
    "gemma4": Family(EVERY_SERVER, unusual_attention=True, scales_embeddings=True),
    "gpt_oss": Family(EVERY_SERVER, unusual_attention=True),
    "phi3": Family((VLLM, SGLANG)),
    "qwen2_vl": Family(is_known=False),
    **dict.fromkeys(
        ("deepseek_v", "glm_moe_dsa", "granite", "kimi", "minimax", "nemotron_h", "qwen3_next"),
        Family((VLLM,)),
    ),
}


def family(model_type: str) -> Family:
    """The model family with the longest name that is a prefix of `model_type`."""
    name = max(filter(model_type.startswith, FAMILIES), key=len, default="")
    return FAMILIES.get(name, Family(is_known=False))
