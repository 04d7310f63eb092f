"""What is asked of the target, and what it answers.

An engine writes the corpus: it is a function from an experiment and the numbers of the missing
shards to a `Throughput`, called in generate.py. It gives replies.Writer a `Complete`.
"""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache
from urllib.parse import urlsplit

import httpx2
import numpy as np

from dflash.errors import UserError

KEY_VARIABLE = "DFLASH_API_KEY"
UNIX = "unix:"  # before a socket's path, in place of a URL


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


def open_session(url: str, key: str = "") -> httpx2.Client:
    """A client for one server, which takes paths such as /health."""
    headers, verify = {"Authorization": f"Bearer {key}"} if key else {}, _ssl_context()
    if url.startswith(UNIX):
        socket = httpx2.HTTPTransport(verify, uds=url.removeprefix(UNIX))
        return httpx2.Client(base_url="http://localhost", headers=headers, transport=socket)
    proxied = urlsplit(url).hostname not in ("127.0.0.1", "localhost")
    return httpx2.Client(base_url=base_url(url), headers=headers, verify=verify, trust_env=proxied)


_ssl_context = cache(httpx2.create_ssl_context)  # it takes 30 ms, and each thread has a client


def api_key() -> str:
    """For servers that the user names."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{KEY_VARIABLE} holds characters that no key has. Set it again.")
    return key
