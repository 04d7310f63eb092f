"""The target's embedding and LM head, which the drafter shares, loaded without the rest of it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from dflash.errors import UserError
from dflash.sources import weight_files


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

    def load(*endings: str) -> Tensor | None:
        names = [name for name in locations if f".{name}".endswith(endings)]
        if not names:
            return None
        # A multimodal wrapper has other towers, and some models an extra prediction layer.
        name = min(names, key=lambda name: ("language_model" not in name, "mtp" in name, len(name)))
        with safe_open(locations[name], "pt") as file:
            table = file.get_tensor(name)
        if not table.is_floating_point() or table.itemsize < 2:
            raise UserError(
                f"The target's {name} is quantized, and the drafter shares it. Set target.model to "
                "a build that leaves the embedding and the head as they are."
            )
        return table.to(device, dtype)

    embedding, head = load(".embed_tokens.weight", ".wte.weight"), load(".lm_head.weight")
    if tied and (embedding is None or head is None):  # only one of the two is saved
        embedding = head = head if embedding is None else embedding
    if embedding is None or head is None:
        raise UserError(
            f"The safetensors files in {folder} lack an embed_tokens or an lm_head weight. "
            "Set target.model to a causal language model saved with its output head, "
            "unquantized."
        )
    return EmbeddingAndHead(embedding, head)


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    return torch.tanh(logits / cap) * cap if cap else logits
