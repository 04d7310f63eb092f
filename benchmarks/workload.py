"""The standard workload, with random weights. Without a GPU a tiny shape runs, as a check only."""

import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from dflash.drafter.spec import DrafterSpec
from dflash.system import machine
from dflash.system.device import open_device, synchronize
from dflash.target.head import EmbeddingAndHead
from dflash.tokens.shards import Document

GPU = torch.cuda.is_available()
DEVICE = open_device(GPU, machine.cores())
HIDDEN, MLP, HEADS, KV_HEADS, VOCABULARY = (
    (4096, 12288, 32, 8, 151936) if GPU else (64, 128, 4, 2, 512)
)
SETTLING_SECONDS = 6 if GPU else 0.1  # under load, a card's clock falls to fit its power limit
SEQUENCES, BLOCK = 4, 16
LENGTH, ANCHORS = (3072, 512) if GPU else (96, 4)
PROMPT = LENGTH // 6
ROW_TOKENS, ROW_SLOTS = SEQUENCES * LENGTH, SEQUENCES * ANCHORS * BLOCK

SPEC = DrafterSpec(
    layers=5,
    block_size=BLOCK,
    mask_token_id=3,
    target_layer_ids=[1, 9, 17, 25, 33],
    num_target_layers=36,
    vocab_size=VOCABULARY,
    hidden_size=HIDDEN,
    intermediate_size=MLP,
    heads=HEADS,
    kv_heads=KV_HEADS,
    head_dim=HIDDEN // HEADS,
    max_positions=40960,
)


def random_target(layers: int = 36, **changes: Any) -> Any:
    """A model of Qwen3-8B's shape."""
    from transformers import AutoModelForCausalLM, Qwen3Config

    config = Qwen3Config(
        hidden_size=HIDDEN,
        intermediate_size=MLP,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        head_dim=SPEC.head_dim,
        vocab_size=VOCABULARY,
        num_hidden_layers=layers,
        **changes,
    )
    with DEVICE:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def random_embedding_and_head(spec: DrafterSpec) -> EmbeddingAndHead:
    shape = spec.vocab_size, spec.hidden_size
    weights = (torch.randn(shape, dtype=torch.bfloat16, device=DEVICE).mul_(0.02) for _ in range(2))
    return EmbeddingAndHead(*weights)


def random_documents(count: int = SEQUENCES) -> list[Document]:
    rows = np.random.default_rng(0).integers(VOCABULARY, size=(count, LENGTH), dtype=np.int32)
    return [Document(tokens, np.arange(LENGTH) >= PROMPT) for tokens in rows]


def seconds(work: Callable[[], object]) -> float:
    synchronize(DEVICE)
    start = time.perf_counter()
    work()
    synchronize(DEVICE)
    return time.perf_counter() - start


def median_seconds(work: Callable[[], object]) -> float:
    """Of seven runs, once the card has settled, as in peer_step.py."""
    settled = time.perf_counter() + SETTLING_SECONDS
    while time.perf_counter() < settled:
        seconds(work)
    return statistics.median(seconds(work) for _ in range(7))


def show(**figures: Any) -> None:
    device = torch.cuda.get_device_name() if GPU else f"{machine.cores()} CPU cores"
    print(json.dumps({"device": device, **figures}), flush=True)
