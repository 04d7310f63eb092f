"""An all-reduce over the real ranks and nodes, so that a bad link shows before any work."""

import logging
import socket
import time
from concurrent.futures import ThreadPoolExecutor

from dflash.checks.devices import tool_problems
from dflash.errors import UserError
from dflash.planning.experiment import Experiment
from dflash.planning.topology import widest_layout
from dflash.runtime.job import RankResult, ShardTask
from dflash.runtime.rank import Rank
from dflash.runtime.spool import room_problem
from dflash.runtime.supervisor import RankFailure, launch

log = logging.getLogger(__name__)

MOST_SECONDS = 180.0  # or topology.stall_seconds, if that is less but allows for the ranks' start
LEAST_SECONDS = 20.0
VALUES = {"nccl": 2**26, "gloo": 2**22}
REPEATS = 3
ADVICE = (
    "Set NCCL_DEBUG=INFO to see where. Between nodes, NCCL_SOCKET_IFNAME (or GLOO_SOCKET_IFNAME) "
    "must name a network that all share, with no firewall. Within one, try NCCL_P2P_DISABLE=1."
)


def all_reduce_bandwidth(experiment: Experiment) -> float | None:
    """Measure an all-reduce's bus bandwidth in GB/s, as nccl-tests does. None for one device."""
    layout = widest_layout(experiment.config.topology, experiment.gpus)
    if (count := layout.nodes * layout.drafters) == 1:
        return None
    entry_points, bar = (
        {"drafter": "dflash.checks.network:all_reduce"},
        ("all-reduce", None, "step"),
    )
    try:
        ranks = launch(experiment, layout, entry_points, ShardTask(shards=[]), bar)
    except RankFailure as failure:
        raise UserError(f"A trial all-reduce failed: {failure} {ADVICE}") from None
    seconds = max(rank.result.seconds for rank in ranks)
    bandwidth = 2 * (count - 1) / count * 4 * VALUES[layout.backend] / seconds / 1e9
    log.info(
        "An all-reduce over %d ranks ran at %.3g GB/s, by %s.", count, bandwidth, layout.backend
    )
    return bandwidth


def all_reduce(rank: Rank) -> RankResult:
    """Time the trial all-reduce on one rank, in a thread: a hung collective cannot be stopped."""
    import torch  # noqa: F401 (its import is not to be timed)

    _check_node(rank.job.experiment)
    patience = min(
        MOST_SECONDS, max(LEAST_SECONDS, rank.job.experiment.config.topology.stall_seconds)
    )
    try:
        return ThreadPoolExecutor(1).submit(_time, rank, patience).result(patience)
    except TimeoutError:
        raise UserError(
            f"A trial all-reduce hung for {patience:g} s, as training would. {ADVICE}"
        ) from None


def _check_node(experiment: Experiment) -> None:
    """Check this node's tools and its room for the spool, since validate sees only its own node."""
    problems = list(tool_problems(experiment.gpus, experiment.compiles))
    config = experiment.config
    if experiment.streams and config.topology.nodes > 1:
        needed = int(config.topology.spool_gib * 2**30)
        problems += filter(None, [room_problem(config, needed, "The spool", shrinks=True)])
    if problems:
        raise UserError(f"On {socket.gethostname()}: {' '.join(problems)}")


def _time(rank: Rank, patience: float) -> RankResult:
    import torch
    import torch.distributed as dist

    rank.join_peers(2 * patience)
    device = "cuda" if rank.job.layout.gpus else "cpu"
    values, seconds = torch.empty(VALUES[rank.job.layout.backend], device=device), []
    for _ in range(REPEATS):
        values.fill_(rank.index)
        start = time.perf_counter()
        dist.all_reduce(values)
        if values[-1] != sum(range(rank.peers)):
            raise UserError(f"A trial all-reduce gave a wrong sum. {ADVICE}")
        seconds.append(time.perf_counter() - start)
    return RankResult(seconds=min(seconds))
