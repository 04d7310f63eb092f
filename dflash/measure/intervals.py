"""Confidence intervals for the ratios that are reported: acceptance lengths and speed-ups."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

# Student's t for a 95% interval, by degrees of freedom.
T95 = {1: 12.71, 2: 4.3, 3: 3.18, 4: 2.78, 5: 2.57, 7: 2.36, 10: 2.23, 20: 2.09, 60: 2.0, 999: 1.96}


def interval(samples: np.ndarray, ratio: Callable[..., Any]) -> list[float] | None:
    """The 95% confidence interval of a ratio of column sums, by a jackknife of its logarithm.

    A sample is a prompt: the verify steps of one reply are far from independent.
    """
    if len(samples) < 2:
        return None
    without_each = np.log(ratio(*(samples.sum(0) - samples).T))
    t = np.interp(len(samples) - 1, list(T95), list(T95.values()))
    factor = np.exp(t * without_each.std() * np.sqrt(len(samples) - 1))
    return [float(ratio(*samples.sum(0)) * side) for side in (1 / factor, factor)]


def spanning(starts: Sequence[np.ndarray], ratio: Callable[..., Any]) -> list[float] | None:
    """The interval that spans those of several starts of a server, on the same prompts."""
    bounds = [bound for samples in starts for bound in interval(samples, ratio) or []]
    return [min(bounds), max(bounds)] if bounds else None


def speedup(plain_tokens: Any, plain_seconds: Any, tokens: Any, seconds: Any) -> Any:
    return (tokens / seconds) / (plain_tokens / plain_seconds)
