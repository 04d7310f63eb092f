"""Figures for a stage's record, summed over its ranks."""

import logging
from typing import Any

from dflash.runtime.job import Status
from dflash.runtime.topology import Layout

log = logging.getLogger(__name__)


def throughput(layout: Layout, ranks: list[Status]) -> dict[str, Any]:
    """From ranks that each give their `tokens` and `seconds`."""
    tokens, seconds = ([rank.result[key] for rank in ranks] for key in ("tokens", "seconds"))
    return {"tokens_per_s": sum(tokens) / max(seconds), "topology": str(layout)}


def sides(ranks: list[Status]) -> dict[str, dict[str, float]]:
    """The mean busy and waiting time of a rank on each side, since the last start."""
    times = {}
    for role in dict.fromkeys(rank.role for rank in ranks):
        side = [rank for rank in ranks if rank.role == role]
        times[role] = {
            "ranks": len(side),
            "busy_seconds": sum(rank.busy_seconds for rank in side) / len(side),
            "waiting_seconds": sum(rank.waiting_seconds for rank in side) / len(side),
        }
    return times


def compiled_after_warmup(ranks: list[Status], warm_graphs: dict[str, int]) -> dict[str, int]:
    """`warm_graphs` is how many graphs warmup traced for each role."""
    totals = {"cache_hits": 0, "cache_misses": 0, "recompiles": 0}
    for rank in ranks:
        if counts := rank.result.get("compile"):
            totals["cache_hits"] += counts["cache_hits"]
            totals["cache_misses"] += counts["cache_misses"]
            totals["recompiles"] += max(0, counts["graphs"] - warm_graphs[rank.role])
    if totals["cache_misses"] or totals["recompiles"]:
        log.warning("Ranks compiled after warmup (%s). `-R warmup` fills the cache anew.", totals)
    return totals
