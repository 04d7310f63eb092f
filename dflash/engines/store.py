"""The stored text and states of an experiment: opening them, and capturing what is missing."""

import logging
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from dflash.data.shards import Corpus, Shard, Shards, shard_path
from dflash.errors import Damaged, UserError
from dflash.planning.experiment import Experiment
from dflash.planning.topology import target_layout
from dflash.runtime.supervisor import compiled_after_warmup, launch, throughput
from dflash.system.files import read_json, write_json

log = logging.getLogger(__name__)

SHARD_BYTES = 400 * 2**20
SHARD_DOCUMENTS = 256
USABLE_DISK = 0.9  # checkpoints and exports need the rest


def open_corpus(experiment: Experiment) -> Corpus:
    return Corpus(experiment.folder("generate"), experiment.record("generate")["shards"])


def open_states(experiment: Experiment) -> Shards:
    folder = experiment.folder("capture")
    starts = read_json(folder / "plan.json")["starts"]
    return Shards([shard_path(folder, number) for number in range(len(starts))], starts)


def write_plan(experiment: Experiment) -> None:
    """Divide the corpus into shards. Shards of another corpus, from before `-R generate`, go."""
    folder, digest = experiment.folder("capture"), experiment.record("generate")["digest"]
    if (folder / "plan.json").exists() and read_json(folder / "plan.json")["digest"] == digest:
        return
    for stale in folder.glob("shard-*"):
        stale.unlink()
    starts, size = [0], 0
    for index, length in enumerate(open_corpus(experiment).lengths.tolist()):
        if size >= SHARD_BYTES or index - starts[-1] == SHARD_DOCUMENTS:
            starts.append(index)
            size = 0
        size += length * experiment.token_bytes
    write_json(folder / "plan.json", {"version": 1, "digest": digest, "starts": starts})


def missing_shards(experiment: Experiment, thorough: bool = False) -> dict[int, int]:
    """The number and tokens of each shard to capture. `thorough` reads every byte of the others."""
    states, missing = open_states(experiment), {}
    sizes = np.add.reduceat(open_corpus(experiment).lengths, states.starts).tolist()
    for number, path in enumerate(states.paths):
        if not path.exists() or not _is_whole(path, thorough):
            missing[number] = sizes[number]
    return missing


def lack_of_space(experiment: Experiment, needed: int) -> str | None:
    """What to tell the user if so many bytes of states would not fit the disk."""
    free = shutil.disk_usage(experiment.results).free
    if needed <= USABLE_DISK * free:
        return None
    return (
        f"The hidden states need {needed / 2**30:,.1f} GiB, and the disk has {free / 2**30:,.1f} "
        "GiB free. Free some space, or set `topology: {mode: streaming}`, which stores none."
    )


def foreseen_lack_of_space(
    experiment: Experiment, token_bytes: int, prepared: dict[str, Any] | None = None
) -> str | None:
    """The same before the replies are written, from a low estimate, if there is no way round."""
    data = experiment.config.data
    if experiment.config.topology.mode != "cached" or experiment.folder("capture").exists():
        return None
    tokens, replies = 0, data.self_prompts
    if prepared:
        tokens = prepared["tokens"]
        replies += prepared["documents"] if data.replies == "generate" else 0
    tokens += replies * min(data.max_new_tokens, data.max_length) // 4
    return lack_of_space(experiment, tokens * token_bytes)


def capture_shards(experiment: Experiment, missing: dict[int, int]) -> dict[str, Any]:
    """Capture these shards, if there are any, and give the speed."""
    if not missing:
        return {}
    tokens, layout = sum(missing.values()), target_layout(experiment, len(missing))
    if problem := lack_of_space(experiment, tokens * experiment.token_bytes):
        raise UserError(problem)
    modules, bar = {"target": "dflash.engines.builtin_ranks:capture"}, ("capture", tokens, "token")
    ranks = launch(experiment, layout, modules, {"shards": list(missing)}, bar)
    compiled = compiled_after_warmup(ranks, experiment.record("warmup")["graphs"])
    return throughput(layout, ranks) | {"compile": compiled}


def _is_whole(path: Path, thorough: bool) -> bool:
    try:
        shard = Shard(path)
        if thorough:
            list(shard)
    except Damaged as error:
        log.warning("%s It will be captured again.", error)
        path.unlink()
        return False
    return True
