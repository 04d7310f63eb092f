"""Our own engine: the target in transformers' layers, with a rank on every device."""

from functools import partial

from dflash.engines.store import share_written
from dflash.errors import UserError
from dflash.planning.estimate import lack_of_space
from dflash.planning.experiment import Experiment
from dflash.planning.records import Throughput, WarmupRecord
from dflash.planning.topology import Layout, target_layout
from dflash.runtime.job import ShardTask, compiled_after_warmup, throughput
from dflash.runtime.supervisor import launch


def generate(experiment: Experiment, shards: list[int]) -> Throughput:
    entry_points = {"target": "dflash.engines.builtin_ranks:generate"}
    layout, bar = _layout(experiment, len(shards)), ("generate", None, "token")
    share = partial(share_written, experiment.paths, shards)
    return throughput(
        layout, launch(experiment, layout, entry_points, ShardTask(shards=shards), bar, share)
    )


def capture(experiment: Experiment, missing: dict[int, int]) -> Throughput:
    """`missing` has the number and the tokens of each shard of states to write."""
    if not missing:
        return Throughput()
    tokens, layout = sum(missing.values()), _layout(experiment, len(missing))
    if problem := lack_of_space(tokens * experiment.token_bytes):
        raise UserError(problem)
    entry_points = {"target": "dflash.engines.builtin_ranks:capture"}
    task, bar = ShardTask(shards=list(missing)), ("capture", tokens, "token")
    ranks = launch(experiment, layout, entry_points, task, bar)
    speed = throughput(layout, ranks)
    speed.compile = compiled_after_warmup(ranks, WarmupRecord.read(experiment.paths).graphs)
    return speed


def agreement(experiment: Experiment) -> float | None:
    """The share of reply tokens that the target would have chosen, in a sample of the corpus."""
    entry_points = {"target": "dflash.engines.builtin_ranks:agreement"}
    task, bar = ShardTask(shards=[]), ("agreement", None, "token")
    ranks = launch(experiment, _layout(experiment, 1), entry_points, task, bar)
    result = max((rank.result for rank in ranks), key=lambda result: result.tokens)
    return result.agreed / result.tokens if result.tokens else None


def _layout(experiment: Experiment, shards: int) -> Layout:
    return target_layout(experiment.config.topology, experiment.gpus, experiment.streams, shards)
