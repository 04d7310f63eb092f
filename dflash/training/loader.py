"""Loading planned rows as batches on the device, prefetched by threads.

Only the source of the states differs between the modes: finished shards, or the spool. The threads
here never call compiled code.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dflash.corpus.states import States
from dflash.drafter.mask import Blocks
from dflash.drafter.recipe import SHORTLIST_SHARE, Phase
from dflash.drafter.spec import DrafterSpec, row_flops, state_bytes
from dflash.errors import Damaged
from dflash.runtime.spool import Spool
from dflash.tokens.packing import PackedRow
from dflash.tokens.shards import Document, Shard
from dflash.tokens.states import decode_states
from dflash.training.sampler import RowPlan

SMALL_ROW = 2**27  # bytes of states


@dataclass(frozen=True)
class Batch:
    """A micro-batch: one packed row, on the device."""

    row: PackedRow
    states: Tensor  # [1, row tokens, taps * hidden]
    blocks: Blocks
    flops: float


@dataclass(frozen=True)
class Collator:
    """A collator that packs documents, draws their anchors, and makes batches of a fixed shape."""

    spec: DrafterSpec
    row_tokens: int
    row_slots: int
    device: torch.device
    dtype: torch.dtype
    fp8_shards: bool = False

    @property
    def prefetch(self) -> int:
        """The number of rows that are read at a time, each by a thread, to wait on the device.

        Two threads read barely as fast as an H100 trains at 8B, and four too slowly for a small
        drafter's wide rows.
        """
        size = self.row_tokens * self.spec.context_width * self.dtype.itemsize
        return 8 if self.device.type == "cuda" and size <= SMALL_ROW else 4

    def batch(self, documents: Sequence[Document], phase: Phase, seed: Sequence[int]) -> Batch:
        row = PackedRow.of(documents, self.row_tokens)
        taps = len(self.spec.target_layer_ids)
        width = state_bytes(taps, self.spec.hidden_size, self.dtype.itemsize, self.fp8_shards)
        pinned = self.device.type == "cuda"
        staged = torch.empty(self.row_tokens, width, dtype=torch.uint8, pin_memory=pinned)
        if documents:
            parts = [document.states for document in documents if document.states is not None]
            np.concatenate(parts, out=staged.numpy()[: row.length])
        staged.numpy()[row.length :] = 0
        stored = staged.to(self.device, non_blocking=True)
        states = decode_states(stored, taps, self.fp8_shards, self.dtype)
        anchors = row.draw_anchors(self.row_slots // phase.block_size, seed)
        return self.anchored(row, states, anchors, phase)

    def blocks(self, row: PackedRow, anchors: np.ndarray, phase: Phase) -> Blocks:
        mask, vocabulary = self.spec.mask_token_id, self.spec.vocab_size
        size = max(self.row_tokens, int(vocabulary * SHORTLIST_SHARE) // 128 * 128)
        listed = row.shortlist(size, vocabulary) if phase.shortlist and size < vocabulary else ()
        return Blocks.at(anchors, row, phase.block_size, self.row_slots, mask, self.device, listed)

    def random(self, phase: Phase, length: int, prompt: int) -> Batch:
        """A row of random documents of `length` tokens, for warming up and for benchmarks."""
        tokens = np.random.default_rng(0).integers(self.spec.vocab_size, size=self.row_tokens)
        parts = [tokens[start : start + length] for start in range(0, self.row_tokens, length)]
        documents = [Document(part, np.arange(len(part)) >= prompt) for part in parts]
        row, width = PackedRow.of(documents, self.row_tokens), self.spec.context_width
        states = torch.randn(self.row_tokens, width, device=self.device, dtype=self.dtype)
        anchors = row.draw_anchors(self.row_slots // phase.block_size, (0,))
        return self.anchored(row, states, anchors, phase)

    def anchored(self, row: PackedRow, states: Tensor, anchors: np.ndarray, phase: Phase) -> Batch:
        blocks = self.blocks(row, anchors, phase)
        vocabulary = len(blocks.shortlist) or self.spec.vocab_size
        flops = row_flops(
            self.spec, row.length, row.positions[anchors].tolist(), blocks.size, vocabulary
        )
        return Batch(row, states[None], blocks, flops)


class Loader:
    def __init__(
        self,
        rows: Iterator[tuple[int, RowPlan]],  # this rank's, each with its number in the spool
        source: States | Spool,
        collator: Collator,
        waiting: Callable[[], AbstractContextManager],  # entered while a batch is awaited
    ) -> None:
        self.source, self.collator, self.waiting = source, collator, waiting
        self.stream = torch.cuda.Stream() if collator.device.type == "cuda" else None
        pool = ThreadPoolExecutor(collator.prefetch)
        self.upcoming = (pool.submit(self._load, number, row) for number, row in rows)
        self.queue = deque(itertools.islice(self.upcoming, collator.prefetch))

    def take(self, count: int) -> Iterator[Batch]:
        for _ in range(count):
            self.queue.extend(itertools.islice(self.upcoming, 1))
            with self.waiting():
                batch = self.queue.popleft().result()
            yield batch

    def _load(self, number: int, row: RowPlan) -> Batch:
        if isinstance(self.source, States):
            return self._collate([self.source[span] for span in row.excerpts], row)
        with self.source.take(number) as path:
            documents = list(Shard(path))
            if len(documents) != len(row.excerpts):
                raise Damaged(path, "it is not the planned row")
            return self._collate(documents, row)

    def _collate(self, documents: list[Document], row: RowPlan) -> Batch:
        if self.stream is None:
            return self.collator.batch(documents, row.phase, row.seed)
        with torch.cuda.stream(self.stream):
            batch = self.collator.batch(documents, row.phase, row.seed)
        self.stream.synchronize()
        for tensor in (batch.states, *vars(batch.blocks).values()):
            tensor.record_stream(torch.cuda.default_stream())
        return batch
