"""How many ranks of each kind run on a node, and on which device."""

import math
import os
from collections import Counter
from dataclasses import dataclass
from functools import partial

from dflash.config import TopologyConfig

WORTH_DEPARTING = 1.1  # from the usual split, which is five of every eight GPUs to the target


@dataclass(frozen=True)
class Layout:
    """The numbers of target ranks, drafter ranks and GPUs on each node.

    Targets come first, and ranks are assigned round-robin to the GPUs, if there are any.
    """

    targets: int
    drafters: int
    gpus: int
    nodes: int = 1
    one_machine: bool = True  # which then stands in for every node
    target_gpus: int = 1  # of each target rank: more under tensor parallel

    @property
    def ranks(self) -> int:
        return self.targets + self.drafters

    def gpus_of(self, local_rank: int) -> list[int]:
        """The indices of a rank's GPUs among the node's."""
        before = min(local_rank, self.targets)
        first = before * self.target_gpus + local_rank - before
        count = self.target_gpus if local_rank < self.targets else 1
        return [place % self.gpus for place in range(first, first + count) if self.gpus]

    def sharers(self, local_rank: int) -> int:
        """The most ranks on any of this rank's GPUs, itself included."""
        load = Counter(gpu for rank in range(self.ranks) for gpu in self.gpus_of(rank))
        most = max((load[gpu] for gpu in self.gpus_of(local_rank)), default=self.ranks)
        return most * (self.nodes if self.one_machine else 1)

    @property
    def drafter_devices(self) -> int:
        """The number of devices that drafters use on all nodes. A node's CPUs count as one."""
        return self.nodes * max(1, min(self.drafters, self.gpus))

    @property
    def backend(self) -> str:
        """The drafters' distributed backend: NCCL if each has its own GPU, or else Gloo."""
        shared = self.drafters > self.gpus or (self.nodes > 1 and self.one_machine)
        return "gloo" if shared else "nccl"

    def __str__(self) -> str:
        counts = {"target": self.targets, "drafter": self.drafters}
        ranks = " + ".join(f"{count} {role}" for role, count in counts.items() if count)
        device = f"{self.gpus} GPU{'s' * (self.gpus > 1)}" if self.gpus else "the CPU"
        device += (
            f", {self.target_gpus} to a target" if self.targets and self.target_gpus > 1 else ""
        )
        nodes = f", on each of {self.nodes} nodes" if self.nodes > 1 else ""
        nodes += " of this machine" if nodes and self.one_machine else ""
        return f"{ranks} rank{'s' * (self.ranks > 1)} on {device}{nodes}"


@dataclass(frozen=True)
class Rates:
    """The seconds that one rank takes to capture a row, train on it and update, from warmup."""

    capture_row: float
    train_row: float
    update: float

    def step_seconds(self, layout: Layout, rows_per_step: int) -> float:
        """The time of a step: the slowest of a drafter, the targets, and any shared devices."""
        longest = math.ceil(rows_per_step / (layout.drafters * layout.nodes))
        rows = min(rows_per_step, longest * layout.drafters)  # of the busiest node
        capture = rows * self.capture_row if layout.targets else 0.0
        drafting = max(rows, layout.drafters) * self.train_row + layout.drafters * self.update
        work = capture * layout.target_gpus + drafting
        return max(
            longest * self.train_row + self.update,
            capture / max(layout.targets, 1),
            work / max(layout.gpus, 1),
        )


def target_layout(
    topology: TopologyConfig, gpus: int, streams: bool, shards: int, each: int = 1
) -> Layout:
    """The layout of generate and capture: ranks of `each` GPUs on all GPUs, if all have work."""
    ranks = max(gpus // each, 1)
    if topology.targets != "auto" and not streams:
        ranks = topology.targets if each == 1 else min(ranks, topology.targets)
    return _layout(topology, gpus, min(ranks, math.ceil(shards / topology.nodes)), 0, each)


def widest_layout(topology: TopologyConfig, gpus: int) -> Layout:
    """The layout with a drafter rank on every device."""
    return _layout(topology, gpus, 0, max(gpus, 1))


def training_layout(
    topology: TopologyConfig,
    gpus: int,
    streaming: bool,
    rows_per_step: int,
    rates: Rates,
    each: int = 1,  # GPUs of a target rank
) -> Layout:
    targets, drafters = topology.targets, topology.drafters
    layout = partial(_layout, topology, gpus, each=each)
    if not streaming:
        useful = max(1, min(gpus, math.ceil(rows_per_step / topology.nodes)))
        return layout(0, useful if drafters == "auto" else drafters)
    if targets != "auto":
        return layout(targets, max(1, gpus - targets * each) if drafters == "auto" else drafters)
    if drafters != "auto":
        return layout(max(1, (gpus - drafters) // each), drafters)
    splits = [layout(*split) for split in streaming_splits(gpus, each)]
    seconds = partial(rates.step_seconds, rows_per_step=rows_per_step)
    usual = min(splits, key=lambda split: abs(split.targets * each - gpus * 5 / 8))
    best = min(splits, key=seconds)
    return best if seconds(usual) / seconds(best) >= WORTH_DEPARTING else usual


def streaming_splits(gpus: int, each: int) -> list[tuple[int, int]]:
    """The numbers of target and drafter ranks that fill the GPUs, or a pair that shares them."""
    return [(count, gpus - count * each) for count in range(1, (gpus - 1) // each + 1)] or [(1, 1)]


def _layout(
    topology: TopologyConfig, gpus: int, targets: int, drafters: int, each: int = 1
) -> Layout:
    spread = topology.nodes > 1 and bool(topology.node_command or "SLURM_JOB_ID" in os.environ)
    return Layout(targets, drafters, gpus, topology.nodes, not spread, each)
