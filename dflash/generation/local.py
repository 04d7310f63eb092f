"""A generate rank: writes its share of the shards with our own engine."""

import time
from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

from dflash.data.corpus import SHARD_DOCUMENTS
from dflash.data.template import Template
from dflash.decoding.engine import Engine
from dflash.decoding.requests import Request
from dflash.generation.writing import Writer
from dflash.runtime.rank import Rank
from dflash.system.device import open_device
from dflash.target.model import Target


def work(rank: Rank) -> dict[str, Any]:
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
