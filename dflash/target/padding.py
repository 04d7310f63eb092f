"""Right-padded batches of token ids. Under causal attention the padding needs no mask."""

from collections.abc import Sequence

import numpy as np
import torch


def token_budget(device: torch.device) -> int:
    """Tokens in one forward pass: enough to fill the device, few enough for its caches."""
    return 16384 if device.type == "cuda" else 1024


def pad(sequences: Sequence[Sequence[int] | np.ndarray], length: int) -> np.ndarray:
    padded = np.zeros((len(sequences), length), np.int64)
    for row, sequence in zip(padded, sequences, strict=True):
        row[: len(sequence)] = sequence
    return padded
