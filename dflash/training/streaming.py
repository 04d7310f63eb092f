"""A target rank in streaming mode: it captures the plan's rows into the spool, in turn with others.

Target ranks belong to no process group. The spool tells them after which step to start.
"""

from dflash.data.plan import Plan, node_rows
from dflash.data.shards import write_shard
from dflash.data.spool import Spool
from dflash.runtime.rank import Rank
from dflash.target import capturing, store


def work(rank: Rank) -> None:
    experiment, layout = rank.job.experiment, rank.job.layout
    target = capturing.load_target(rank)
    corpus = store.open_corpus(experiment)
    plan = Plan(experiment.config, corpus.lengths, corpus.validation)
    spool = Spool(rank.spool, rank.job.details["spool_slots"])
    with rank.with_peers():
        done = spool.wait_for_start()
    for number, _, row in node_rows(plan.groups(done), rank.node, layout):
        if number % layout.targets == rank.local_index:
            documents = [corpus[index] for index in row.documents]
            states = capturing.capture(target, documents)
            with rank.waiting():
                path = spool.reserve(number)
            write_shard(path, documents, states, experiment.dtype)
