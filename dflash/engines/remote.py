"""A client for /v1/completions on OpenAI-compatible servers: the user's, or our replicas.

We apply the chat template ourselves, so a server sees exactly the tokens that training will. vLLM
and SGLang take and return token ids. Any other server gets text, and its text is encoded again.
"""

import itertools
import logging
import math
import random
import resource
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx2
from urllib3 import Retry
from urllib3.exceptions import InvalidHeader

from dflash.config import ServerConfig
from dflash.engines.interface import KEY_VARIABLE, Request, api_key, base_url, open_session
from dflash.errors import STOPPED, UserError
from dflash.tokens.template import Template

log = logging.getLogger(__name__)

FIRST_WAIT, LONGEST_WAIT = 0.5, 60.0  # seconds
PATH = "/v1/completions"
REST = 10.0  # seconds for which a replica that did not answer is passed over
RETRYABLE = (408, 409, 425, 429)  # and every status from 500


class BadRequest(UserError):
    """The server does not take a request of this form."""


class RetryableError(Exception):
    """A fault that another try may get past."""

    def __init__(self, cause: str, wait: float = 0.0) -> None:
        super().__init__(cause)
        self.wait = wait


class Client:
    """Each thread of `pool` has a replica of its own, and turns to the others if that fails.

    So a quicker replica gets more of the work, and a conversation's turns meet their prefix cache.
    """

    def __init__(
        self,
        settings: ServerConfig,
        model: str,
        template: Template,
        vocabulary: int,
        revive: Callable[[], None] = lambda: None,  # after a try has failed, if the server is ours
    ) -> None:
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # a socket a request
        self.template, self.retries, self.tokens = template, settings.retries, 0
        self._revive = revive
        self.replicas = [
            Replica(url, settings, model, template, vocabulary) for url in settings.urls
        ]
        self.concurrency = settings.concurrency * len(self.replicas)
        self._thread, numbers = threading.local(), itertools.count()
        self.pool = ThreadPoolExecutor(
            self.concurrency, initializer=lambda: setattr(self._thread, "number", next(numbers))
        )
        self._closed, self._counting = threading.Event(), threading.Lock()

    def probe(self) -> None:
        """Find out which form each server takes, and that it counts tokens as the target does."""
        request = Request(self.template.user_turn("Count from one to ten:"), 2)
        for replica in self.replicas:
            try:
                answer = self._ask([replica], request, self.template.stop_tokens, 0.0)[1]
            except BadRequest:
                replica.takes_ids = False
                answer = self._ask([replica], request, self.template.stop_tokens, 0.0)[1]
            choice, counted = answer["choices"][0], (answer.get("usage") or {}).get("prompt_tokens")
            ids, text = choice.get("token_ids"), (choice.get("text") or "").strip()
            other_text = ids and text not in self.template.decode_raw(ids)
            if other_text or counted not in (None, len(request.prompt)):
                raise UserError(
                    f"{replica.url} does not tokenize as the target does, so it runs another "
                    "model. Serve target.model there, or set server.model to its name there."
                )
            if not ids:
                log.info("%s gives no token ids, so its text will be encoded again.", replica.url)

    def ask(self, request: Request, stops: Collection[int], temperature: float) -> list[int]:
        """To be called in a thread of `pool`."""
        own = self._thread.number % len(self.replicas)
        return self._ask(self.replicas[own:] + self.replicas[:own], request, stops, temperature)[0]

    def close(self) -> None:
        self._closed.set()
        self.pool.shutdown(wait=False, cancel_futures=True)

    def _ask(
        self,
        replicas: Sequence["Replica"],
        request: Request,
        stops: Collection[int],
        temperature: float,
    ) -> tuple[list[int], Any]:
        """A try goes through all the replicas, those that are resting last."""
        for tries in range(self.retries + 1):
            pause = FIRST_WAIT * 2 ** min(tries, 32) * random.uniform(0.5, 1)
            for replica in sorted(replicas, key=lambda one: one.rests_until > time.monotonic()):
                if self._closed.is_set():
                    raise UserError(STOPPED)
                try:
                    reply, answer = replica.ask(request, stops, temperature)
                except RetryableError as fault:
                    cause, pause = replica.without_key(str(fault)), max(pause, fault.wait)
                    continue
                with self._counting:
                    self.tokens += len(reply)
                return reply, answer
            self._revive()
            if tries < self.retries:
                self._closed.wait(min(LONGEST_WAIT, pause))
        raise UserError(
            f"{' and '.join(one.url for one in replicas)} failed {tries + 1} times in a row, last "
            f"with: {cause}. Check that the server is up; lower server.concurrency, or raise "
            "server.timeout_seconds. Finished replies are kept."
        )


class Replica:
    """One of the servers."""

    def __init__(
        self, url: str, settings: ServerConfig, model: str, template: Template, vocabulary: int
    ) -> None:
        self.vocabulary = vocabulary
        self.settings, self.template, self.model = settings, template, settings.model or model
        self.server, self.url, self.key = url, base_url(url) + PATH, api_key()
        self.takes_ids, self.rests_until = True, -math.inf
        self._sessions = threading.local()

    def ask(
        self, request: Request, stops: Collection[int], temperature: float
    ) -> tuple[list[int], Any]:
        """Gives the reply's tokens, and the whole answer."""
        answer = self._post(self._body(request, stops, temperature))
        return self._reply(answer, request, stops), answer

    def _body(self, request: Request, stops: Collection[int], temperature: float) -> dict[str, Any]:
        body = {
            "model": self.model,
            "max_tokens": request.max_new_tokens,
            "temperature": temperature,
            "top_p": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "seed": request.server_seed,
        }
        if not self.takes_ids:  # the server adds the start token itself
            text = self.template.decode_raw(list(request.prompt))
            return body | {"prompt": text.removeprefix(self.template.start)}
        return body | {
            "prompt": list(request.prompt),
            "return_token_ids": True,
            "stop_token_ids": sorted(stops),
            "skip_special_tokens": False,
            "top_k": -1,  # or vLLM would take these from the model's generation config
            "min_p": 0.0,
            "repetition_penalty": 1.0,
        }

    def _post(self, body: dict[str, Any]) -> Any:
        if not hasattr(self._sessions, "own"):
            self._sessions.own = open_session(self.server, self.key)
        try:
            timeout = self.settings.timeout_seconds
            response = self._sessions.own.post(PATH, json=body, timeout=timeout)
            if response.status_code == 200:
                return response.json()
        except (httpx2.RequestError, ValueError) as error:  # a body that is cut off, too
            now, rested = time.monotonic(), self.rests_until
            self.rests_until = now + REST
            if now > rested + LONGEST_WAIT:
                log.warning("%s did not answer (%s).", self.url, type(error).__name__)
            raise RetryableError(type(error).__name__) from None
        status, after = response.status_code, response.headers.get("Retry-After", "")
        said = f"{status} {self.without_key(response.text)[:300].strip()}"
        if status in RETRYABLE or status >= 500:
            raise RetryableError(said, _seconds_until(after))
        if status in (401, 403):
            raise UserError(f"{self.url} wants a key ({status}). Type `export {KEY_VARIABLE}=...`.")
        raise (BadRequest if status in (400, 422) else UserError)(
            f"{self.url} refused a request for {self.model} ({said}). Check server.url and "
            "server.model, and that the server has room for data.max_length tokens."
        )

    def _reply(self, answer: Any, request: Request, stops: Collection[int]) -> list[int]:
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

    def without_key(self, text: str) -> str:
        return text.replace(self.key, "<key>") if self.key else text


def _seconds_until(retry_after: str) -> float:
    """The header is a number of seconds, or a date."""
    try:
        return Retry().parse_retry_after(retry_after)
    except InvalidHeader:
        return 0.0
