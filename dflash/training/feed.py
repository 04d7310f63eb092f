"""A drafter rank's rows, read and copied to the device ahead of their use.

Only the source of the states differs between the modes: finished shards, or the spool. The threads
here never call compiled code.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from dflash.data.shards import Document, Shard, Shards
from dflash.errors import Damaged
from dflash.runtime.rank import Rank
from dflash.runtime.spool import Spool
from dflash.training.batches import Batch, Batcher
from dflash.training.plan import Row, node_rows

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
