"""A target rank in streaming mode: it captures the plan's rows into the spool, in turn with others.

Target ranks belong to no process group. The spool tells them after which step to start.
"""

from collections.abc import Iterator
from functools import partial

from dflash.data.shards import Document
from dflash.engines import store
from dflash.runtime.rank import Rank
from dflash.runtime.spool import Spool
from dflash.system.device import compile_counts
from dflash.target.capture import Capturer, Place
from dflash.training.sampler import Plan, node_rows


def work(rank: Rank) -> dict[str, dict[str, int]]:
    for _ in Capturer.of_rank(rank).write(_rows(rank)):
        # Kept up to date, since the job ends with its drafters and may not wait for this rank.
        rank.status.result = {"compile": compile_counts()}
    return rank.status.result


def _rows(rank: Rank) -> Iterator[tuple[Place, list[Document]]]:
    experiment, layout = rank.job.experiment, rank.job.layout
    corpus = store.open_corpus(experiment)
    plan = Plan(experiment.config, corpus.lengths, corpus.validation)
    spool = Spool(rank.spool, rank.job.details["spool_slots"])
    with rank.with_peers():
        done = spool.wait_for_start()
    for number, _, row in node_rows(plan.groups(done), rank.node, layout):
        if number % layout.targets == rank.local_index:
            yield partial(spool.reserve, number), [corpus[index] for index in row.documents]
