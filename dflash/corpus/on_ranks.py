"""Running the target on ranks: one for each device with our own engine, or each vLLM replica."""

from functools import partial

from dflash.catalog.engines import BUILTIN
from dflash.corpus.store import share_written
from dflash.errors import UserError
from dflash.planning.estimate import lack_of_space
from dflash.planning.experiment import Experiment
from dflash.planning.records import Throughput, WarmupRecord
from dflash.planning.topology import Layout, target_layout
from dflash.runtime.job import ShardTask, compiled_after_warmup, throughput
from dflash.runtime.supervisor import launch


def generate(experiment: Experiment, shards: list[int]) -> Throughput:
    engine = experiment.engines.generate
    entry_points = {"target": "dflash.corpus.ranks:generate"}
    layout, bar = _layout(experiment, engine, len(shards)), ("generate", None, "token")
    share = partial(share_written, experiment.paths, shards)
    ranks = launch(experiment, layout, entry_points, ShardTask(shards=shards), bar, share)
    return throughput(layout, ranks, engine)


def capture(experiment: Experiment, missing: dict[int, int]) -> Throughput:
    """Launch target ranks to write the missing shards of hidden states.

    `missing` maps each shard's number to its count of tokens.
    """
    if not missing:
        return Throughput()
    engine, tokens = experiment.engines.capture, sum(missing.values())
    if problem := lack_of_space(tokens * experiment.token_bytes, experiment.checkpoint_bytes):
        raise UserError(problem)
    entry_points = {"target": "dflash.corpus.ranks:capture"}
    layout, task = _layout(experiment, engine, len(missing)), ShardTask(shards=list(missing))
    ranks = launch(experiment, layout, entry_points, task, ("capture", tokens, "token"))
    speed = throughput(layout, ranks, engine)
    speed.compile = compiled_after_warmup(ranks, WarmupRecord.read(experiment.paths).graphs)
    return speed


def agreement(experiment: Experiment) -> float | None:
    """How often a sample of the replies has the target's first choice, against its own text."""
    entry_points = {"target": "dflash.corpus.ranks:agreement"}
    task, bar = ShardTask(shards=[]), ("agreement", None, "token")
    ranks = launch(experiment, _layout(experiment, BUILTIN, 1), entry_points, task, bar)
    result = max((rank.result for rank in ranks), key=lambda result: result.tokens)
    return min(1, result.agreed / result.tokens) if result.tokens else None


def _layout(experiment: Experiment, engine: str, shards: int) -> Layout:
    topology, each = experiment.config.topology, experiment.engines.gpus_each(engine)
    return target_layout(topology, experiment.gpus, experiment.streams, shards, each)
