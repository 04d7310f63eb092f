"""Teacher forcing: the verify steps that a drafter would take over replies that are known.

A draft is accepted if it is the token that the target chose, so decoding would take the same steps.
But here the target reads each text once, for any number of drafters, and never steps.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dflash.drafter.model import Drafter
from dflash.engines.decoder import Proposer
from dflash.engines.interface import Reply
from dflash.system.device import free_bytes
from dflash.target.capture import Capturer
from dflash.target.kv_cache import GroupedDecodeStep, KVCache, Prefill
from dflash.target.model import Target
from dflash.tokens.excerpts import Excerpt
from dflash.tokens.packing import pad
from dflash.tokens.shards import Document

MOST_TEXTS = 512  # in a batch
COPIES = 8  # of a batch's states that there must be room for, with its keys and logits

Text = tuple[Sequence[int], Sequence[int]]  # a prompt, and the target's reply


@torch.inference_mode()
def teacher_forced(
    target: Target,
    drafters: Sequence[Drafter],
    texts: Sequence[Text],
    on_batch: Callable[[int], None] = lambda texts: None,
) -> list[list[Reply]]:
    """For each drafter, the replies with the commits that it would make. All share their taps."""
    spec, reach = drafters[0].spec, max(drafter.spec.reach for drafter in drafters)
    target.taps = spec.target_layer_ids
    capturer = Capturer(target, may_pack=False)  # a compile would take longer than the reading
    excerpts = [_excerpt(*text, reach) for text in texts]
    values = max(map(len, excerpts), default=0) * spec.context_width
    each = COPIES * target.dtype.itemsize * (values + spec.block_size * spec.vocab_size)
    size = max(1, min(MOST_TEXTS, free_bytes(target.device) // each))
    found: list[list[Reply]] = [[] for _ in drafters]
    for start in range(0, len(texts), size):
        batch, replies = excerpts[start : start + size], texts[start : start + size]
        states = pad_sequence([*capturer.states(batch).split([*map(len, batch)])], batch_first=True)
        for own, drafter in zip(found, drafters, strict=True):
            commits = _commits(Proposer(drafter, target), batch, states)
            own += (Reply([*text[1]], one) for text, one in zip(replies, commits, strict=True))
        on_batch(len(batch))
    return found


def _excerpt(prompt: Sequence[int], reply: Sequence[int], reach: int) -> Excerpt:
    tokens = np.array([*prompt, *reply], np.int32)
    document = Document(tokens, np.arange(len(tokens)) >= len(prompt))
    return Excerpt(document, max(0, len(prompt) - reach), len(prompt), len(tokens))


def _commits(proposer: Proposer, batch: Sequence[Excerpt], states: Tensor) -> list[list[int]]:
    """The tokens that each verify step commits. `states` are [batch, tokens, taps * hidden]."""
    device, block = states.device, proposer.block_size
    states = F.pad(states, (0, 0, 0, block + -(states.shape[1] + block) % 16))
    length, slots = states.shape[1], torch.arange(block, device=device)
    tokens = torch.from_numpy(pad([one.tokens[one.start :] for one in batch], length)).to(device)
    anchor = torch.tensor([one.first - one.start for one in batch], device=device)
    last = torch.tensor([len(one) - 1 for one in batch], device=device)
    rows, commits = torch.arange(len(batch), device=device)[:, None], torch.zeros_like(tokens)
    cache = KVCache(len(batch), length)
    proposer.cache_context([states], torch.arange(length, device=device)[None], Prefill(cache))

    while count := int((going := anchor < last).sum()):
        if 2 * count <= len(going):
            rows, anchor, last, cache.batch_size = rows[going], anchor[going], last[going], count
            cache.layers = {n: (k[going], v[going]) for n, (k, v) in cache.layers.items()}
        positions = anchor[:, None] + slots
        step, written = GroupedDecodeStep([cache], positions), tokens[rows, positions]
        drafts = proposer.propose(written[:, :1], step)
        proposer.cache_context([states[rows, positions]], positions, step)  # the block's place
        committed = (drafts == written).cumprod(1).sum(1).minimum(last - anchor).clamp(min=0)
        commits[rows[:, 0], anchor] = committed
        anchor = anchor + committed
    return [own[own > 0].tolist() for own in commits.cpu()]
