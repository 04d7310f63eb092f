"""Batched speculative decoding: draft a block, verify it with the target, commit what it accepts.

The accept rule: the target chooses its own token after every slot, greedily or by sampling, and
drafts are accepted up to the first that differs from that choice. The target's choice there is
committed too, as the bonus token. So every committed token is the target's own; for greedy drafts
this is the same as rejection sampling. Plain decoding is the case of a block of one.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dflash.drafter.model import Drafter
from dflash.engines.interface import Reply, Request
from dflash.system.device import can_capture_cuda_graph, capture_cuda_graph, free_bytes, synchronize
from dflash.target.kv_cache import AttentionOptions, GroupedDecodeStep, KVCache, Prefill
from dflash.target.model import Target
from dflash.target.sampling import sampling_mass, sampling_settings
from dflash.tokens.packing import pad, token_budget
from dflash.tokens.sampling import Sampling

MAX_BATCH = {"cpu": 256, "cuda": 4096}  # larger batches are no faster
GROUP_SIZE = 32  # on a CPU, so many sequences share a KV cache that is only as long as they need
PADDED_UP_TO = 1024  # tokens; a longer request shares a batch only with those of half its length
LEAST_PREFIX = 4  # tokens; a shorter one is not worth a pass of its own
# Finished sequences leave the batch when only this share is still going: a new CUDA graph is dear.
SHRINK_AT = {"cpu": 0.96, "cuda": 0.8}

Caches = tuple[KVCache, KVCache]  # the target's and the drafter's, for a group of sequences


@dataclass
class Sequences:
    """The sequences being decoded. A step changes these tensors in place."""

    index: Tensor  # [batch] which request
    anchor: Tensor  # [batch] position of the last committed token
    limit: Tensor  # [batch] last position that may be written
    tokens: Tensor  # [batch, length]
    draws: Tensor  # [batch, length] the uniform number that samples the token after a position
    settings: Tensor  # [batch, 3] of sampling
    commits: (
        Tensor  # [batch, length] tokens committed by the verify step that started at a position
    )

    def take(self, which: Tensor | slice) -> "Sequences":
        return Sequences(*(tensor[which] for tensor in vars(self).values()))

    def split(self, groups: list[Caches]) -> Iterator[tuple["Sequences", Caches]]:
        first = 0
        for caches in groups:
            yield self.take(slice(first, first := first + caches[0].batch_size)), caches


@dataclass
class Proposer:
    """The drafter in decoding. Its KV cache holds the context: what the target has read."""

    drafter: Drafter
    target: Target
    drafts: int | None = None  # if fewer than the drafter was trained for

    @property
    def block_size(self) -> int:
        return self.drafts + 1 if self.drafts else self.drafter.spec.block_size

    def cache_context(
        self, tapped: list[Tensor], positions: Tensor, cache: Prefill | GroupedDecodeStep
    ) -> None:
        context = self.drafter.context(torch.cat(tapped, -1))
        rope = self.drafter.rope(positions)
        for index, layer in enumerate(self.drafter.layers):
            k, v = layer.self_attn.context_kv(context, rope)
            cache.store(index, k.transpose(1, 2), v.transpose(1, 2))

    def propose(self, anchors: Tensor, cache: GroupedDecodeStep) -> Tensor:
        """Draft blocks [batch, block] from anchors [batch, 1]: each anchor, then its drafts."""
        drafter, spec = self.drafter, self.drafter.spec
        tokens = F.pad(anchors, (0, self.block_size - 1), value=spec.mask_token_id)
        if spec.sample_from_anchor:
            tokens = tokens[:, :-1]
            cache = GroupedDecodeStep([one.cache for one in cache.parts], cache.positions[:, :-1])
        attends = [
            partial(cache.attend, index, options=AttentionOptions(window=window, causal=causal))
            for index, (window, causal) in enumerate(spec.mask_specs)
        ]
        embeddings = self.target.shared.embedding[tokens]
        hidden = drafter.forward_cached(embeddings, cache.positions, attends)
        drafts = drafter.draft_head.choose(hidden, self.target.head(hidden), anchors[:, 0])
        return torch.cat([anchors, drafts], 1)


@dataclass
class SpeculativeDecoder:
    target: Target
    proposer: Proposer | None = None
    on_step: Callable[[int], None] = lambda batch: None  # told how many sequences took the step
    on_tokens: Callable[[list[int]], None] | None = None  # shown the first sequence as it grows
    uses_cuda_graphs: bool | None = None  # found by a trial, which copies are spared
    step_seconds: float = field(default=0.0, init=False)  # all time in steps, without prefill

    def __post_init__(self) -> None:
        self.device = self.target.device
        self.block = self.proposer.block_size if self.proposer else 1
        vocabulary = len(self.target.shared.head)
        self.is_stop = torch.zeros(vocabulary, dtype=torch.bool, device=self.device)
        self.sampling = Sampling()  # these two are of the kind that the batch being decoded has
        if self.uses_cuda_graphs is None:
            self.uses_cuda_graphs = self.device.type == "cuda" and self._can_capture()

    def decode(self, requests: Sequence[Request]) -> list[Reply]:
        """Answer the requests, in batches of like sampling and similar length that fit."""
        lengths = [len(request.prompt) + request.max_new_tokens for request in requests]
        order = sorted(range(len(requests)), key=lambda i: -len(requests[i].prompt))
        replies: dict[int, Reply] = {}
        while order := [index for index in order if index not in replies]:
            longest = max(order, key=lengths.__getitem__)
            sampling, length = requests[longest].sampling, lengths[longest]
            least = length // 2 if length > PADDED_UP_TO else 0
            alike = [
                index
                for index in order
                if lengths[index] > least and _kind(requests[index].sampling) == _kind(sampling)
            ]
            fit = self.max_batch_size(length, sampling)
            batch = alike[: -(-len(alike) // -(-len(alike) // fit))]  # equal batches
            for index, reply in self._decode_batch([requests[i] for i in batch]):
                replies[batch[index]] = reply
        return [replies[i] for i in range(len(requests))]

    def max_batch_size(self, length: int, sampling: Sampling) -> int:
        cache = self.target.cache_bytes(length + self.block)
        each = 48 if sampling.truncates else 12 if sampling.temperature else 4  # bytes
        most = MAX_BATCH[self.device.type] // max(1, self.block // 4)
        logits = self.block * len(self.is_stop) * each
        return max(1, min(most, free_bytes(self.device) // 2 // (cache + logits)))

    @torch.inference_mode()
    def time_steps(self, request: Request, count: int) -> list[float]:
        """The seconds of a request's first steps. Those past its end do the same work."""
        batch, groups = self._prefilled([request])
        step, ends = self._step(batch, groups), [time.perf_counter()]
        for _ in range(count):
            step()
            self._going(batch)
            ends.append(time.perf_counter())
        return np.diff(ends).tolist()

    @torch.inference_mode()
    def _decode_batch(self, requests: list[Request]) -> Iterator[tuple[int, Reply]]:
        batch, groups = self._prefilled(requests)
        while True:
            finished = self._finished(batch)
            yield from _replies(batch.take(finished), requests)
            if finished.all():
                return
            batch, groups = _shrink(batch, groups, finished)
            least = SHRINK_AT[self.device.type] * len(batch.index)
            step, start = self._step(batch, groups), time.perf_counter()
            while (going := self._going(batch)) > least:
                step()
                self.on_step(going)
                if self.on_tokens:
                    self.on_tokens(batch.tokens[0, : batch.anchor[0] + 1].tolist())
            self.step_seconds += time.perf_counter() - start

    def draft_and_verify(self, batch: Sequences, groups: list[Caches]) -> None:
        """Run one verify step, in place and without waiting for the device, for CUDA graphs."""
        self._reserve(batch, groups)
        anchor = batch.anchor[:, None]
        positions = anchor + torch.arange(self.block, device=self.device)
        target_cache, drafter_cache = (
            GroupedDecodeStep([caches[side] for caches in groups], positions) for side in (0, 1)
        )

        # Draft: block is [anchor, draft 1, draft 2, …].
        block = batch.tokens.gather(1, anchor)
        if self.proposer:
            block = self.proposer.propose(block, drafter_cache)

        # Verify: chosen[k] is the target's own token after block[k].
        hidden, tapped = self.target.forward(block, positions, target_cache)
        if self.proposer:
            self.proposer.cache_context(tapped, positions, drafter_cache)
        chosen = self._sample(hidden, batch, positions)

        # Accept drafts up to the first mismatch or stop token, and add the bonus token.
        matches = (block[:, 1:] == chosen[:, :-1]) & ~self.is_stop[chosen[:, :-1]]
        accepted = matches.cumprod(1).sum(1)
        committed = (accepted + 1).minimum(batch.limit - batch.anchor)
        committed *= ~self._finished(batch)

        # Commit by moving the anchor. Tokens and keys beyond it are overwritten later.
        batch.tokens.scatter_(1, positions + 1, chosen)
        batch.commits.scatter_(1, anchor, committed[:, None])
        batch.anchor += committed
        target_cache.commit(committed)

    def _step(self, batch: Sequences, groups: list[Caches]) -> Callable[[], None]:
        """A function that runs one verify step. The device is left idle, so it can be timed."""
        step: Callable[[], None] = partial(self.draft_and_verify, batch, groups)
        if self.uses_cuda_graphs:
            step = capture_cuda_graph(step)
        synchronize(self.device)
        return step

    def _prefilled(self, requests: list[Request]) -> tuple[Sequences, list[Caches]]:
        self.sampling = requests[0].sampling
        self.is_stop.zero_()[list(requests[0].sampling.stop_tokens)] = True
        batch = self._new_sequences(requests)
        groups = self._new_groups(batch)
        prefix = self._prefill_prefix(batch)
        for part, caches in batch.split(groups):
            self._prefill(part, caches, prefix)
        return batch, groups

    def _prefill_prefix(self, batch: Sequences) -> Caches | None:
        """Prefill once what all the prompts begin with, such as a system prompt."""
        if self.device.type == "cuda" or len(batch.index) == 1 or self.target.rope_varies:
            return None
        tokens = batch.tokens[:, : batch.anchor.min()]  # each keeps a token of its own to read
        length = (tokens == tokens[0]).all(0).cumprod(0).sum(0, keepdim=True)
        if length < LEAST_PREFIX:
            return None
        prefix = KVCache(1, int(length)), KVCache(1, int(length))
        self._forward(tokens[:1, :length], 0, *(Prefill(cache, 0, length) for cache in prefix))
        return prefix

    def _prefill(self, batch: Sequences, caches: Caches, prefix: Caches | None) -> None:
        """Prefill the rest of the prompts, longest first, and commit each one's first token."""
        start = prefix[0].length if prefix else 0
        first, lengths = 0, (batch.anchor + 1 - start).tolist()
        while first < len(lengths):
            width = lengths[first]
            count = max(1, token_budget(self.device) // (start + width))
            part = batch.take(slice(first, first + count))
            backends = (
                Prefill(cache, first, part.anchor + 1 - start, earlier)
                for cache, earlier in zip(caches, prefix or (None, None), strict=True)
            )
            hidden = self._forward(part.tokens[:, start : start + width], start, *backends)
            anchor = part.anchor[:, None]
            last = hidden.take_along_dim(anchor[:, :, None] - start, 1)
            part.tokens.scatter_(1, anchor + 1, self._sample(last, part, anchor))
            part.anchor += 1
            first += len(anchor)
            self.on_step(len(anchor))

    def _forward(self, tokens: Tensor, start: int, target: Prefill, drafter: Prefill) -> Tensor:
        positions = torch.arange(start, start + tokens.shape[1], device=self.device)[None]
        hidden, tapped = self.target.forward(tokens, positions, target)
        if self.proposer:
            self.proposer.cache_context(tapped, positions, drafter)
        return hidden

    def _sample(self, hidden: Tensor, batch: Sequences, positions: Tensor) -> Tensor:
        """The target's own tokens after `positions`: greedy, or by inverse CDF from the draws."""
        logits = self.target.logits(hidden)
        if not self.sampling.temperature:
            return logits.max(-1).indices  # on a CPU, three times as fast as argmax
        mass = sampling_mass(logits, batch.settings, self.sampling.truncates).cumsum_(-1)
        drawn = batch.draws.gather(1, positions)[..., None] * mass[..., -1:]
        return torch.searchsorted(mass, drawn, right=True)[..., 0].clamp_(max=mass.shape[-1] - 1)

    def _finished(self, batch: Sequences) -> Tensor:
        last = batch.tokens.gather(1, batch.anchor[:, None])[:, 0]
        return self.is_stop[last] | (batch.anchor >= batch.limit)

    def _going(self, batch: Sequences) -> int:
        return int((~self._finished(batch)).sum())

    def _new_sequences(self, requests: list[Request]) -> Sequences:
        ends = np.array([len(request.prompt) - 1 for request in requests])
        limits = ends + [request.max_new_tokens for request in requests]
        length = -(-(int(limits.max()) + self.block + 1) // 16) * 16  # kernels like multiples of 16
        tokens = pad([request.prompt for request in requests], length)
        draws = np.zeros(tokens.shape, np.float32)
        if self.sampling.temperature:
            for own, end, request in zip(draws, ends, requests, strict=True):
                own[end:] = np.random.default_rng(request.seed).random(length - end, np.float32)
        settings = sampling_settings([request.sampling for request in requests]).numpy()
        arrays = np.arange(len(requests)), ends, limits, tokens, draws, settings, 0 * tokens
        return Sequences(*(torch.from_numpy(array).to(self.device) for array in arrays))

    def _new_groups(self, batch: Sequences) -> list[Caches]:
        count, length = batch.tokens.shape
        if self.device.type == "cuda":  # a CUDA graph needs its buffers to stay
            return [(KVCache(count, length), KVCache(count, length))]
        sizes = [len(part) for part in batch.index.split(GROUP_SIZE)]
        groups = [(KVCache(size, 0, length), KVCache(size, 0, length)) for size in sizes]
        self._reserve(batch, groups)
        return groups

    def _reserve(self, batch: Sequences, groups: list[Caches]) -> None:
        for part, caches in batch.split(groups) if self.device.type == "cpu" else ():
            for cache in caches:
                cache.reserve(int(part.anchor.max()) + self.block)

    @torch.inference_mode()
    def _can_capture(self) -> bool:
        batch = self._new_sequences([Request([0], 1, Sampling())])
        return can_capture_cuda_graph(
            partial(self.draft_and_verify, batch, self._new_groups(batch))
        )


def _kind(sampling: Sampling) -> tuple[bool, bool, frozenset[int]]:
    """What the requests of a batch must have in common."""
    return sampling.temperature > 0, sampling.truncates, sampling.stop_tokens


def _shrink(
    batch: Sequences, groups: list[Caches], finished: Tensor
) -> tuple[Sequences, list[Caches]]:
    """Drop finished sequences from each group, filling their gaps with its last ones."""
    kept, first = [], 0
    for part, caches in list(batch.split(groups)):
        ended = finished[first : first + len(part.index)]
        going = int((~ended).sum())
        holes, movers = ended[:going].nonzero()[:, 0], (~ended[going:]).nonzero()[:, 0] + going
        for tensor in [*vars(part).values(), *caches[0].tensors(), *caches[1].tensors()]:
            tensor[holes] = tensor[movers]
        caches[0].batch_size = caches[1].batch_size = going
        kept.append(torch.arange(first, first + going, device=finished.device))
        first += len(ended)
    return batch.take(torch.cat(kept)), [caches for caches in groups if caches[0].batch_size]


def _replies(batch: Sequences, requests: list[Request]) -> Iterator[tuple[int, Reply]]:
    columns = (t.cpu().numpy() for t in (batch.index, batch.anchor, batch.tokens, batch.commits))
    for index, anchor, tokens, commits in zip(*columns, strict=True):
        written = tokens[len(requests[index].prompt) : anchor + 1]
        yield index, Reply(written.tolist(), commits[commits > 0].tolist())
