"""A target rank in streaming mode: it captures its share of the sampler's rows into the spool.

Target ranks belong to no process group. The spool tells them after which step to start.
"""

from collections.abc import Iterator
from functools import partial

from dflash.corpus.ranks import open_capturer
from dflash.corpus.store import open_corpus
from dflash.runtime.job import RankResult, TrainTask
from dflash.runtime.rank import Rank
from dflash.runtime.spool import Spool
from dflash.target.storing import Destination
from dflash.tokens.excerpts import Excerpt
from dflash.training.sampler import RowSampler, node_rows


def capture(rank: Rank) -> RankResult:
    with open_capturer(rank, "train") as capturer:
        for _ in capturer.write(_rows(rank)):
            # Kept up to date, since the job ends with its drafters and may not wait for this rank.
            rank.status.result = RankResult(compile=capturer.compile_counts())
    return rank.status.result


def _rows(rank: Rank) -> Iterator[tuple[Destination, list[Excerpt]]]:
    experiment, task, layout = rank.job.experiment, rank.job.task, rank.job.layout
    assert isinstance(task, TrainTask) and task.spool_capacity
    corpus, spool = open_corpus(experiment.paths), Spool(rank.spool, task.spool_capacity)
    sampler = RowSampler.of(experiment.config, task.spec, corpus)
    with rank.with_peers():
        done = spool.wait_for_start()
    for number, _, row in node_rows(sampler.groups(done), rank.node, layout):
        if number % layout.targets == rank.role_index:
            yield (
                partial(spool.reserve, number),
                [Excerpt.at(corpus, span) for span in row.excerpts],
            )
