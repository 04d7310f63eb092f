"""Capture: the target's tapped hidden states for whole conversations."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from dflash.data.shards import Document, shard_path, write_shard
from dflash.drafter.spec import choose_taps
from dflash.errors import UserError
from dflash.runtime.device import open_device
from dflash.runtime.rank import Rank
from dflash.target import store
from dflash.target.model import Target
from dflash.target.padding import pad, token_budget


def work(rank: Rank) -> dict[str, Any]:
    """Write this rank's share of the missing shards, each while the next is being computed."""
    experiment = rank.job.experiment
    target, corpus = load_target(rank), store.open_corpus(experiment)
    bounds = [*store.open_states(experiment).starts, len(corpus.lengths)]
    start, tokens = time.perf_counter(), 0
    writing: Future | None = None
    with ThreadPoolExecutor(1) as writer:
        for number in rank.job.details["shards"][rank.index :: rank.peers]:
            documents = [corpus[index] for index in range(*bounds[number : number + 2])]
            states = capture(target, documents, rank.tick)
            if writing:
                writing.result()
            path = shard_path(experiment.folder("capture"), number)
            writing = writer.submit(write_shard, path, documents, states, experiment.dtype)
            tokens += len(states)
            rank.report(tokens)
        if writing:
            writing.result()
    return {"tokens": tokens, "seconds": time.perf_counter() - start}


def load_target(rank: Rank) -> Target:
    experiment = rank.job.experiment
    device = open_device(rank.job.layout.gpus > 0, rank.threads)
    taps = choose_taps(experiment.config.drafter, experiment.target_shape.layers)
    return Target.load(experiment.target_folder, device, getattr(torch, experiment.dtype), taps)


@torch.inference_mode()
def capture(
    target: Target, documents: Sequence[Document], on_batch: Callable[[], None] = lambda: None
) -> np.ndarray:
    """The documents' states end to end, as bytes: uint8 [tokens, bytes]."""
    lengths = [len(document.tokens) for document in documents]
    order = sorted(range(len(documents)), key=lambda index: -lengths[index])
    found = {}
    while order:  # in batches of similar length, so that little is padding
        width = lengths[order[0]]
        size = max(1, token_budget(target.device) // width)
        batch, order = order[:size], order[size:]
        tokens = torch.from_numpy(pad([documents[index].tokens for index in batch], width))
        for index, row in zip(batch, target.states(tokens.to(target.device)), strict=True):
            found[index] = row[: lengths[index]]
        on_batch()
    states = torch.cat([found[index] for index in range(len(documents))])
    check_states(states, target)
    host = (
        torch.empty(states.shape, dtype=states.dtype, pin_memory=True) if states.is_cuda else None
    )
    return (states if host is None else host.copy_(states)).view(torch.uint8).numpy()


def check_states(states: torch.Tensor, target: Target) -> None:
    """A drafter would train on zeros or NaNs without complaint, and learn nothing from them."""
    by_tap = states.unflatten(1, (len(target.taps), -1))
    peaks = torch.maximum(by_tap.amax(2), -by_tap.amin(2))  # [tokens, taps]
    # A single zero state is real: a padding token's embedding may be zero, and stay so.
    sound = peaks.isfinite().all(0) & ((peaks > 0).float().mean(0) > 0.5)
    for layer, good in zip(target.taps, sound.tolist(), strict=True):
        if not good:
            raise UserError(
                f"The output of the target's layer {layer} is zero or not finite, so it was not "
                "stored. Check that the target's files are whole, or set `dtype: float32`."
            )
