"""Whether a checkpoint is quantized: by its config, by a file beside that, or by its tensors."""

import re
from pathlib import Path
from typing import Any

from safetensors import safe_open

from dflash.errors import UserError
from dflash.sources import QUANTIZATION_FILE, weight_files
from dflash.system.files import read_json

PLAIN_DTYPES = ("F64", "F32", "F16", "BF16")
PACKED_NAME = re.compile(r"[._](qweight|qzeros|weight_(packed|scale\w*)|scale_weight|SCB)$")


def settings_beside(folder: Path) -> dict[str, Any]:
    """The quantization that ModelOpt's file states, in the form of a `quantization_config`."""
    if not (path := folder / QUANTIZATION_FILE).exists():
        return {}
    try:
        stated = read_json(path)
        algorithm = (stated.get("quantization") or stated)["quant_algo"] or ""
    except (ValueError, LookupError, AttributeError):
        raise UserError(f"{path} is damaged. Fetch it again.") from None
    return {"quant_method": f"ModelOpt {algorithm}".strip(), "bits": 4 if "4" in algorithm else 8}


def quantization(config: Any) -> str:
    """The quantization method that a transformers config names. Empty if it names none."""
    settings = stated_settings(config)
    return str(settings.get("quant_method", "of no known kind")) if settings else ""


def weight_bits(config: Any) -> int:
    """The bits of a quantized weight, which compressed-tensors states for each group of layers."""
    if not (settings := stated_settings(config)):
        return 0
    groups = [
        group for group in (settings.get("config_groups") or {}).values() if "weights" in group
    ]
    stated = [settings.get("bits"), *((group["weights"] or {}).get("num_bits") for group in groups)]
    return max(filter(None, stated), default=4 if "fp4" in quantization(config) else 8)


def quantized_tables(config: Any) -> dict[str, str]:
    """The embedding and the head, where the config says that they are quantized, and how."""
    settings, method = stated_settings(config), quantization(config)
    groups = (settings.get("config_groups") or {}).values()
    named = {name: method for group in groups for name in group.get("targets") or []}
    named |= {"lm_head": method} if settings.get("lm_head") else {}  # GPTQ's way
    layers = settings.get("quantized_layers") or {}
    named |= {name: str(own.get("quant_algo")) for name, own in layers.items()}
    return {name: own for name, own in named.items() if name.endswith(("lm_head", "embed_tokens"))}


def stated_settings(config: Any) -> dict[str, Any]:
    found = (
        getattr(part, key, None)
        for key in ("quantization_config", "compression_config")
        for part in (config, config.get_text_config())
    )
    return dict(next(filter(None, found), {}))


def quantized_tensor(folder: Path) -> str:
    """The name of a tensor that is packed, or is another's scale. Empty if none is."""
    for path in weight_files(folder):
        with safe_open(path, "np") as file:
            for name in file.offset_keys():
                is_narrow = file.get_slice(name).get_dtype() not in PLAIN_DTYPES
                if PACKED_NAME.search(name) or (is_narrow and name.endswith(".weight")):
                    return name
    return ""


def check_not_quantized(folder: Path) -> None:
    """Refuse a target whose tensors are quantized.

    It is for one whose configs name no quantization, so that no engine would apply it.
    """
    if name := quantized_tensor(folder):
        raise UserError(
            f"The target's tensors are quantized, as {name} shows, and neither config.json nor "
            f"{QUANTIZATION_FILE} in {folder} says how. Fetch all of its files again, or set "
            "`target: {model: ...}` to its bf16 original."
        )
