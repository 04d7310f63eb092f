"""Measuring one server: its speed under a steady load, and its acceptance on every prompt.

The load is a closed loop: each of `concurrency` clients sends its next request as soon as its last
is answered. Requests are timed only while all clients are busy, and the throughput is then the
concurrency times their tokens over their seconds (Little's law).
"""

import itertools
import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel

from dflash.config import BenchConfig, Config
from dflash.drafter.spec import DrafterSpec
from dflash.engines.deployment import Deployment
from dflash.engines.engine import Engine, Program
from dflash.engines.http import Server
from dflash.engines.interface import Counters, Request
from dflash.planning.records import Decoded, Replies
from dflash.system.progress import Bar
from dflash.system.secrets import shell_line
from dflash.tokens.sampling import Sampling

T = TypeVar("T")

CONCURRENCY = {"gpu": [1, 8, 32, 128], "cpu": [1, 4]}
PROMPTS = {"gpu": 8, "cpu": 4}  # of each data set, at least, for each timing
WARM_UP_TOKENS = 32
WAVES = 3  # each client sends at least about this many timed requests


@dataclass(frozen=True)
class Workload:
    datasets: dict[str, list[Decoded]]  # evaluate's prompts, with our own engine's replies
    stop_tokens: frozenset[int]
    concurrency: list[int]
    least_prompts: int  # to time, of each data set

    @classmethod
    def of(cls, config: Config, replies: Replies, gpus: int) -> "Workload":
        settings, device = config.bench, "gpu" if gpus else "cpu"
        return cls(
            replies.datasets,
            frozenset(replies.stop_tokens),
            CONCURRENCY[device] if settings.concurrency == "auto" else settings.concurrency,
            PROMPTS[device] if settings.prompts == "auto" else settings.prompts,
        )

    def fit(self, deployment: Deployment, spec: DrafterSpec, engine: Engine) -> Deployment:
        """The deployment, with the context length and the concurrency that this load needs."""
        asked = (one for own in self.datasets.values() for one in own)
        longest = max(len(one.prompt) + one.max_new_tokens for one in asked)
        needed = min(spec.max_positions, longest + spec.block_size)
        return replace(deployment, context=engine.context(needed), concurrency=self.concurrency[-1])

    def request(self, decoded: Decoded) -> Request:
        sampling = Sampling(stop_tokens=self.stop_tokens, **decoded.sampling or {})
        return Request(decoded.prompt, decoded.max_new_tokens, sampling)

    def timed(self, concurrency: int) -> list[tuple[str, Request]]:
        """The requests to time at this concurrency, each with its data set's name.

        There are as many from each set, evenly spread over it, and the sets take turns.
        """
        count = max(self.least_prompts, math.ceil(WAVES * concurrency / len(self.datasets)))
        return [
            (
                name,
                self.request(
                    own[index * len(own) // count if count < len(own) else index % len(own)]
                ),
            )
            for index in range(count)
            for name, own in self.datasets.items()
        ]


def to_decoded(request: Request, reply: list[int]) -> Decoded:
    """A request and its reply, as `Workload` takes them."""
    stated = dict(request.sampling.stated)
    return Decoded(list(request.prompt), reply, request.max_new_tokens, stated)


class Timed(NamedTuple):
    dataset: str
    tokens: int
    seconds: float


class Timing(BaseModel):
    requests: list[Timed]
    counters: Counters


class Answered(BaseModel):
    """A server's replies to all the prompts of a data set, and its counters for them."""

    replies: list[list[int]]
    counters: Counters
    accepted_by_slot: list[float] = []


class Measurement(BaseModel):
    """The measurements of one server.

    They are stored, so that a bench that was interrupted goes on with the next.
    """

    version: int = 1
    command: str = ""
    seconds: float = 0.0
    timings: dict[int, Timing]  # by concurrency
    datasets: dict[str, Answered]
    kv_cache_tokens: int | None


def lengths_to_time(settings: BenchConfig, spec: DrafterSpec) -> list[int]:
    """The draft lengths that bench times."""
    if settings.draft_lengths != "auto":
        return settings.draft_lengths
    return sorted({max(1, spec.block_size // part - 1) for part in (4, 2, 1)})


def measure_server(
    engine: Engine,
    program: Program,
    deployment: Deployment,
    workload: Workload,
    log_file: Path,
    timed: bool = True,
    scored: bool = False,
) -> Measurement:
    """Start a server, put it under load, and end it."""
    start = time.perf_counter()
    with engine.serve(program, deployment, log_file) as server:
        measured = measure(server, workload, timed, scored)
    measured.command = shell_line(engine.command(program, deployment))
    measured.seconds = time.perf_counter() - start
    return measured


def measure(server: Server, workload: Workload, timed: bool, scored: bool) -> Measurement:
    """Measure a running server: its speed if `timed`, its acceptance on all prompts if `scored`."""
    timings, datasets, most = {}, {}, workload.concurrency[-1]
    with Bar("bench", None, "token") as bar:

        def send(request: Request) -> tuple[list[int], float]:
            start = time.perf_counter()
            (reply,) = server.complete([request])
            tokens = reply.tokens
            seconds = time.perf_counter() - start
            bar.advance(len(tokens))
            return tokens, seconds

        for concurrency in workload.concurrency if timed else []:
            names, asked = zip(*workload.timed(concurrency), strict=True)
            short = (
                replace(r, max_new_tokens=min(WARM_UP_TOKENS, r.max_new_tokens)) for r in asked
            )
            _send_all(send, itertools.islice(short, concurrency), concurrency)
            before, answers = server.counters(), steady_load(send, asked, concurrency)
            pairs = zip(names, answers, strict=True)
            requests = [Timed(name, len(tokens), seconds) for name, (tokens, seconds) in pairs]
            timings[concurrency] = Timing(
                requests=requests, counters=server.counters().since(before)
            )
        for name, own in workload.datasets.items() if scored else []:
            before, slots = server.counters(), server.accepted_by_slot()
            answers = _send_all(send, list(map(workload.request, own)), most)
            by_slot = itertools.zip_longest(server.accepted_by_slot(), slots, fillvalue=0.0)
            datasets[name] = Answered(
                replies=[tokens for tokens, _ in answers],
                counters=server.counters().since(before),
                accepted_by_slot=[now - then for now, then in by_slot],
            )
    return Measurement(timings=timings, datasets=datasets, kv_cache_tokens=server.kv_cache_tokens())


def probe_draft_length(server: Server, workload: Workload) -> int:
    """How many tokens a server drafts at a time, by its counters. 0 if it drafts none."""
    before = server.counters()
    for _, request in workload.timed(1)[:4]:
        server.complete([request])
    counted = server.counters().since(before)
    # llama.cpp drafts fewer near a request's limit.
    return math.ceil(counted.drafted / counted.verify_steps) if counted.verify_steps else 0


def steady_load(
    send: Callable[[Request], T], asked: Sequence[Request], concurrency: int
) -> list[T]:
    """The answers to `asked`, every one of which ran beside `concurrency` - 1 others.

    Untimed requests come before them, of staggered lengths so that the clients do not move in step,
    and more follow until the last timed one is answered.
    """
    ramp = [
        replace(request, max_new_tokens=math.ceil(request.max_new_tokens * index / concurrency))
        for index, request in zip(range(1, concurrency + 1), reversed(asked), strict=False)
    ]
    queue = enumerate(itertools.chain(ramp, itertools.cycle(asked)), -len(ramp))
    answers: dict[int, T] = {}
    turn, failed = threading.Lock(), threading.Event()

    def client(_: int) -> None:
        while len(answers) < len(asked) and not failed.is_set():
            with turn:
                index, request = next(queue)
            answer = send(request)
            if 0 <= index < len(asked):
                answers[index] = answer

    try:
        _send_all(client, range(concurrency), concurrency)
    finally:
        failed.set()
    return [answers[index] for index in range(len(asked))]


def _send_all(send: Callable[[Any], T], asked: Iterable[Any], concurrency: int) -> list[T]:
    """Send the requests from `concurrency` threads, and return the answers in order.

    Raises the first failure at once, without waiting for the requests in flight.
    """
    pool = ThreadPoolExecutor(concurrency)
    try:
        sent = [pool.submit(send, one) for one in asked]
        for future in futures.as_completed(sent):
            future.result()
        return [future.result() for future in sent]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
