"""Measuring one server: its speed under a steady load, and its acceptance on every prompt.

The load is a closed loop: each of `concurrency` clients makes a session's calls in order, and then
takes the next session. Calls are timed only while all clients are busy, and the throughput is then
the concurrency times their tokens over their seconds (Little's law).
"""

import itertools
import math
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from pydantic import BaseModel

from dflash.engines.deployment import Deployment
from dflash.engines.engine import Engine, Program
from dflash.engines.http import Server
from dflash.engines.interface import Counters, Request
from dflash.measure.workload import Session, Workload
from dflash.system.progress import Bar
from dflash.system.secrets import shell_line

T = TypeVar("T")

WARM_UP_TOKENS = 32


class Timed(NamedTuple):
    """One call."""

    tokens: int
    seconds: float
    first_seconds: float | None = None  # until its first token, if the server streams


class Timing(BaseModel):
    sessions: list[list[Timed]]  # as in `Workload.timed`
    weights: list[float]  # of those
    counters: Counters
    accepted_by_slot: list[float] = []

    @property
    def calls(self) -> list[Timed]:
        return [call for session in self.sessions for call in session]

    @property
    def seconds_per_token(self) -> float:
        sums = [np.sum([call[:2] for call in session], 0) for session in self.sessions]
        tokens, seconds = np.dot(self.weights, sums)
        return float(seconds / tokens)

    @property
    def seconds_per_step(self) -> float:
        return self.seconds_per_token * (self.counters.acceptance_length or 1)


class Answered(BaseModel):
    """A server's replies to all the prompts of a data set, and its counters for them."""

    replies: list[list[int]]
    counters: Counters
    accepted_by_slot: list[float] = []


class Measurement(BaseModel):
    """The measurements of one server.

    They are stored, so that a bench that was interrupted goes on with the next.
    """

    version: int = 2
    command: str = ""
    seconds: float = 0.0
    timings: dict[int, dict[int, Timing]]  # by half of the workload, and by concurrency
    datasets: dict[str, Answered] = {}
    kv_cache_tokens: int | None = None


def measure_server(
    engine: Engine,
    program: Program,
    deployment: Deployment,
    workload: Workload,
    log_file: Path,
    halves: Collection[int],
    scored: bool = False,
) -> Measurement:
    """Start a server, put it under load, and end it."""
    start = time.perf_counter()
    with engine.serve(program, deployment, log_file) as server:
        measured = measure(server, workload, halves, scored)
    measured.command = shell_line(engine.command(program, deployment))
    measured.seconds = time.perf_counter() - start
    return measured


def measure(
    server: Server, workload: Workload, halves: Collection[int], scored: bool = False
) -> Measurement:
    """Measure a running server's speed on these halves, and if `scored` its acceptance on all."""
    measured, untimed = Measurement(timings={half: {} for half in halves}), workload.untimed()
    timed = {half: workload.timed(half) for half in halves}
    with Bar("bench", None, "token") as bar:

        def send(request: Request) -> Timed:
            bar.advance((call := time_call(server, request)).tokens)
            return call

        def answer(request: Request) -> list[int]:
            bar.advance(len(tokens := server.complete([request])[0].tokens))
            return tokens

        for load in workload.concurrency if halves else []:
            warming = [_cut(session, WARM_UP_TOKENS) for session in itertools.islice(untimed, load)]
            send_all(lambda session: list(map(send, session.calls)), warming, load)
            for half in halves:
                own = timed[half][load]
                measured.timings[half][load] = time_sessions(server, send, own, untimed, load)
        for name, calls in workload.datasets.items() if scored else []:
            counted = _counting(server)
            replies = send_all(answer, map(workload.request, calls), workload.concurrency[-1])
            measured.datasets[name] = Answered(replies=replies, **counted())
    measured.kv_cache_tokens = server.kv_cache_tokens()
    return measured


def time_call(server: Server, request: Request) -> Timed:
    start = time.perf_counter()
    tokens, first_at = server.time(request)
    return Timed(tokens, time.perf_counter() - start, first_at and first_at - start)


def time_sessions(
    server: Server,
    send: Callable[[Request], Timed],
    timed: Sequence[Session],
    untimed: Iterator[Session],
    concurrency: int,
) -> Timing:
    """Time these sessions under a steady load, with what the server counted meanwhile."""
    counted = _counting(server)
    sessions = steady_load(send, timed, untimed, concurrency)
    return Timing(sessions=sessions, weights=[one.weight for one in timed], **counted())


def probe_draft_length(server: Server, workload: Workload) -> int:
    """How many tokens a server drafts at a time, by its counters. 0 if it drafts none."""
    before = server.counters()
    server.complete([session.calls[0] for session in itertools.islice(workload.untimed(), 4)])
    counted = server.counters().since(before)
    # llama.cpp drafts fewer near a request's limit.
    return math.ceil(counted.drafted / counted.verify_steps) if counted.verify_steps else 0


def steady_load(
    send: Callable[[Request], T],
    timed: Sequence[Session],
    untimed: Iterator[Session],
    concurrency: int,
) -> list[list[T]]:
    """The answers to the `timed` sessions, whose every call ran beside `concurrency` - 1 others.

    Untimed sessions come before them, of staggered lengths so that the clients do not move in step,
    and more follow until the last timed one is answered.
    """
    ramp = [next(untimed) for _ in range(concurrency - 1)]
    ramp = [
        _cut(session, math.ceil(session.calls[0].max_new_tokens * index / concurrency))
        for index, session in enumerate(ramp, 1)
    ]
    queue = enumerate(itertools.chain(ramp, timed, untimed), -len(ramp))
    answers: dict[int, list[T]] = {}
    turn, failed = threading.Lock(), threading.Event()

    def is_wanted(_: Any = None) -> bool:
        return len(answers) < len(timed) and not failed.is_set()

    def client(_: int) -> None:
        while is_wanted():
            with turn:
                index, session = next(queue)
            own = list(map(send, itertools.takewhile(is_wanted, session.calls)))
            if 0 <= index < len(timed):
                answers[index] = own

    try:
        send_all(client, range(concurrency), concurrency)
    finally:
        failed.set()
    return [answers[index] for index in range(len(timed))]


def send_all(send: Callable[[Any], T], asked: Iterable[Any], concurrency: int) -> list[T]:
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


def _cut(session: Session, most: int) -> Session:
    """The session, with replies of at most so many tokens."""
    calls = [replace(one, max_new_tokens=min(most, one.max_new_tokens)) for one in session.calls]
    return Session(session.dataset, calls)


def _counting(server: Server) -> Callable[[], dict[str, Any]]:
    """A function that gives what the server has counted from now on."""
    before, slots = server.counters(), server.accepted_by_slot()

    def counted() -> dict[str, Any]:
        by_slot = itertools.zip_longest(server.accepted_by_slot(), slots, fillvalue=0.0)
        return {
            "counters": server.counters().since(before),
            "accepted_by_slot": [now - then for now, then in by_slot],
        }

    return counted
