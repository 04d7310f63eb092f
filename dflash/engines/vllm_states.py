"""Capture through vLLM's hidden-state extraction.

A document is one request, and all its states come back in a file, of which the excerpts' are kept.
Engines have given wrong states without a word, so they are checked before they are stored.
"""

import fcntl
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_incrementing
from torch import Tensor

from dflash.drafter.spec import choose_taps
from dflash.engines.http import RequestFailure
from dflash.engines.interface import Request
from dflash.engines.vllm_launch import MODEL, Launch
from dflash.engines.vllm_replica import Replica
from dflash.errors import UserError
from dflash.planning.engines import EXTRACTED_TOKENS
from dflash.runtime.job import spool_prefix
from dflash.system.budget import Budget
from dflash.target.storing import Capturing, PendingStates, are_sound, wrong_states
from dflash.tokens.excerpts import Excerpt
from dflash.tokens.images import has_images
from dflash.tokens.sampling import Sampling
from dflash.tokens.sharing import readings
from dflash.tokens.states import encode_states

REQUESTS = 128  # in flight, so that the engine's next batch is always waiting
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
        self.in_flight = Budget(EXTRACTED_TOKENS)
        self.image_folders = experiment.paths.image_folders

    def states(self, excerpts: Sequence[Excerpt]) -> Tensor:
        found: dict[int, Tensor] = {}
        for one in self._submit(excerpts, lambda index, own: found.update({index: own.clone()})):
            one.result()
        return torch.cat([found[index] for index in range(len(excerpts))])

    def begin(self, excerpts: Sequence[Excerpt]) -> PendingStates:
        ends = np.cumsum(list(map(len, excerpts)))
        stored = np.empty((ends[-1], self.token_bytes), np.uint8)
        places = np.split(stored, ends[:-1])

        def fill(index: int, states: Tensor) -> None:
            places[index][:] = encode_states(states, len(self.taps), self.fp8).numpy()

        asked = self._submit(excerpts, fill)

        def fetch() -> np.ndarray:
            for one in asked:
                one.result()
            return stored

        return PendingStates(lambda: wait(asked), fetch)

    def close(self) -> None:
        self.pool.shutdown(wait=False, cancel_futures=True)

    def _submit(
        self, excerpts: Sequence[Excerpt], take: Callable[[int, Tensor], None]
    ) -> list[Future[None]]:
        """Ask for the excerpts' states, in the order that suits the prefix cache.

        `take` is given each one's index and its states, as [tokens, taps * hidden].
        """

        def read(group: list[int]) -> None:
            tokens = excerpts[group[-1]].tokens
            with self.in_flight.holding(len(tokens)):
                states = self._fetched(tokens.tolist())
                for index in group:
                    take(index, self._checked(states[excerpts[index].start : excerpts[index].end]))
            self.on_batch()

        return [self.pool.submit(read, group) for group in readings([e.tokens for e in excerpts])]

    def _fetched(self, tokens: list[int]) -> Tensor:
        """The states of all these tokens, as [tokens, taps, hidden]."""
        found = self._ask_until_answered(tokens)
        states, shape = found["hidden_states"], (len(tokens), len(self.taps), self.hidden_size)
        if has_images(tokens) and len(states) != len(tokens):
            raise UserError(
                f"vLLM made {len(states):,} tokens of a prompt with images, and the target's "
                f"processor here {len(tokens):,}. Set that processor's options in "
                "target.mm_processor_kwargs alone, and install the transformers that vLLM has."
            )
        if (states.shape, states.dtype) != (shape, self.dtype):
            raise wrong_states(
                "vLLM", f"{states.dtype} {list(states.shape)}, not {self.dtype} {[*shape]}"
            )
        sent = torch.tensor(tokens)
        if not torch.equal(found["token_ids"].long()[sent >= 0], sent[sent >= 0]):
            raise wrong_states("vLLM", "those of other tokens than were sent")
        return states

    def _checked(self, states: Tensor) -> Tensor:
        sound = are_sound(torch.maximum(states.amax(2), -states.amin(2))).tolist()
        if not all(sound):
            raise wrong_states(
                "vLLM", f"zero or not finite at layer {self.taps[sound.index(False)]}"
            )
        return states.flatten(1)

    def _ask_until_answered(self, tokens: list[int]) -> dict[str, Tensor]:
        # A write that fails, as on a full disk, shows only in vLLM's log.
        passing = RequestFailure, FileNotFoundError, SafetensorError
        retrying = Retrying(
            retry=retry_if_exception_type(passing),
            stop=stop_after_attempt(TRIES),
            wait=wait_incrementing(PAUSE_SECONDS, PAUSE_SECONDS),
            after=lambda _: self.replica.revive(),
            reraise=True,
        )
        try:
            return retrying(self._ask, tokens)
        except passing as cause:
            raise self.replica.failure(
                f"gave no states in {TRIES} tries ({cause}). Check that topology.spool_dir has room"
            ) from None

    def _ask(self, tokens: list[int]) -> dict[str, Tensor]:
        route, body = Request(tokens, 1, Sampling(), image_folders=self.image_folders).for_vllm()
        path = self.replica.server.ask(
            route,
            lambda answer: Path(answer.json()["kv_transfer_params"]["hidden_states_path"]),
            body | {"model": MODEL, "return_token_ids": False},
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
def extracting(launch: Launch) -> Iterator[Extractor]:
    """An extractor with a replica of its own, whose files pass through a folder in the spool."""
    home = launch.place.spool
    home.mkdir(0o700, parents=True, exist_ok=True)
    torch.set_num_threads(1)  # each document has a thread
    with (
        tempfile.TemporaryDirectory("", spool_prefix(), home, ignore_cleanup_errors=True) as folder,
        closing(Replica(launch, launch.for_states(Path(folder)))) as replica,
        closing(Extractor(replica)) as extractor,
    ):
        yield extractor
