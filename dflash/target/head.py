"""The target's embedding and LM head, which the drafter shares, loaded without the rest of it."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from dflash.errors import UserError
from dflash.sources import weight_files

EMBEDDINGS = (
    ".embed_tokens.weight",
    ".wte.weight",
    ".backbone.embeddings.weight",
    ".model.embeddings.weight",
)


@dataclass(frozen=True)
class EmbeddingAndHead:
    embedding: Tensor  # [vocabulary, hidden]
    head: Tensor  # [vocabulary, hidden]


def blank_tokens(folder: Path, tied: bool) -> np.ndarray:
    """A mask of the tokens whose embedding is untrained: zero or nearly, as Llama 3's reserved."""
    sizes = load_embedding_and_head(folder, tied, torch.device("cpu"), torch.bfloat16).embedding
    sizes = sizes.norm(torch.inf, 1).float()
    return (sizes <= 1e-3 * sizes.median()).numpy()


def load_embedding_and_head(
    folder: Path, tied: bool, device: torch.device, dtype: torch.dtype
) -> EmbeddingAndHead:
    locations: dict[str, Path] = {}
    for path in weight_files(folder):
        with safe_open(path, "pt") as file:
            locations |= dict.fromkeys(file.keys(), path)

    def read(name: str) -> Tensor:
        with safe_open(locations[name], "pt") as file:
            return file.get_tensor(name)

    def load(*endings: str) -> Tensor | None:
        names = [name for name in locations if f".{name}".endswith(endings)]
        if not names:
            return None
        # A multimodal wrapper has other towers, and some models an extra prediction layer.
        name = min(names, key=lambda name: ("language_model" not in name, "mtp" in name, len(name)))
        module = name.removesuffix("weight")
        parts = {key.removeprefix(module): read(key) for key in locations if key.startswith(module)}
        return _unpacked(name, parts).to(device, dtype)

    embedding, head = load(*EMBEDDINGS), load(".lm_head.weight")
    if tied and (embedding is None or head is None):  # only one of the two is saved
        embedding = head = head if embedding is None else embedding
    if embedding is None or head is None:
        raise UserError(
            f"The safetensors files in {folder} lack an embed_tokens or an lm_head weight. "
            "Set target.model to a causal language model saved with its output head, "
            "unquantized."
        )
    return EmbeddingAndHead(embedding, head)


def _unpacked(name: str, parts: dict[str, Tensor]) -> Tensor:
    """A table's values, from its `weight` and any scales: plain, in FP8, or in ModelOpt's NVFP4."""
    table, scale = parts["weight"], parts.get("weight_scale")
    if table.is_floating_point() and table.itemsize >= 2:
        return table
    if table.is_floating_point() and scale is not None and scale.numel() in (1, len(table)):
        return table.float() * scale.reshape(-1, 1)
    advice = "Set target.model to a build that leaves the embedding and the head as they are"
    if scale is not None and "weight_scale_2" in parts:
        with suppress(ModuleNotFoundError):
            from modelopt.torch.quantization.qtensor import NVFP4QTensor

            shape = torch.Size([len(table), 2 * table.shape[1]])
            scales = {"scale": scale, "double_scale": parts["weight_scale_2"]}
            packed = NVFP4QTensor(shape, torch.float32, table)
            return packed.dequantize(block_sizes={-1: shape[1] // scale.shape[1]}, **scales)
        advice += ", or run `pip install nvidia-modelopt`"
    raise UserError(f"The target's {name} is quantized, and the drafter shares it. {advice}.")


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    return torch.tanh(logits / cap) * cap if cap else logits
