"""The arithmetic of training, for model FLOP utilisation. Padding and rework do not count."""

import numpy as np

from dflash.specs.drafter import DrafterSpec


def row_flops(
    spec: DrafterSpec, tokens: int, contexts: np.ndarray, block_size: int, vocabulary: int
) -> float:
    """Forward and backward, for a row's `tokens` and blocks with these lengths of context."""
    hidden = spec.hidden_size
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    slots = len(contexts) * block_size
    weights = slots * hidden * (2 * queries + 3 * spec.intermediate_size)
    weights += (tokens + slots) * hidden * 2 * keys
    attention = 2 * queries * block_size * int((contexts + block_size).sum())
    # fc needs no gradient for its input, and the head none for its weight.
    ends = hidden * (tokens * spec.context_width + (slots - len(contexts)) * vocabulary)
    return 6.0 * spec.layers * (weights + attention) + 4.0 * ends
