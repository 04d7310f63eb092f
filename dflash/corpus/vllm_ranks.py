"""What a target rank runs on vLLM. It starts one replica on its own GPUs, and keeps that full."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from dflash.config import ServerConfig
from dflash.corpus.journal import Journal
from dflash.corpus.replies import Writer
from dflash.corpus.server import write_all
from dflash.corpus.states import capture_share
from dflash.engines.remote import Client
from dflash.engines.vllm_launch import MODEL, Launch
from dflash.engines.vllm_replica import Replica
from dflash.runtime.job import RankResult
from dflash.runtime.rank import Rank
from dflash.tokens.template import Template

if TYPE_CHECKING:
    from dflash.engines.vllm_states import Extractor

QUEUED = 1.25  # requests in flight for each that is decoded, so that one always waits its turn
NEVER = 10**7  # seconds; the supervisor notices a replica that hangs


def generate(rank: Rank) -> RankResult:
    launch = launch_of(rank)
    with closing(Replica(launch, launch.for_text(), "generate", rank.tick)) as replica:
        return generate_on(replica, rank)


def generate_on(replica: Replica, rank: Rank) -> RankResult:
    experiment = rank.job.experiment
    template = Template.load(experiment.target_folder, experiment.config.target)
    writer, journal = Writer(experiment, template), Journal(experiment.paths.folder("generate"))
    with closing(connect(replica, template)) as client:

        def show() -> None:
            replica.watch()
            if client.tokens != rank.status.done:
                rank.report(client.tokens)

        start = time.perf_counter()
        write_all(client, journal, writer, rank.shards, show)
        return RankResult(tokens=client.tokens, seconds=time.perf_counter() - start)


def connect(replica: Replica, template: Template) -> Client:
    concurrency = int(QUEUED * replica.launch.sequences)
    settings = ServerConfig(concurrency=concurrency, timeout_seconds=NEVER)
    settings.url = replica.url  # a socket, which a config could not name
    vocabulary = replica.launch.experiment.target_shape.vocab_size
    return Client(settings, MODEL, template, vocabulary, replica.revive)


def capture(rank: Rank) -> RankResult:
    with open_extractor(rank, "capture") as extractor:
        return capture_share(rank, extractor)


@contextmanager
def open_extractor(rank: Rank, stage: str) -> Iterator["Extractor"]:
    import torch

    from dflash.engines.vllm_states import extracting

    torch.set_num_threads(1)  # each document has a thread
    with extracting(launch_of(rank), rank.spool, stage, rank.tick) as extractor:
        extractor.on_batch, extractor.waiting = rank.tick, rank.waiting
        yield extractor


def launch_of(rank: Rank) -> Launch:
    sharers = rank.job.layout.sharers(rank.local_rank)
    return Launch(rank.job.experiment, rank.gpus, sharers, rank.index, rank.spool)
