"""Capture through vLLM's hidden-state extraction.

A document is one request, and its states come back in a file. Engines have given wrong states
without a word, so each document's are checked before they are stored.
"""

import fcntl
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from dflash.drafter.spec import choose_taps
from dflash.engines.http import RequestFailure
from dflash.engines.vllm_launch import MODEL, Launch
from dflash.engines.vllm_replica import Replica
from dflash.errors import UserError
from dflash.runtime.job import spool_prefix
from dflash.target.storing import Capturing, PendingStates, are_sound
from dflash.tokens.shards import Document
from dflash.tokens.states import encode_states

REQUESTS = 128  # in flight, so that the engine's next batch is always waiting
LEAST_COSINE = 0.97  # rounding can send a token to another expert
TIE = 1e-4
TRIES, PAUSE_SECONDS = 5, 1.0


class Extractor(Capturing):
    writers = 8  # a shard is in flight from its first request until it is written

    def __init__(self, replica: Replica) -> None:
        experiment = replica.launch.experiment
        self.dtype, shape = getattr(torch, experiment.dtype), experiment.target_shape
        super().__init__(self.dtype, experiment.config.capture.fp8)
        self.replica, self.token_bytes = replica, experiment.token_bytes
        self.taps = choose_taps(experiment.config.drafter, shape.layers)
        self.hidden_size, self.pool = shape.hidden_size, ThreadPoolExecutor(REQUESTS)

    def states(self, documents: Sequence[Document]) -> Tensor:
        return torch.cat(list(self.pool.map(self._checked, documents)))

    def begin(self, documents: Sequence[Document]) -> PendingStates:
        ends = np.cumsum([len(document.tokens) for document in documents])
        stored = np.empty((ends[-1], self.token_bytes), np.uint8)

        def fill(document: Document, place: np.ndarray) -> None:
            place[:] = encode_states(self._checked(document), len(self.taps), self.fp8).numpy()
            self.on_batch()

        places = zip(documents, np.split(stored, ends[:-1]), strict=True)
        asked = [self.pool.submit(fill, *pair) for pair in places]

        def fetch() -> np.ndarray:
            for one in asked:
                one.result()
            return stored

        return PendingStates(lambda: wait(asked), fetch)

    def close(self) -> None:
        self.pool.shutdown(wait=False, cancel_futures=True)

    def _checked(self, document: Document) -> Tensor:
        """[tokens, taps * hidden]"""
        tokens = document.tokens.tolist()
        found = self._ask_until_answered(tokens)
        states, shape = found["hidden_states"], (len(tokens), len(self.taps), self.hidden_size)
        if (states.shape, states.dtype) != (shape, self.dtype):
            raise wrong_states(f"{states.dtype} {list(states.shape)}, not {self.dtype} {[*shape]}")
        if found["token_ids"].tolist() != tokens:
            raise wrong_states("those of other tokens than were sent")
        sound = are_sound(torch.maximum(states.amax(2), -states.amin(2))).tolist()
        if not all(sound):
            raise wrong_states(f"zero or not finite at layer {self.taps[sound.index(False)]}")
        return states.flatten(1)

    def _ask_until_answered(self, tokens: list[int]) -> dict[str, Tensor]:
        for tries in range(TRIES):
            time.sleep(PAUSE_SECONDS * tries)
            try:
                return self._ask(tokens)
            except (RequestFailure, FileNotFoundError, SafetensorError) as error:
                cause = error  # a write that fails, as on a full disk, is only in vLLM's log
                self.replica.revive()
        raise self.replica.failure(
            f"gave no states in {TRIES} tries ({cause}). Check that topology.spool_dir has room"
        )

    def _ask(self, tokens: list[int]) -> dict[str, Tensor]:
        body = {"model": MODEL, "prompt": tokens, "max_tokens": 1, "temperature": 0.0}
        path = self.replica.client.ask(
            "/v1/completions",
            lambda answer: Path(answer.json()["kv_transfer_params"]["hidden_states_path"]),
            body,
        )
        lock = path.with_name(f"{path.name}.lock")
        try:
            with lock.open() as file:  # the answer comes before the file is written
                fcntl.flock(file, fcntl.LOCK_SH)
            return load_file(path)
        finally:
            path.unlink(missing_ok=True)
            lock.unlink(missing_ok=True)


@contextmanager
def extracting(
    launch: Launch, home: Path, stage: str, tick: Callable[[], None] = lambda: None
) -> Iterator[Extractor]:
    """With a replica of its own. The files pass through a folder in `home`."""
    home.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory("", spool_prefix(), home, ignore_cleanup_errors=True) as folder,
        closing(Replica(launch, launch.for_states(Path(folder)), stage, tick)) as replica,
        closing(Extractor(replica)) as extractor,
    ):
        yield extractor


def check_states(cosines: Tensor, taps: Sequence[int]) -> float:
    """From `state_cosines`. Neighbouring layers are alike, so each tap must be nearest its own."""
    for tap, own in zip(taps, cosines, strict=True):
        if own[tap] < own.max() - TIE:
            raise wrong_states(f"nearer to layer {int(own.argmax())}'s than to layer {tap}'s")
        if not own[tap] >= LEAST_COSINE:
            raise wrong_states(f"unlike transformers' at layer {tap} (cosine {own[tap]:.3f})")
    return float(cosines[range(len(taps)), taps].min())


def wrong_states(fault: str) -> UserError:
    return UserError(
        f"vLLM's hidden states are {fault}, so they were not stored. Check engines.vllm.args and "
        "the target's files, name another vLLM in engines.vllm.command, or set "
        "`capture: {engine: builtin}`."
    )
