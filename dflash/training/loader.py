"""A packed row on its device, ready for the drafter."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dflash.data.packing import Text
from dflash.data.shards import Document, Shard, Shards
from dflash.data.states import decode
from dflash.drafter.mask import Blocks
from dflash.drafter.recipe import Shape
from dflash.drafter.spec import DrafterSpec, row_flops, state_bytes
from dflash.errors import Damaged
from dflash.runtime.rank import Rank
from dflash.runtime.spool import Spool
from dflash.training.sampler import Row, node_rows

SHORTLIST_SHARE = 1 / 8  # of the vocabulary, if that has room for a row of distinct tokens


@dataclass(frozen=True)
class Batch:
    text: Text
    states: Tensor  # [1, row tokens, taps * hidden]
    blocks: Blocks
    flops: float


@dataclass(frozen=True)
class Batcher:
    """Makes batches of one fixed shape."""

    spec: DrafterSpec
    row_tokens: int
    row_slots: int
    device: torch.device
    dtype: torch.dtype
    fp8_shards: bool = False

    def batch(self, documents: Sequence[Document], shape: Shape, seed: Sequence[int]) -> Batch:
        text = Text.of(documents, self.row_tokens)
        taps = len(self.spec.target_layer_ids)
        width = state_bytes(taps, self.spec.hidden_size, self.dtype.itemsize, self.fp8_shards)
        pinned = self.device.type == "cuda"
        staged = torch.empty(self.row_tokens, width, dtype=torch.uint8, pin_memory=pinned)
        if documents:
            parts = [document.states for document in documents if document.states is not None]
            np.concatenate(parts, out=staged.numpy()[: text.length])
        staged.numpy()[text.length :] = 0
        stored = staged.to(self.device, non_blocking=True)
        states = decode(stored, taps, self.fp8_shards, self.dtype)
        anchors = text.draw_anchors(self.row_slots // shape.block_size, seed)
        return self.anchored(text, states, anchors, shape)

    def blocks(self, text: Text, anchors: np.ndarray, shape: Shape) -> Blocks:
        mask, vocabulary = self.spec.mask_token_id, self.spec.vocab_size
        size = max(self.row_tokens, int(vocabulary * SHORTLIST_SHARE) // 128 * 128)
        listed = text.shortlist(size, vocabulary) if shape.shortlist and size < vocabulary else ()
        return Blocks.at(anchors, text, shape.block_size, self.row_slots, mask, self.device, listed)

    def random(self, shape: Shape, length: int, prompt: int) -> Batch:
        """A row of random documents of `length` tokens, for warming up and for benchmarks."""
        tokens = np.random.default_rng(0).integers(self.spec.vocab_size, size=self.row_tokens)
        parts = [tokens[start : start + length] for start in range(0, self.row_tokens, length)]
        documents = [Document(part, np.arange(len(part)) >= prompt) for part in parts]
        text, width = Text.of(documents, self.row_tokens), self.spec.context_width
        states = torch.randn(self.row_tokens, width, device=self.device, dtype=self.dtype)
        anchors = text.draw_anchors(self.row_slots // shape.block_size, (0,))
        return self.anchored(text, states, anchors, shape)

    def anchored(self, text: Text, states: Tensor, anchors: np.ndarray, shape: Shape) -> Batch:
        blocks = self.blocks(text, anchors, shape)
        vocabulary = len(blocks.shortlist) or self.spec.vocab_size
        flops = row_flops(self.spec, text.length, text.positions[anchors], blocks.size, vocabulary)
        return Batch(text, states[None], blocks, flops)


THREADS, AHEAD = 4, 4  # two threads read barely as fast as an H100 trains


class Feed:
    def __init__(
        self, rank: Rank, groups: Iterable[list[Row]], source: Shards | Spool, batcher: Batcher
    ) -> None:
        self.rank, self.source, self.batcher = rank, source, batcher
        self.stream = torch.cuda.Stream() if batcher.device.type == "cuda" else None
        pool = ThreadPoolExecutor(THREADS)
        self.upcoming = (
            pool.submit(self._load, number, row)
            for number, owner, row in node_rows(groups, rank.node, rank.job.layout)
            if owner == rank.index
        )
        self.queue = deque(itertools.islice(self.upcoming, AHEAD))

    def share(self, group_size: int) -> int:
        """How many rows of a group are this rank's."""
        return len(range(self.rank.index, group_size, self.rank.peers))

    def take(self, group_size: int) -> Iterator[Batch]:
        """This rank's rows of the plan's next group."""
        for _ in range(self.share(group_size)):
            self.queue.extend(itertools.islice(self.upcoming, 1))
            with self.rank.waiting():
                batch = self.queue.popleft().result()
            yield batch

    def _load(self, number: int, row: Row) -> Batch:
        if isinstance(self.source, Shards):
            return self._batch([self.source[index] for index in row.documents], row)
        with self.source.take(number) as path:
            documents = list(Shard(path))
            if len(documents) != len(row.documents):
                raise Damaged(path, "it is not the planned row")
            return self._batch(documents, row)

    def _batch(self, documents: list[Document], row: Row) -> Batch:
        if self.stream is None:
            return self.batcher.batch(documents, row.shape, row.seed)
        with torch.cuda.stream(self.stream):
            batch = self.batcher.batch(documents, row.shape, row.seed)
        self.stream.synchronize()
        for tensor in (batch.states, *vars(batch.blocks).values()):
            tensor.record_stream(torch.cuda.default_stream())
        return batch
