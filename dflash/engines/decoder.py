"""Batched decoding. Plain decoding is speculative decoding with a block of one.

Drafts are greedy. The target chooses its own token at every slot, and a draft stands as long as it
equals that choice. Every committed token is thus the target's, greedy or sampled; for such drafts
this is the same as rejection sampling.
"""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dflash.data.packing import pad, token_budget
from dflash.drafter.model import Drafter
from dflash.engines.interface import Reply, Request
from dflash.system.device import can_capture_cuda_graph, capture_cuda_graph, free_bytes, synchronize
from dflash.target.kv_cache import Cache, Groups, Prefill, Rule
from dflash.target.model import Target

MAX_ROWS = {"cpu": 256, "cuda": 4096}  # larger batches are no faster
GROUP_ROWS = 32  # on a CPU, so many rows share a cache that is only as long as they need
LEAST_PREFIX = 4  # tokens; a shorter one is not worth a pass of its own
# Finished rows leave the batch when only this share is still going. A GPU must then record anew.
SHRINK_AT = {"cpu": 0.96, "cuda": 0.8}

Caches = tuple[Cache, Cache]  # the target's and the drafter's, for a group of rows


@dataclass
class Rows:
    """The sequences being decoded. A step changes these tensors in place."""

    index: Tensor  # [rows] which request
    anchor: Tensor  # [rows] position of the last committed token
    limit: Tensor  # [rows] last position that may be written
    tokens: Tensor  # [rows, length]
    draws: Tensor  # [rows, length] the uniform number that samples the token after a position
    commits: Tensor  # [rows, length] tokens committed by the check that started at a position

    def take(self, which: Tensor | slice) -> "Rows":
        return Rows(*(tensor[which] for tensor in vars(self).values()))

    def split(self, groups: list[Caches]) -> Iterator[tuple["Rows", Caches]]:
        first = 0
        for caches in groups:
            yield self.take(slice(first, first := first + caches[0].rows)), caches


@dataclass
class Proposer:
    drafter: Drafter
    target: Target
    drafts: int | None = None  # if fewer than the drafter was trained for

    @property
    def block_size(self) -> int:
        return self.drafts + 1 if self.drafts else self.drafter.spec.block_size

    def remember(self, tapped: list[Tensor], positions: Tensor, cache: Prefill | Groups) -> None:
        context = self.drafter.context(torch.cat(tapped, -1))
        rope = self.drafter.rope(positions)
        for index, layer in enumerate(self.drafter.layers):
            k, v = layer.self_attn.context_kv(context, rope)
            cache.store(index, k.transpose(1, 2), v.transpose(1, 2))

    def propose(self, anchors: Tensor, cache: Groups) -> Tensor:
        """From anchors [rows, 1] to whole blocks [rows, block]: each anchor, then its drafts."""
        spec = self.drafter.spec
        tokens = F.pad(anchors, (0, self.block_size - 1), value=spec.mask_token_id)
        x = self.target.tables.embedding[tokens] * spec.input_embedding_scale
        rope = self.drafter.rope(cache.positions)
        places = torch.arange(self.block_size, device=x.device) if spec.dflash2 else None
        for index, reach in enumerate(spec.reaches):
            attend = partial(
                cache.attend, index, rule=Rule(window=reach.window, causal=reach.causal)
            )
            x = self.drafter.layers[index](x, None, rope, attend, places)
        drafts = self.drafter.choose(self.drafter.norm(x[:, 1:]), self.target.head, anchors[:, 0])
        return torch.cat([anchors, drafts], 1)


@dataclass
class Engine:
    target: Target
    stop_tokens: Collection[int]
    temperature: float = 0.0
    proposer: Proposer | None = None
    on_step: Callable[[int], None] = lambda rows: None  # told how many rows took the step
    on_tokens: Callable[[list[int]], None] | None = None  # shown the first row as it grows
    step_seconds: float = field(default=0.0, init=False)  # all time in steps, without prefill

    def __post_init__(self) -> None:
        self.device = self.target.device
        self.block = self.proposer.block_size if self.proposer else 1
        self.is_stop = torch.zeros(len(self.target.tables.head), dtype=torch.bool)
        self.is_stop[list(self.stop_tokens)] = True
        self.is_stop = self.is_stop.to(self.device)
        self.recorded = self.device.type == "cuda" and self._can_record()

    def decode(self, requests: Sequence[Request]) -> list[Reply]:
        """Answer the requests, in batches of similar length that fit the device."""
        order = sorted(range(len(requests)), key=lambda i: -len(requests[i].prompt))
        new_tokens = max((request.max_new_tokens for request in requests), default=0)
        replies: dict[int, Reply] = {}
        while order:
            fit = self.rows_that_fit(len(requests[order[0]].prompt) + new_tokens)
            size = -(-len(order) // -(-len(order) // fit))  # equal batches
            batch, order = order[:size], order[size:]
            for index, reply in self._decode_batch([requests[i] for i in batch]):
                replies[batch[index]] = reply
        return [replies[i] for i in range(len(requests))]

    def rows_that_fit(self, length: int) -> int:
        cache = self.target.cache_bytes(length + self.block)
        logits = self.block * len(self.is_stop) * (12 if self.temperature else 4)
        most = MAX_ROWS[self.device.type] // max(1, self.block // 4)
        return max(1, min(most, free_bytes(self.device) // 2 // (cache + logits)))

    @torch.inference_mode()
    def _decode_batch(self, requests: list[Request]) -> Iterator[tuple[int, Reply]]:
        rows = self._new_rows(requests)
        groups = self._new_groups(rows)
        prefix = self._read_prefix(rows)
        for part, caches in rows.split(groups):
            self._prefill(part, caches, prefix)
        while True:
            finished = self._finished(rows)
            yield from _replies(rows.take(finished), requests)
            if finished.all():
                return
            rows, groups = _shrink(rows, groups, finished)
            step: Callable[[], None] = partial(self._step, rows, groups)
            if self.recorded:
                step = capture_cuda_graph(step)
            least = SHRINK_AT[self.device.type] * len(rows.index)
            synchronize(self.device)
            start = time.perf_counter()
            while (going := int((~self._finished(rows)).sum())) > least:
                step()
                self.on_step(going)
                if self.on_tokens:
                    self.on_tokens(rows.tokens[0, : rows.anchor[0] + 1].tolist())
            self.step_seconds += time.perf_counter() - start

    def _step(self, rows: Rows, groups: list[Caches]) -> None:
        """Check one block in each row, and commit what stands."""
        self._reserve(rows, groups)
        anchor = rows.anchor[:, None]
        positions = anchor + torch.arange(self.block, device=self.device)
        block = rows.tokens.gather(1, anchor)
        target_cache, drafter_cache = (
            Groups([g[side] for g in groups], positions) for side in (0, 1)
        )
        if self.proposer:
            block = self.proposer.propose(block, drafter_cache)
        hidden, tapped = self.target.forward(block, positions, target_cache)
        if self.proposer:
            self.proposer.remember(tapped, positions, drafter_cache)
        chosen = self._choose(hidden, rows.draws.gather(1, positions))
        stands = (block[:, 1:] == chosen[:, :-1]) & ~self.is_stop[chosen[:, :-1]]
        count = (stands.cumprod(1).sum(1) + 1).minimum(rows.limit - rows.anchor)
        count *= ~self._finished(rows)
        rows.tokens.scatter_(1, positions + 1, chosen)
        rows.commits.scatter_(1, anchor, count[:, None])
        rows.anchor += count
        target_cache.commit(count)

    def _read_prefix(self, rows: Rows) -> Caches | None:
        """Read once what all the prompts begin with, such as a system prompt."""
        if self.device.type == "cuda" or len(rows.index) == 1 or self.target.rope_varies:
            return None
        tokens = rows.tokens[:, : rows.anchor.min()]  # each row keeps a token of its own to read
        length = (tokens == tokens[0]).all(0).cumprod(0).sum(0, keepdim=True)
        if length < LEAST_PREFIX:
            return None
        prefix = Cache(1, int(length)), Cache(1, int(length))
        self._read(tokens[:1, :length], 0, *(Prefill(cache, 0, length) for cache in prefix))
        return prefix

    def _prefill(self, rows: Rows, caches: Caches, prefix: Caches | None) -> None:
        """Read the rest of the prompts, longest first, and commit each one's first token."""
        start = prefix[0].length if prefix else 0
        first, lengths = 0, (rows.anchor + 1 - start).tolist()
        while first < len(lengths):
            width = lengths[first]
            count = max(1, token_budget(self.device) // (start + width))
            part = rows.take(slice(first, first + count))
            mixers = (
                Prefill(cache, first, part.anchor + 1 - start, earlier)
                for cache, earlier in zip(caches, prefix or (None, None), strict=True)
            )
            hidden = self._read(part.tokens[:, start : start + width], start, *mixers)
            anchor = part.anchor[:, None]
            last = hidden.take_along_dim(anchor[:, :, None] - start, 1)
            part.tokens.scatter_(1, anchor + 1, self._choose(last, part.draws.gather(1, anchor)))
            part.anchor += 1
            first += len(anchor)
            self.on_step(len(anchor))

    def _read(self, tokens: Tensor, start: int, target: Prefill, drafter: Prefill) -> Tensor:
        positions = torch.arange(start, start + tokens.shape[1], device=self.device)[None]
        hidden, tapped = self.target.forward(tokens, positions, target)
        if self.proposer:
            self.proposer.remember(tapped, positions, drafter)
        return hidden

    def _choose(self, hidden: Tensor, draws: Tensor) -> Tensor:
        logits = self.target.logits(hidden)
        if not self.temperature:
            return logits.max(-1).indices  # on a CPU, three times as fast as argmax
        mass = logits.float().div_(self.temperature).softmax(-1).cumsum_(-1)
        chosen = torch.searchsorted(mass, draws[..., None] * mass[..., -1:], right=True)
        return chosen[..., 0].clamp_(max=mass.shape[-1] - 1)

    def _finished(self, rows: Rows) -> Tensor:
        last = rows.tokens.gather(1, rows.anchor[:, None])[:, 0]
        return self.is_stop[last] | (rows.anchor >= rows.limit)

    def _new_rows(self, requests: list[Request]) -> Rows:
        ends = np.array([len(request.prompt) - 1 for request in requests])
        limits = ends + [request.max_new_tokens for request in requests]
        length = -(-(int(limits.max()) + self.block + 1) // 16) * 16  # kernels like multiples of 16
        tokens = pad([request.prompt for request in requests], length)
        draws = np.zeros(tokens.shape, np.float32)
        if self.temperature:
            for row, end, request in zip(draws, ends, requests, strict=True):
                row[end:] = np.random.default_rng(request.seed).random(length - end, np.float32)
        arrays = np.arange(len(requests)), ends, limits, tokens, draws, np.zeros_like(tokens)
        return Rows(*(torch.from_numpy(array).to(self.device) for array in arrays))

    def _new_groups(self, rows: Rows) -> list[Caches]:
        count, length = rows.tokens.shape
        if self.device.type == "cuda":  # a recorded step needs its buffers to stay
            return [(Cache(count, length), Cache(count, length))]
        sizes = [len(part) for part in rows.index.split(GROUP_ROWS)]
        groups = [(Cache(size, 0, length), Cache(size, 0, length)) for size in sizes]
        self._reserve(rows, groups)
        return groups

    def _reserve(self, rows: Rows, groups: list[Caches]) -> None:
        for part, caches in rows.split(groups) if self.device.type == "cpu" else ():
            for cache in caches:
                cache.reserve(int(part.anchor.max()) + self.block)

    @torch.inference_mode()
    def _can_record(self) -> bool:
        rows = self._new_rows([Request([0], 1)])
        return can_capture_cuda_graph(partial(self._step, rows, self._new_groups(rows)))


def _shrink(rows: Rows, groups: list[Caches], finished: Tensor) -> tuple[Rows, list[Caches]]:
    """In each group, move the last unfinished rows into the places of finished ones, and cut it."""
    kept, first = [], 0
    for part, caches in list(rows.split(groups)):
        ended = finished[first : first + len(part.index)]
        going = int((~ended).sum())
        holes, movers = ended[:going].nonzero()[:, 0], (~ended[going:]).nonzero()[:, 0] + going
        for tensor in [*vars(part).values(), *caches[0].tensors(), *caches[1].tensors()]:
            tensor[holes] = tensor[movers]
        caches[0].rows = caches[1].rows = going
        kept.append(torch.arange(first, first + going, device=finished.device))
        first += len(ended)
    return rows.take(torch.cat(kept)), [caches for caches in groups if caches[0].rows]


def _replies(rows: Rows, requests: list[Request]) -> Iterator[tuple[int, Reply]]:
    columns = (t.cpu().numpy() for t in (rows.index, rows.anchor, rows.tokens, rows.commits))
    for index, anchor, tokens, commits in zip(*columns, strict=True):
        written = tokens[len(requests[index].prompt) : anchor + 1]
        yield index, Reply(written.tolist(), commits[commits > 0].tolist())
