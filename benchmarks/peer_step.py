"""Time one training step of a peer DFlash trainer on the standard workload.

The workload is that of docs/performance.md: a 5-layer drafter for Qwen3-8B, four
sequences of 3,072 tokens, 512 anchors each, block 16, cross-entropy, AdamW.
Weights and inputs are random. Without a GPU a tiny shape runs, as a check only.

    pip install --no-deps --target PEERS specforge==0.2.0 speculators==0.9.0
    PYTHONPATH=PEERS python peer_step.py specforge      # or: speculators

Both peers also need pydantic. Prints one line of JSON.
"""

import argparse
import json
import statistics
import sys
import time
import types
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn
from transformers import Qwen3Config

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
SEQUENCES, BLOCK, MASK_ID, GAMMA, LR = 4, 16, 3, 7.0, 6e-4
LENGTH, ANCHORS = (3072, 512) if GPU else (96, 4)
PROMPT = LENGTH // 6
TAPS = [1, 9, 17, 25, 33]

Step = Callable[[], None]


def drafter_config() -> Qwen3Config:
    hidden, mlp, heads, kv_heads, vocab = (
        (4096, 12288, 32, 8, 151936) if GPU else (64, 128, 4, 2, 512)
    )
    return Qwen3Config(
        hidden_size=hidden,
        intermediate_size=mlp,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=hidden // heads,
        vocab_size=vocab,
        num_hidden_layers=5,
        layer_types=["full_attention"] * 5,
        tie_word_embeddings=False,
    )


def random_batch(config: Qwen3Config) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Token ids, tapped hidden states, and the mask of supervised tokens."""
    shape = (SEQUENCES, LENGTH)
    ids = torch.randint(config.vocab_size, shape, device=DEVICE)
    width = len(TAPS) * config.hidden_size
    states = torch.randn(*shape, width, device=DEVICE, dtype=torch.bfloat16)
    supervised = torch.ones(shape, device=DEVICE)
    supervised[:, :PROMPT] = 0
    return ids, states, supervised


def specforge_step() -> Step:
    import specforge

    # These packages' __init__ files import SGLang and other trainers, which the step never calls.
    for name in ("modeling.draft", "algorithms", "algorithms.common"):
        package = types.ModuleType(f"specforge.{name}")
        package.__path__ = [str(Path(specforge.__file__).parent.joinpath(*name.split(".")))]
        sys.modules[package.__name__] = package
    from specforge.algorithms.common.dflash_family_model import OnlineDFlashModel
    from specforge.modeling.draft.dflash import DFlashDraftModel
    from specforge.optimizer import BF16Optimizer

    config = drafter_config()
    config._attn_implementation = backend = "flex_attention" if GPU else "sdpa"
    config.num_target_layers, config.block_size = 36, BLOCK
    config.dflash_config = {"mask_token_id": MASK_ID, "target_layer_ids": TAPS}
    with torch.device(DEVICE):
        drafter = DFlashDraftModel(config).bfloat16()
        head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        embedding = nn.Embedding(config.vocab_size, config.hidden_size)
    frozen = [module.bfloat16().requires_grad_(False) for module in (head, embedding)]
    model = OnlineDFlashModel(drafter, *frozen, MASK_ID, BLOCK, backend, ANCHORS, GAMMA)
    optimizer = BF16Optimizer(drafter, LR, max_grad_norm=1.0, total_steps=1000)
    batch = random_batch(config)

    def step() -> None:
        model(*batch)[0].backward()
        optimizer.step()

    return step


def speculators_step() -> Step:
    # Its data loader imports a server client, which the step never calls.
    loader = types.ModuleType("speculators.train.data")
    loader.BatchType = dict
    sys.modules[loader.__name__] = loader
    from speculators.config import SpeculatorsConfig, VerifierConfig
    from speculators.losses import resolve_loss_config
    from speculators.models.dflash import DFlashDraftModel, DFlashSpeculatorConfig
    from speculators.proposals.greedy import GreedyTokenProposalConfig

    config = drafter_config()
    config._attn_implementation = "simple_flex_attention" if GPU else "sdpa"
    wrapper = DFlashSpeculatorConfig(
        transformer_layer_config=config,
        draft_vocab_size=config.vocab_size,
        block_size=BLOCK,
        aux_hidden_state_layer_ids=TAPS,
        mask_token_id=MASK_ID,
        speculators_config=SpeculatorsConfig(
            algorithm="dflash",
            proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=BLOCK - 1)],
            default_proposal_method="greedy",
            verifier=VerifierConfig(name_or_path=None, architectures=["Qwen3ForCausalLM"]),
        ),
    )
    with torch.device(DEVICE):
        model = DFlashDraftModel(wrapper)
    for name, weight in model.named_parameters():
        if "embed_tokens" in name or "lm_head" in name:
            nn.init.normal_(weight.requires_grad_(False), std=0.02)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, LR, fused=GPU)
    # Its default Triton loss does not trace under torch 2.11, so it runs outside the graph.
    loss, weight = resolve_loss_config("ce", "fused" if GPU else "eager")["ce"]
    loss_config = {"ce": (torch.compiler.disable(loss), weight)}
    ids, states, supervised = random_batch(config)
    last = torch.randn_like(states[..., : config.hidden_size])
    documents = torch.arange(2, device=DEVICE).repeat_interleave(LENGTH)[None]
    positions = torch.arange(LENGTH, device=DEVICE).repeat(2)[None]

    def step() -> None:
        for pair in (slice(0, 2), slice(2, 4)):  # two packed micro-batches, to fit 80 GB
            with torch.autocast(DEVICE, dtype=torch.bfloat16):
                _, loss, _ = model(
                    hidden_states=states[pair].flatten(0, 1)[None],
                    input_ids=ids[pair].flatten()[None],
                    loss_mask=supervised[pair].flatten()[None],
                    verifier_last_hidden_states=last[pair].flatten(0, 1)[None],
                    document_ids=documents,
                    position_ids=positions,
                    loss_config=loss_config,
                    gamma=GAMMA,
                    max_anchors=2 * ANCHORS,
                )
            loss.backward()
        nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def seconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    if GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def median_seconds(step: Step) -> float:
    """Of seven steps, once the card's clock has settled under the load."""
    settled = time.perf_counter() + (6 if GPU else 0.1)
    while time.perf_counter() < settled:
        seconds(step)
    return statistics.median(seconds(step) for _ in range(7))


def main() -> None:
    peers = {"specforge": specforge_step, "speculators": speculators_step}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("peer", choices=peers)
    peer = parser.parse_args().peer
    torch.manual_seed(0)
    step = peers[peer]()
    first, median = seconds(step), median_seconds(step)
    result = {
        "peer": peer,
        "device": torch.cuda.get_device_name() if GPU else "cpu (tiny shape)",
        "step_ms": round(median * 1e3),
        "tokens_per_s": round(SEQUENCES * LENGTH / median),
        "first_step_s": round(first),
        "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 1) if GPU else None,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
