"""How many ranks of each kind run on a node, and on which device."""

import math
import os
from dataclasses import dataclass
from functools import partial

from dflash.planning.experiment import Experiment

WORTH_DEPARTING = 1.1  # from the usual split, which is five of every eight GPUs to the target


@dataclass(frozen=True)
class Layout:
    """Counts are per node. Targets come first, and ranks go round the GPUs, if there are any."""

    targets: int
    drafters: int
    gpus: int
    nodes: int = 1
    one_machine: bool = True  # which then stands in for every node

    @property
    def ranks(self) -> int:
        return self.targets + self.drafters

    @property
    def drafter_devices(self) -> int:
        """Over all nodes. A node's processors count as one device."""
        return self.nodes * max(1, min(self.drafters, self.gpus))

    @property
    def backend(self) -> str:
        """NCCL needs a GPU for each drafter."""
        shared = self.drafters > self.gpus or (self.nodes > 1 and self.one_machine)
        return "gloo" if shared else "nccl"

    def __str__(self) -> str:
        counts = {"target": self.targets, "drafter": self.drafters}
        ranks = " + ".join(f"{count} {role}" for role, count in counts.items() if count)
        device = f"{self.gpus} GPU{'s' * (self.gpus > 1)}" if self.gpus else "the CPU"
        nodes = f", on each of {self.nodes} nodes" if self.nodes > 1 else ""
        nodes += " of this machine" if nodes and self.one_machine else ""
        return f"{ranks} rank{'s' * (self.ranks > 1)} on {device}{nodes}"


@dataclass(frozen=True)
class Rates:
    """Seconds that warmup measured on one device."""

    capture_row: float
    train_row: float
    update: float

    def step_seconds(self, layout: Layout, rows_per_step: int) -> float:
        """The slowest of: a drafter, the targets, and devices that ranks share."""
        longest = math.ceil(rows_per_step / (layout.drafters * layout.nodes))
        rows = min(rows_per_step, longest * layout.drafters)  # of the busiest node
        capture = rows * self.capture_row if layout.targets else 0.0
        work = capture + max(rows, layout.drafters) * self.train_row + layout.drafters * self.update
        return max(
            longest * self.train_row + self.update,
            capture / max(layout.targets, 1),
            work / max(layout.gpus, 1),
        )


def target_layout(experiment: Experiment, shards: int) -> Layout:
    """For generate and capture: a rank on every device, but no more than there is work for."""
    topology, gpus = experiment.config.topology, experiment.gpus
    ranks = max(gpus, 1)
    if topology.targets != "auto" and not experiment.streams:
        ranks = topology.targets
    return _layout(experiment, min(ranks, math.ceil(shards / topology.nodes)), 0)


def training_layout(experiment: Experiment, streaming: bool, rates: Rates) -> Layout:
    topology, gpus = experiment.config.topology, experiment.gpus
    targets, drafters, nodes = topology.targets, topology.drafters, topology.nodes
    rows = experiment.config.train.rows_per_step
    layout = partial(_layout, experiment)
    if not streaming:
        useful = max(1, min(gpus, math.ceil(rows / nodes)))
        return layout(0, useful if drafters == "auto" else drafters)
    if targets != "auto":
        drafters = max(1, gpus - targets) if drafters == "auto" else drafters
        return layout(targets, drafters)
    if drafters != "auto":
        return layout(max(1, gpus - drafters), drafters)
    splits = [layout(count, gpus - count) for count in range(1, gpus)]
    if not splits:
        return layout(1, 1)
    usual = min(splits, key=lambda split: abs(split.targets - gpus * 5 / 8))
    best = min(splits, key=lambda split: rates.step_seconds(split, rows))
    gain = rates.step_seconds(usual, rows) / rates.step_seconds(best, rows)
    return best if gain >= WORTH_DEPARTING else usual


def _layout(experiment: Experiment, targets: int, drafters: int) -> Layout:
    topology = experiment.config.topology
    spread = topology.nodes > 1 and bool(topology.node_command or "SLURM_JOB_ID" in os.environ)
    return Layout(targets, drafters, experiment.gpus, topology.nodes, one_machine=not spread)
