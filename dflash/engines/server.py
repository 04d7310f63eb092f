"""Replies from the user's OpenAI-compatible server, through /v1/completions.

We apply the chat template ourselves, so the server sees exactly the tokens that training will. vLLM
and SGLang take and return token ids. Any other server gets text, and its text is encoded again.
"""

import logging
import random
import threading
import time
from collections.abc import Collection, Sequence
from concurrent import futures
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any

import requests
from urllib3 import Retry
from urllib3.exceptions import InvalidHeader

from dflash.config import ServerConfig
from dflash.data.shards import SHARD_DOCUMENTS
from dflash.data.template import Template
from dflash.engines.interface import KEY_VARIABLE, Request, api_key, base_url
from dflash.engines.replies import Writer
from dflash.engines.store import share_written
from dflash.errors import STOPPED, UserError
from dflash.planning.experiment import Experiment
from dflash.planning.records import Throughput
from dflash.system.progress import Bar

log = logging.getLogger(__name__)

FIRST_WAIT, LONGEST_WAIT = 0.5, 60.0  # seconds
PASSING = (408, 409, 425, 429)  # and every status from 500


def generate(experiment: Experiment, shards: list[int]) -> Throughput:
    config = experiment.config
    template = Template.load(experiment.target_folder, config.target)
    server = Server(
        config.server, config.target.model, template, experiment.target_shape.vocab_size
    )
    writer = Writer(experiment, template, server.complete)
    # Enough shards at a time that the server stays full while one waits for its last replies.
    writers = ThreadPoolExecutor(config.server.concurrency // SHARD_DOCUMENTS + 2)
    share = partial(share_written, experiment.paths, shards)
    with closing(server), Bar("generate", None, "token", share) as bar:
        server.probe()
        start = time.perf_counter()
        left = {writers.submit(writer.write, wave) for wave in writer.waves(shards, 1)}
        try:
            while left:
                done, left = futures.wait(left, 0.5, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                bar.show(server.tokens)
        finally:
            writers.shutdown(wait=False, cancel_futures=True)
    seconds = time.perf_counter() - start
    return Throughput(tokens_per_s=server.tokens / seconds, topology="a server")


def _seconds_until(retry_after: str) -> float:
    """The header is a number of seconds, or a date."""
    try:
        return Retry().parse_retry_after(retry_after)
    except InvalidHeader:
        return 0.0


class Refused(UserError):
    """The server does not take a request of this form."""


class _Passing(Exception):
    """A fault that another try may get past."""

    def __init__(self, cause: str, wait: float = 0.0) -> None:
        super().__init__(cause)
        self.wait = wait


class Server:
    def __init__(
        self, settings: ServerConfig, model: str, template: Template, vocabulary: int
    ) -> None:
        self.vocabulary = vocabulary
        self.settings, self.template, self.model = settings, template, settings.model or model
        self.url, self.key = f"{base_url(settings.url)}/v1/completions", api_key()
        self.takes_ids, self.tokens = True, 0
        self._pool, self._sessions = ThreadPoolExecutor(settings.concurrency), threading.local()
        self._closed, self._counting = threading.Event(), threading.Lock()

    def probe(self) -> None:
        """Find out which form the server takes, and that it counts tokens as the target does."""
        request = Request(self.template.user_turn("Count from one to ten:"), 2)
        try:
            answer = self._ask(request, self.template.stop_tokens, 0.0)[1]
        except Refused:
            self.takes_ids = False
            answer = self._ask(request, self.template.stop_tokens, 0.0)[1]
        choice, counted = answer["choices"][0], (answer.get("usage") or {}).get("prompt_tokens")
        ids, text = choice.get("token_ids"), (choice.get("text") or "").strip()
        other_text = ids and text not in self.template.decode_raw(ids)
        if other_text or counted not in (None, len(request.prompt)):
            raise UserError(
                f"{self.url} does not tokenize as the target does, so it runs another model. "
                "Serve target.model there, or set server.model to its name on that server."
            )
        if not ids:
            log.info("The server gives no token ids, so its text will be encoded again.")

    def complete(
        self, asked: Sequence[Request], stops: Collection[int], temperature: float
    ) -> list[list[int]]:
        return [r for r, _ in self._pool.map(lambda one: self._ask(one, stops, temperature), asked)]

    def close(self) -> None:
        self._closed.set()
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _ask(
        self, request: Request, stops: Collection[int], temperature: float
    ) -> tuple[list[int], Any]:
        body, wait = self._body(request, stops, temperature), FIRST_WAIT
        for tries in range(1, self.settings.retries + 2):
            try:
                answer = self._post(body)
                reply = self._reply(answer, request, stops)
            except _Passing as fault:
                cause = self._without_key(str(fault))
                pause = min(LONGEST_WAIT, max(fault.wait, wait * random.uniform(0.5, 1)))
                if tries <= self.settings.retries and self._closed.wait(pause):
                    raise UserError(STOPPED) from None
                wait *= 2
                continue
            with self._counting:
                self.tokens += len(reply)
            return reply, answer
        raise UserError(
            f"{self.url} failed {tries} times in a row, last with: {cause}. Check that it is up; "
            "lower server.concurrency, or raise server.timeout_seconds. Finished shards are kept."
        )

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
            self._sessions.own = requests.Session()
        try:
            response = self._sessions.own.post(
                self.url,
                json=body,
                headers={"Authorization": f"Bearer {self.key}"} if self.key else {},
                timeout=self.settings.timeout_seconds,
                allow_redirects=False,
            )
            if response.status_code == 200:
                return response.json()
        except requests.RequestException as error:  # a body that is cut off, too
            raise _Passing(type(error).__name__) from None
        status, after = response.status_code, response.headers.get("Retry-After", "")
        said = f"{status} {self._without_key(response.text)[:300].strip()}"
        if status in PASSING or status >= 500:
            raise _Passing(said, _seconds_until(after))
        if status in (401, 403):
            raise UserError(f"{self.url} wants a key ({status}). Type `export {KEY_VARIABLE}=...`.")
        raise (Refused if status in (400, 422) else UserError)(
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
            raise _Passing("an answer that is not a completion") from None
        if stray := [token for token in tokens if not 0 <= token < self.vocabulary]:
            raise _Passing(f"the token {stray[0]}, which the target lacks: is it another model?")
        if reason not in ("stop", "length"):
            raise _Passing(f"a reply that ended with {reason}")
        if not tokens and not (written and reason == "stop"):  # a model may stop at once
            raise _Passing("an empty reply")
        if reason == "stop" and not (tokens and tokens[-1] in stops):
            named = (choice.get(key) for key in ("stop_reason", "matched_stop"))  # vLLM, SGLang
            met = [token for token in named if isinstance(token, int) and token in stops]
            tokens += met[:1] or self.template.end_of_reply
        return tokens[: request.max_new_tokens]

    def _without_key(self, text: str) -> str:
        return text.replace(self.key, "<key>") if self.key else text
