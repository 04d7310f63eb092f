"""The one HTTP client: a server, ours or the user's, at a URL or on a Unix socket.

It tries each request once, since a second try would be timed as the server's own slowness.
remote.py adds retries, for writing text.
"""

import itertools
import json
import os
import threading
import time
import uuid
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import httpx2
from prometheus_client.parser import text_string_to_metric_families

from dflash.engines.interface import WITH_IMAGES, Completer, Counters, Reply, Request
from dflash.errors import UserError
from dflash.system.secrets import redact

KEY_VARIABLE = "DFLASH_API_KEY"
UNIX = "unix:"  # before a socket's path, in place of a URL
TIMEOUT_SECONDS = 1800.0  # for one reply, which may be long, under load, and on a CPU
T = TypeVar("T")


class RequestFailure(UserError):
    """A server's failure to answer as its kind does. `response` is None if it gave no status."""

    def __init__(self, message: str, response: httpx2.Response | None = None) -> None:
        super().__init__(message)
        self.response = response


class Connection:
    """A server's address and key. Any thread may use it."""

    def __init__(self, url: str, key: str = "", timeout: float = TIMEOUT_SECONDS) -> None:
        self.url, self.key, self.timeout = url.rstrip("/").removesuffix("/v1"), key, timeout
        self._local = threading.local()

    def ask(
        self, path: str, read: Callable[[httpx2.Response], T], body: Any = None, whole: bool = True
    ) -> T:
        """GET the path, or POST a body to it, and `read` the response: `whole`, or as it comes."""
        url, timeout = self.url + path, httpx2.Timeout(self.timeout, connect=10)
        if not hasattr(self._local, "client"):
            self._local.client = self._open()
        try:
            method = "GET" if body is None else "POST"
            with self._local.client.stream(method, path, json=body, timeout=timeout) as response:
                if whole or response.status_code != 200:
                    response.read()
                if response.status_code == 200:
                    return read(response)
        except (httpx2.RequestError, LookupError, TypeError, ValueError) as error:
            raise RequestFailure(f"{url} gave no usable answer ({type(error).__name__}).") from None
        if path == WITH_IMAGES and response.status_code in (403, 404):
            advice = "It must be vLLM 0.36 or later, started with --enable-scale-out."
            raise RequestFailure(f"{self.url} takes no images beside token ids. {advice}", response)
        if response.status_code in (401, 403):
            raise RequestFailure(f"{url} wants a key. Type `export {KEY_VARIABLE}=...`.", response)
        said = redact(response.text.replace(self.key, "<key>") if self.key else response.text)
        message = f"{url} answered {response.status_code}: {said[:300].strip()}"
        raise RequestFailure(message, response)

    def is_healthy(self) -> bool:
        """Whether the server is ready and takes our key, if any: /health answers anyone."""
        with suppress(RequestFailure):
            return all(self.ask(path, bool) for path in ["/health", *["/props"] * bool(self.key)])
        return False

    def _open(self) -> httpx2.Client:
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        if self.url.startswith(UNIX):
            socket = httpx2.HTTPTransport(_ssl_context(), uds=self.url.removeprefix(UNIX))
            return httpx2.Client(base_url="http://localhost", headers=headers, transport=socket)
        proxied = urlsplit(self.url).hostname not in ("127.0.0.1", "localhost")
        return httpx2.Client(
            base_url=self.url, headers=headers, verify=_ssl_context(), trust_env=proxied
        )


_ssl_context = cache(httpx2.create_ssl_context)  # it takes 30 ms, and each thread has a client


class Streamed(NamedTuple):
    tokens: int
    first_at: float | None  # when the first came, by time.perf_counter


class Server(Connection, Completer):
    """A server that can be measured. Each engine's module has a subclass for its API.

    Its prefix cache is on, but a prompt that is sent again finds nothing of its earlier self there.
    """

    takes_images = False

    def __init__(self, url: str, key: str = "") -> None:
        super().__init__(url, key)
        self._run, self._sent = uuid.uuid4().hex, defaultdict[int, Iterator[int]](itertools.count)

    @abstractmethod
    def tokens(self, request: Request, repeat: int) -> list[int]:
        """The reply's token ids, with no sampling default of the server's.

        The prompt has been sent `repeat` times before.
        """

    def streamed(self, request: Request, repeat: int) -> Streamed:
        return Streamed(len(self.tokens(request, repeat)), None)

    @abstractmethod
    def version(self) -> str: ...

    def complete(self, requests: Sequence[Request]) -> list[Reply]:
        answers = (self._send(self.tokens, request) for request in requests)
        return [Reply(tokens, ignored_schema=ignored) for tokens, ignored in answers]

    def time(self, request: Request) -> Streamed:
        return self._send(self.streamed, request)[0]

    def salt(self, repeat: int) -> str:
        """The prefix cache's namespace. Each replay of the traffic has its own."""
        return f"{self._run}-{repeat}"

    def stream(self, path: str, count: Callable[[Any], int], body: Any) -> Streamed:
        """Ask for server-sent events, of which the last has the `count` of the tokens.

        Only that is parsed, so that the client keeps up with the server.
        """

        def read(response: httpx2.Response) -> Streamed:
            chunks = response.iter_bytes()
            first, first_at = next(chunks, b""), time.perf_counter()
            last = b"".join([b"\n", first, *chunks]).rpartition(b"\ndata: {")[2]
            return Streamed(int(count(json.loads(b"{" + last.partition(b"\n")[0]))), first_at)

        return self.ask(path, read, body, whole=False)

    def _send(self, ask: Callable[[Request, int], T], request: Request) -> tuple[T, bool]:
        """The answer, and whether the server refused the schema. That costs only the schema."""
        repeat = next(self._sent[hash(tuple(request.prompt))])
        try:
            return ask(request, repeat), False
        except RequestFailure as failure:
            is_refused = failure.response is not None and failure.response.status_code == 400
            if not (is_refused and request.sampling.schema):
                raise
        return ask(request.without_schema(), repeat), True

    def counters(self) -> Counters:
        """The speculative-decoding counts since the server started, summed over its engines."""
        totals = Counter[str]()
        for sample in self.metrics():
            totals[sample.name.partition(":spec_decode_num_")[2]] += sample.value
        names = "drafts_total", "draft_tokens_total", "accepted_tokens_total"
        return Counters(*(totals[name] for name in names))

    def verified_drafts(self) -> float:
        """The drafts that were verified, if the server counts those apart from all that it made."""
        name = ":spec_decode_num_verified_tokens_total"
        return sum(sample.value for sample in self.metrics() if sample.name.endswith(name))

    def accepted_by_slot(self) -> list[float]:
        """The drafts that the server has accepted in each slot, if it counts those."""
        totals = Counter[int]()
        for sample in self.metrics():
            if sample.name.endswith(":spec_decode_num_accepted_tokens_per_pos_total"):
                totals[int(sample.labels["position"])] += sample.value
        return [totals[slot] for slot in sorted(totals)]

    def kv_cache_tokens(self) -> int | None:
        """The KV cache's size, for a server that gives it whatever memory the weights leave."""
        return None

    def metrics(self) -> list[Any]:
        families = self.ask("/metrics", lambda r: list(text_string_to_metric_families(r.text)))
        return [sample for family in families for sample in family.samples]


def api_key() -> str:
    """The API key for servers that the user names."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{KEY_VARIABLE} holds characters that no key has. Set it again.")
    return key
