"""Generating text on OpenAI-compatible servers, the user's or our replicas, with retries.

We apply the chat template ourselves, so a server sees exactly the tokens that training will. vLLM
and SGLang take and return token ids. Any other server gets text, and its text is encoded again.
"""

import itertools
import logging
import math
import re
import resource
import threading
import time
from collections.abc import Sequence
from typing import Any

from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt
from tenacity.wait import wait_random_exponential
from urllib3 import Retry
from urllib3.exceptions import InvalidHeader

from dflash.config import ServerConfig
from dflash.engines.http import Connection, RequestFailure, api_key
from dflash.engines.interface import COMPLETIONS, Completer, Reply, Request
from dflash.errors import STOPPED, UserError
from dflash.tokens.dialogue import visible_answer
from dflash.tokens.sampling import Sampling
from dflash.tokens.template import Template

log = logging.getLogger(__name__)

FIRST_WAIT, LONGEST_WAIT = 0.5, 60.0  # seconds
REST = 10.0  # seconds for which a server that did not answer is passed over
JSON_START = re.compile(r"""[-\d"[{]|true|false|null""")
RETRYABLE = (408, 409, 425, 429)  # and every status from 500


class BadRequest(UserError):
    """A request of a form that the server does not take."""


class RetryableError(Exception):
    """A fault that another try may get past. `wait` is the seconds that the server asked for."""

    def __init__(self, cause: str, wait: float = 0.0) -> None:
        super().__init__(cause)
        self.wait = wait


class ServerPool(Completer):
    """Servers of one model. Each calling thread has its own, and turns to others if that fails.

    So a quicker server gets more of the work, and a conversation's turns meet their prefix cache.
    """

    def __init__(
        self, settings: ServerConfig, model: str, template: Template, vocabulary: int
    ) -> None:
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # a socket a request
        self.servers = [
            Completions(url, settings, model, template, vocabulary) for url in settings.urls
        ]
        self.template, self.retries = template, settings.retries
        self.concurrency = settings.concurrency * len(self.servers)
        self._thread, self._numbers = threading.local(), itertools.count()
        self._closed, self._counting = threading.Event(), threading.Lock()

    def complete(self, requests: Sequence[Request]) -> list[Reply]:
        if not hasattr(self._thread, "own"):
            self._thread.own = next(self._numbers) % len(self.servers)
        servers = self.servers[self._thread.own :] + self.servers[: self._thread.own]
        return [self._reply(servers, request) for request in requests]

    def probe(self) -> None:
        """Find out if each server takes token ids, and check that it tokenizes as the target."""
        sampling = Sampling.of(self.template.stop_tokens)
        request = Request(self.template.user_turn("Count from one to ten:"), 2, sampling)
        for server in self.servers:
            try:
                answer = self._ask([server], request)[1]
            except BadRequest:
                server.takes_ids = False
                answer = self._ask([server], request)[1]
            choice, counted = answer["choices"][0], (answer.get("usage") or {}).get("prompt_tokens")
            ids, text = choice.get("token_ids"), (choice.get("text") or "").strip()
            other_text = ids and text not in self.template.decode_raw(ids)
            if other_text or counted not in (None, len(request.prompt)):
                raise UserError(
                    f"{server.url} does not tokenize as the target does, so it runs another "
                    "model. Serve target.model there, or set server.model to its name there."
                )
            if not ids:
                log.info("%s gives no token ids, so its text will be encoded again.", server.url)

    def revive(self) -> None:
        """Start a dead server again, if it is ours. It is called after each try that fails."""

    def close(self) -> None:
        self._closed.set()

    def _reply(self, servers: list["Completions"], request: Request) -> Reply:
        """The reply. A schema that the server refuses, or passes over, costs only that schema."""
        if not request.sampling.schema:
            return Reply(self._ask(servers, request)[0])
        try:
            tokens = self._ask(servers, request)[0]
        except BadRequest:
            return Reply(self._ask(servers, request.without_schema())[0], ignored_schema=True)
        prompt = self.template.decode_raw(list(request.prompt[-64:]))
        answer = (visible_answer(self.template, prompt, tokens) or "").lstrip()
        return Reply(tokens, ignored_schema=bool(answer) and not JSON_START.match(answer))

    def _ask(self, servers: list["Completions"], request: Request) -> tuple[list[int], Any]:
        """The reply's tokens and the whole answer, after as many tries as the settings allow."""
        retrying = Retrying(
            retry=retry_if_exception_type(RetryableError),
            stop=stop_after_attempt(self.retries + 1),
            wait=_wait,
            sleep=self._sleep,
            after=lambda _: self.revive(),
            reraise=True,
        )
        try:
            tokens, answer = retrying(self._try_each, servers, request)
        except RetryableError as cause:
            raise UserError(
                f"{' and '.join(one.url for one in servers)} failed {self.retries + 1} times in a "
                f"row, last with: {cause}. Check that the server is up; lower server.concurrency, "
                "or raise server.timeout_seconds. Finished replies are kept."
            ) from None
        with self._counting:
            self.on_tokens(len(tokens))
        return tokens, answer

    def _try_each(self, servers: list["Completions"], request: Request) -> tuple[list[int], Any]:
        """Ask the servers in turn until one answers, those that failed recently last."""
        faults = []
        for server in sorted(servers, key=lambda one: one.rests_until > time.monotonic()):
            if self._closed.is_set():
                raise UserError(STOPPED)
            try:
                return server.answer(request)
            except RetryableError as fault:
                faults.append(fault)
        raise RetryableError(str(faults[-1]), max(fault.wait for fault in faults))

    def _sleep(self, seconds: float) -> None:
        self._closed.wait(seconds)


def _wait(state: RetryCallState) -> float:
    """The seconds before a retry: exponential backoff with jitter, or what the server asked for."""
    least = min(LONGEST_WAIT, FIRST_WAIT * 2 ** min(state.attempt_number - 1, 32)) / 2
    asked = getattr(state.outcome and state.outcome.exception(), "wait", 0.0)
    backoff = wait_random_exponential(FIRST_WAIT, LONGEST_WAIT, min=least)
    return min(LONGEST_WAIT, max(backoff(state), asked))


class Completions(Connection):
    """A client for one server's completions."""

    def __init__(
        self, url: str, settings: ServerConfig, model: str, template: Template, vocabulary: int
    ) -> None:
        super().__init__(url, api_key(), settings.timeout_seconds)
        self.template, self.model, self.vocabulary = template, settings.model or model, vocabulary
        self.takes_ids, self.rests_until = True, -math.inf

    def answer(self, request: Request) -> tuple[list[int], Any]:
        """Send a request, and return the reply's tokens and the whole response."""
        path, body = self._call(request)
        try:
            answer = self.ask(path, lambda response: response.json(), body | {"model": self.model})
        except RequestFailure as failure:
            raise self._classified(failure) from None
        return self._reply(answer, request), answer

    def _call(self, request: Request) -> tuple[str, dict[str, Any]]:
        if self.takes_ids or request.has_images:
            return request.for_vllm(seed=request.server_seed, skip_special_tokens=False)
        text = self.template.decode_raw(list(request.prompt))  # it adds the start token itself
        body = request.openai_fields | {"seed": request.server_seed}
        body |= {"top_k": request.sampling.top_k} if request.sampling.top_k else {}
        return COMPLETIONS, body | {"prompt": text.removeprefix(self.template.start)}

    def _classified(self, failure: RequestFailure) -> Exception:
        """Turn a failed request into a retryable error, or into one for the user to mend."""
        if (response := failure.response) is None:
            now, rested = time.monotonic(), self.rests_until
            self.rests_until = now + REST
            if now > rested + LONGEST_WAIT:
                log.warning("%s", failure)
            return RetryableError(str(failure).removesuffix("."))
        if response.status_code in RETRYABLE or response.status_code >= 500:
            return RetryableError(str(failure), _seconds(response.headers.get("Retry-After", "")))
        if response.status_code in (401, 403):
            return failure
        return (BadRequest if response.status_code in (400, 422) else UserError)(
            f"A server refused a request for {self.model}: {failure}. Check server.url and "
            "server.model. If the request is too long for it, set data.max_length to its context."
        )

    def _reply(self, answer: Any, request: Request) -> list[int]:
        stops = request.sampling.stop_tokens
        try:
            choice = answer["choices"][0]
            reason, tokens = choice["finish_reason"], choice.get("token_ids")
            written = (answer.get("usage") or {}).get("completion_tokens")
            tokens = [int(t) for t in tokens] if tokens else self.template.encode(choice["text"])
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
            raise RetryableError("an answer that is not a completion") from None
        if stray := [token for token in tokens if not 0 <= token < self.vocabulary]:
            raise RetryableError(
                f"the token {stray[0]}, which the target lacks: is it another model?"
            )
        if reason not in ("stop", "length"):
            raise RetryableError(f"a reply that ended with {reason}")
        if not tokens and not (written and reason == "stop"):  # a model may stop at once
            raise RetryableError("an empty reply")
        if reason == "stop" and not (tokens and tokens[-1] in stops):
            named = (choice.get(key) for key in ("stop_reason", "matched_stop"))  # vLLM, SGLang
            met = [token for token in named if isinstance(token, int) and token in stops]
            tokens += met[:1] or self.template.end_of_reply
        return tokens[: request.max_new_tokens]


def _seconds(retry_after: str) -> float:
    """The wait that a Retry-After header asks for, as a number or as a date."""
    try:
        return Retry().parse_retry_after(retry_after)
    except InvalidHeader:
        return 0.0
