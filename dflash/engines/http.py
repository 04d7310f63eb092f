"""What bench asks of any server, over HTTP. Each engine's module has its own subclass."""

import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

import httpx2
from prometheus_client.parser import text_string_to_metric_families

from dflash.engines.interface import KEY_VARIABLE, Request, base_url, open_session
from dflash.errors import UserError
from dflash.system.secrets import redact

TIMEOUT_SECONDS = 1800.0  # for one reply, which may be long, under load, and on a CPU


T = TypeVar("T")


class RequestFailure(UserError):
    """A server did not answer, or not as its kind does."""


@dataclass(frozen=True)
class Sampling:
    temperature: float
    stop_tokens: list[int]


class Counters(NamedTuple):
    """A server's own count of its speculative decoding."""

    verify_steps: float = 0.0
    drafted: float = 0.0
    accepted: float = 0.0

    @classmethod
    def total(cls, parts: Iterable["Counters"]) -> "Counters":
        return cls(*map(sum, zip(*parts, strict=True)))

    def since(self, earlier: "Counters") -> "Counters":
        return Counters(*(now - then for now, then in zip(self, earlier, strict=True)))

    @property
    def acceptance_length(self) -> float | None:
        return 1 + self.accepted / self.verify_steps if self.verify_steps else None


class Client(ABC):
    engine: ClassVar[str]

    def __init__(self, url: str, key: str = "") -> None:
        self.url, self.key, self._local = base_url(url), key, threading.local()

    @abstractmethod
    def complete(self, request: Request, sampling: Sampling) -> list[int]:
        """Token ids in and out, with no sampling default of the server's, and no prefix cache."""

    @abstractmethod
    def version(self) -> str: ...

    def counters(self) -> Counters:
        """Since the server started, summed over its engines."""
        totals = Counter[str]()
        for sample in self.metrics():
            totals[sample.name.partition(":spec_decode_num_")[2]] += sample.value
        names = "drafts_total", "draft_tokens_total", "accepted_tokens_total"
        return Counters(*(totals[name] for name in names))

    def accepted_by_slot(self) -> list[float]:
        """Likewise, the drafts that it accepted in each slot. Empty if it does not count those."""
        totals = Counter[int]()
        for sample in self.metrics():
            if sample.name.endswith(":spec_decode_num_accepted_tokens_per_pos_total"):
                totals[int(sample.labels["position"])] += sample.value
        return [totals[slot] for slot in sorted(totals)]

    def kv_cache_tokens(self) -> int | None:
        """If the server gives the KV cache whatever memory the weights leave."""
        return None

    def metrics(self) -> list[Any]:
        families = self.ask("/metrics", lambda r: list(text_string_to_metric_families(r.text)))
        return [sample for family in families for sample in family.samples]

    def ask(self, path: str, read: Callable[[httpx2.Response], T], body: Any = None) -> T:
        if not hasattr(self._local, "session"):
            self._local.session = open_session(self.url, self.key)
        return ask(self._local.session, self.url, path, read, body)


def ask(
    session: httpx2.Client,
    server: str,
    path: str,
    read: Callable[[httpx2.Response], T],
    body: Any = None,
) -> T:
    """Never twice: a second try would be timed as the server's own slowness."""
    url, timeout = server + path, httpx2.Timeout(TIMEOUT_SECONDS, connect=10)
    try:
        method = "GET" if body is None else "POST"
        response = session.request(method, path, json=body, timeout=timeout)
        if response.status_code in (401, 403):
            raise RequestFailure(f"{url} wants a key. Type `export {KEY_VARIABLE}=...`.")
        if response.status_code != 200:
            said = redact(response.text)[:300].strip()
            raise RequestFailure(f"{url} answered {response.status_code}: {said}")
        return read(response)
    except (httpx2.RequestError, LookupError, TypeError, ValueError) as error:
        raise RequestFailure(f"{url} gave no usable answer ({type(error).__name__}).") from None


def is_healthy(url: str, seconds: float = 5.0, key: str = "") -> bool:
    """Whether a server is ready. Given a key, it must take it: /health answers anyone."""
    with suppress(httpx2.RequestError), open_session(url, key) as session:
        paths = ["/health", *["/props"] * bool(key)]
        return all(session.get(path, timeout=seconds).is_success for path in paths)
    return False
