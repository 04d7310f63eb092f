"""A packed row on its device, ready for the drafter."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dflash.data.shards import Document
from dflash.data.states import decode
from dflash.drafter.blocks import Blocks, Text
from dflash.drafter.cost import row_flops
from dflash.specs.drafter import DrafterSpec, state_bytes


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

    def batch(self, documents: Sequence[Document], block_size: int, seed: Sequence[int]) -> Batch:
        text = Text.of(documents, self.row_tokens)
        taps = len(self.spec.target_layer_ids)
        width = state_bytes(taps, self.spec.hidden_size, self.dtype.itemsize, self.fp8_shards)
        shape = self.row_tokens, width
        staged = torch.empty(shape, dtype=torch.uint8, pin_memory=self.device.type == "cuda")
        if documents:
            parts = [document.states for document in documents if document.states is not None]
            np.concatenate(parts, out=staged.numpy()[: text.length])
        staged.numpy()[text.length :] = 0
        stored = staged.to(self.device, non_blocking=True)
        states = decode(stored, taps, self.fp8_shards, self.dtype)
        anchors = text.draw_anchors(self.row_slots // block_size, seed)
        return self.anchored(text, states, anchors, block_size)

    def blocks(self, text: Text, anchors: np.ndarray, block_size: int) -> Blocks:
        mask = self.spec.mask_token_id
        return Blocks.at(anchors, text, block_size, self.row_slots, mask, self.device)

    def random(self, block_size: int, length: int, prompt: int) -> Batch:
        """A row of random documents of `length` tokens, for warming up and for benchmarks."""
        tokens = np.random.default_rng(0).integers(self.spec.vocab_size, size=self.row_tokens)
        parts = [tokens[start : start + length] for start in range(0, self.row_tokens, length)]
        documents = [Document(part, np.arange(len(part)) >= prompt) for part in parts]
        text = Text.of(documents, self.row_tokens)
        shape = self.row_tokens, self.spec.context_width
        states = torch.randn(shape, device=self.device, dtype=self.dtype)
        anchors = text.draw_anchors(self.row_slots // block_size, (0,))
        return self.anchored(text, states, anchors, block_size)

    def anchored(self, text: Text, states: Tensor, anchors: np.ndarray, block_size: int) -> Batch:
        flops = row_flops(self.spec, text.length, text.positions[anchors], block_size)
        return Batch(text, states[None], self.blocks(text, anchors, block_size), flops)
