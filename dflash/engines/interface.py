"""What is asked of the target, and what it answers.

An engine writes the corpus: it is a function from an experiment and the numbers of the missing
shards to a `Throughput`, called in generate.py. It gives replies.Writer a `Complete`.
"""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

import numpy as np
import requests

from dflash.errors import UserError

KEY_VARIABLE = "DFLASH_API_KEY"


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_new_tokens: int
    seed: tuple[int, ...] = (0,)  # a sampled reply follows from this, whatever its batch

    @property
    def server_seed(self) -> int:
        return int(np.random.default_rng(self.seed).integers(2**31))


@dataclass(frozen=True)
class Reply:
    tokens: list[int]  # with the stop token, if one came
    commits: list[int]  # tokens committed by each verify step; the prefill's one is not among them


# From requests, stop tokens and a temperature to the tokens written.
Complete = Callable[[Sequence[Request], Collection[int], float], list[list[int]]]


def base_url(url: str) -> str:
    return url.rstrip("/").removesuffix("/v1")


def open_session(url: str) -> requests.Session:
    session = requests.Session()
    session.trust_env = urlsplit(url).hostname not in ("127.0.0.1", "localhost")  # no proxy there
    return session


def api_key() -> str:
    """For servers that the user names."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{KEY_VARIABLE} holds characters that no key has. Set it again.")
    return key
