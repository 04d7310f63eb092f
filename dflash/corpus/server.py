"""Having servers write the text, and keeping them full.

Each conversation goes through its turns at its own pace. The next shard is begun as soon as the
last conversation of one has started, so a long reply holds up nothing but its own shard's file.
"""

import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import closing
from functools import partial

from dflash.corpus.journal import Journal
from dflash.corpus.replies import Writer
from dflash.corpus.store import share_written
from dflash.engines.interface import Request
from dflash.engines.remote import Client
from dflash.planning.experiment import Experiment
from dflash.planning.records import Throughput
from dflash.system.progress import Bar
from dflash.tokens.shards import SHARD_DOCUMENTS
from dflash.tokens.template import Template

TICK = 0.5  # seconds between looks at the progress


def generate(experiment: Experiment, shards: list[int]) -> Throughput:
    """By those of server.url."""
    config, paths = experiment.config, experiment.paths
    template = Template.load(experiment.target_folder, config.target)
    vocabulary = experiment.target_shape.vocab_size
    client = Client(config.server, config.target.model, template, vocabulary)
    journal, writer = Journal(paths.folder("generate")), Writer(experiment, template)
    share = partial(share_written, paths, shards)
    with closing(client), Bar("generate", None, "token", share) as bar:
        client.probe()
        start = time.perf_counter()
        write_all(client, journal, writer, shards, lambda: bar.show(client.tokens))
    seconds = time.perf_counter() - start
    return Throughput(tokens_per_s=client.tokens / seconds, topology="a server")


def write_all(
    client: Client, journal: Journal, writer: Writer, shards: list[int], show: Callable[[], None]
) -> None:
    queued = client.concurrency // SHARD_DOCUMENTS + 2  # batches with conversations yet to start
    room, running = threading.Semaphore(queued), set[Future[None]]()
    batches = ThreadPoolExecutor(queued + client.concurrency)

    def check(seconds: float) -> None:
        for ended in wait(running, seconds, FIRST_EXCEPTION).done:
            running.remove(ended)
            ended.result()
        show()

    try:
        for numbers in list(writer.batches(shards, 1)):
            check(0)
            while not room.acquire(timeout=TICK):
                check(0)
            running.add(batches.submit(_write, client, journal, writer, numbers, room.release))
        while running:
            check(TICK)
    finally:
        batches.shutdown(wait=False, cancel_futures=True)


def _write(
    client: Client,
    journal: Journal,
    writer: Writer,
    numbers: list[int],
    on_all_started: Callable[[], None],
) -> None:
    ask = partial(journal.reply, numbers[0], client.ask)

    def side_by_side(
        asked: Sequence[Request], stops: Collection[int], temperature: float
    ) -> list[list[int]]:
        return list(client.pool.map(lambda request: ask(request, stops, temperature), asked))

    def in_this_thread(
        asked: Sequence[Request], stops: Collection[int], temperature: float
    ) -> list[list[int]]:
        return [ask(request, stops, temperature) for request in asked]

    batch = writer.begin(numbers, side_by_side)
    talks = [
        client.pool.submit(writer.converse, [entry], in_this_thread) for entry in batch.entries
    ]
    client.pool.submit(on_all_started)  # the pool takes its work in order
    for talk in talks:
        talk.result()
    writer.store(batch)
    journal.drop(numbers[0])
