"""What is asked of the target, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_new_tokens: int
    seed: tuple[int, ...] = (0,)  # a sampled reply follows from this, whatever its batch


@dataclass(frozen=True)
class Reply:
    tokens: list[int]  # with the stop token, if one came
    commits: list[int]  # tokens committed by each check; the prefill's one is not among them
