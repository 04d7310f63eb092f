"""What is asked of the target, and what it answers.

An engine writes the corpus: it is a function from an experiment and the numbers of the missing
shards to a `Throughput`, listed in generate.py. It gives replies.Writer a `Complete`.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_new_tokens: int
    seed: tuple[int, ...] = (0,)  # a sampled reply follows from this, whatever its batch


@dataclass(frozen=True)
class Reply:
    tokens: list[int]  # with the stop token, if one came
    commits: list[int]  # tokens committed by each verify step; the prefill's one is not among them


# From requests, stop tokens and a temperature to the tokens written.
Complete = Callable[[Sequence[Request], Collection[int], float], list[list[int]]]
