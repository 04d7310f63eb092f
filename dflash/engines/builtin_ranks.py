"""A generate rank: writes its share of the shards with our own engine."""

import time
from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

from dflash.data.shards import SHARD_DOCUMENTS, shard_path
from dflash.data.template import Template
from dflash.engines import store
from dflash.engines.decoder import Engine
from dflash.engines.interface import Request
from dflash.engines.replies import Writer
from dflash.runtime.rank import Rank
from dflash.system.device import compile_counts, open_device
from dflash.target.capture import Capturer
from dflash.target.model import Target


def generate(rank: Rank) -> dict[str, Any]:
    experiment = rank.job.experiment
    target = Target.of(experiment, open_device(rank.job.layout.gpus > 0, rank.threads))

    def count(tokens: int) -> None:
        rank.report(rank.status.done + tokens)

    @cache
    def engine(stops: frozenset[int], temperature: float) -> Engine:
        return Engine(target, stops, temperature, on_step=count)

    def complete(asked: Sequence[Request], stops: Collection[int], heat: float) -> list[list[int]]:
        return [reply.tokens for reply in engine(frozenset(stops), heat).decode(asked)]

    template, data = Template.of(experiment), experiment.config.data
    writer, numbers = Writer(experiment, template, complete), rank.job.details["shards"]
    # As many shards at a time as fill the device. An interruption loses one such wave.
    replying = engine(frozenset(template.stop_tokens), data.temperature)
    size = max(1, replying.rows_that_fit(128 + data.max_new_tokens) // SHARD_DOCUMENTS)
    own, start = numbers[rank.index :: rank.peers], time.perf_counter()
    for first in range(0, len(own), size):
        writer.write(own[first : first + size])
    return {"tokens": rank.status.done, "seconds": time.perf_counter() - start}


def capture(rank: Rank) -> dict[str, Any]:
    """Write this rank's share of the missing shards."""
    experiment = rank.job.experiment
    capturer, corpus = Capturer.of_rank(rank), store.open_corpus(experiment)
    bounds = [*store.open_states(experiment).starts, len(corpus.lengths)]
    shards = (
        (
            shard_path(experiment.folder("capture"), number),
            [corpus[index] for index in range(*bounds[number : number + 2])],
        )
        for number in rank.job.details["shards"][rank.index :: rank.peers]
    )
    start, tokens = time.perf_counter(), 0
    for count in capturer.write(shards):
        rank.report(tokens := tokens + count)
    return {"tokens": tokens, "seconds": time.perf_counter() - start, "compile": compile_counts()}
