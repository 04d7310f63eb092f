"""Encoding hidden states as stored bytes, and decoding them.

In FP8, a token is its values in e4m3, and then one fp32 scale for each tapped layer. Layers, and
tokens too, differ in size by a factor of thousands, which one scale could not cover.
"""

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn


def encode_states(states: Tensor, taps: int, fp8: bool) -> Tensor:
    """Encode hidden states [tokens, taps * hidden] as stored bytes, uint8 [tokens, bytes]."""
    if not fp8:
        return states.view(torch.uint8)
    by_tap = states.unflatten(1, (taps, -1))
    scales = by_tap.norm(torch.inf, 2, keepdim=True).float().clamp(min=1e-20) / torch.finfo(FP8).max
    values = (by_tap / scales).to(FP8)
    return torch.cat([part.flatten(1).view(torch.uint8) for part in (values, scales)], 1)


def decode_states(stored: Tensor, taps: int, fp8: bool, dtype: torch.dtype) -> Tensor:
    if not fp8:
        return stored.view(dtype)
    values = stored[:, : -4 * taps].view(FP8).to(dtype).unflatten(1, (taps, -1))
    scales = stored[:, -4 * taps :].contiguous().view(torch.float32)
    return values.mul_(scales[..., None]).flatten(1)
