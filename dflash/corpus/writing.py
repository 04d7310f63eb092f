"""Keeping an engine full while it writes the text: in batches, or a request in each thread.

On a server, each conversation goes through its turns at its own pace. The next shard is begun as
soon as the last conversation of one has started, so a long reply holds up only its own shard.

For the server's prefix cache, conversations that begin alike start together, and no more are in
flight than that cache holds. Otherwise a turn's prefix would be gone before the next turn came.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import closing
from functools import partial

from dflash.corpus.journal import Journal
from dflash.corpus.replies import PendingConversation, Writer
from dflash.corpus.store import share_written
from dflash.engines.interface import Completer, Reply, Request
from dflash.engines.remote import ServerPool
from dflash.planning.experiment import Experiment
from dflash.planning.records import Throughput
from dflash.system.budget import Budget
from dflash.system.progress import Bar
from dflash.tokens.shards import SHARD_DOCUMENTS
from dflash.tokens.sharing import by_prefix, shared_length
from dflash.tokens.template import Template

POLL_SECONDS = 0.5
USUAL_PROMPT, USUAL_REPLY = 128, 256  # tokens


def on_users_servers(experiment: Experiment, shards: list[int]) -> Throughput:
    """Have the servers of server.url write these shards."""
    config, vocabulary = experiment.config, experiment.target_shape.vocab_size
    template = Template.load(experiment.target_folder, config.target)
    servers = ServerPool(config.server, config.target.model, template, vocabulary)
    writer, share = Writer(experiment, template), partial(share_written, experiment.paths, shards)
    with closing(servers), Bar("generate", None, "token", share) as bar:
        servers.probe()
        start = time.perf_counter()
        write_shards(servers, writer, shards, bar.advance)
    return Throughput(tokens_per_s=bar.done / (time.perf_counter() - start), topology="a server")


def write_shards(
    completer: Completer, writer: Writer, shards: list[int], on_tokens: Callable[[int], None]
) -> None:
    completer.on_tokens = on_tokens  # type: ignore[method-assign, assignment]
    if completer.concurrency:
        _write_in_threads(completer, writer, shards)
        return
    # As many shards at a time as fill the engine. An interruption loses one such batch.
    fit = completer.batch_size(USUAL_PROMPT + writer.rules.limit({}), writer.rules.sampling({}))
    for numbers in writer.batches(shards, max(1, fit // SHARD_DOCUMENTS)):
        writer.write(numbers, completer.complete)


def _write_in_threads(completer: Completer, writer: Writer, shards: list[int]) -> None:
    queued = completer.concurrency // SHARD_DOCUMENTS + 2  # batches with conversations to start
    room, running = threading.Semaphore(queued), set[Future[None]]()
    journal, askers = (
        Journal(writer.paths.folder("generate")),
        ThreadPoolExecutor(completer.concurrency),
    )
    batches = ThreadPoolExecutor(queued + completer.concurrency)

    cache = Budget(completer.capacity)

    def write(numbers: list[int]) -> None:
        ask = partial(journal.reply, numbers[0], completer.complete)

        def one_by_one(requests: Sequence[Request]) -> list[Reply]:
            return list(map(ask, requests))

        def converse(entry: PendingConversation, tokens: int) -> None:
            with cache.holding(tokens):
                writer.converse([entry], one_by_one)

        batch = writer.begin(numbers, lambda requests: list(askers.map(ask, requests)))
        talks = [askers.submit(converse, *pair) for pair in _in_prefix_order(batch.entries)]
        askers.submit(room.release)  # once all have started: the pool takes its work in order
        for talk in talks:
            talk.result()
        writer.store(batch)
        journal.drop(numbers[0])

    def check(seconds: float) -> None:
        for ended in wait(running, seconds, FIRST_EXCEPTION).done:
            running.remove(ended)
            ended.result()
        completer.poll()

    try:
        for numbers in list(writer.batches(shards, 1)):
            check(0)
            while not room.acquire(timeout=POLL_SECONDS):
                check(0)
            running.add(batches.submit(write, numbers))
        while running:
            check(POLL_SECONDS)
    finally:
        for pool in (batches, askers):
            pool.shutdown(wait=False, cancel_futures=True)


def _in_prefix_order(
    entries: list[PendingConversation],
) -> Iterator[tuple[PendingConversation, int]]:
    """The conversations, each with the tokens of KV cache that it adds to the one before it."""
    prompts = [entry.dialogue.document.tokens for entry in entries]
    order = by_prefix(prompts)
    for before, index in zip([None, *order], order, strict=False):
        shared = 0 if before is None else shared_length(prompts[before], prompts[index])
        replies = max(1, len(entries[index].dialogue.turns))
        yield entries[index], len(prompts[index]) - shared + replies * USUAL_REPLY
