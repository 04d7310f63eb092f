"""The target's forward pass: transformers' own layers, with our attention and cache.

Attention is plugged in through transformers' attention interface, so nothing here depends on its
cache classes, which change between releases.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.utils import logging as transformers_logging

from dflash.errors import UserError
from dflash.target.repacking import frozen_linear, repack
from dflash.target.tables import Tables

ATTENTION = "preallocated"  # transformers takes any name with "flash" in it for FlashAttention


class Attention(Protocol):
    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None
    ) -> Tensor: ...


class Target:
    def __init__(self, model: Any, taps: Sequence[int] = ()) -> None:
        """Take over a transformers causal LM. `taps` are the layers whose outputs are context."""
        AttentionInterface.register(ATTENTION, _attention)
        model.set_attn_implementation(ATTENTION)
        self.config = model.config.get_text_config()
        self.decoder = model.eval().requires_grad_(False).get_decoder()
        self.tables = Tables(
            model.get_input_embeddings().weight, model.get_output_embeddings().weight
        )
        self.device, self.dtype = model.device, model.dtype
        repack(self.decoder)
        self.head = frozen_linear(self.tables.head)
        self.taps = list(taps)
        self.layers = next(
            module
            for module in self.decoder.children()
            if isinstance(module, nn.ModuleList) and len(module) == self.config.num_hidden_layers
        )

    @classmethod
    def load(
        cls, folder: Path, device: torch.device, dtype: torch.dtype, taps: Sequence[int] = ()
    ) -> "Target":
        transformers_logging.disable_progress_bar()
        model: Any = AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, use_safetensors=True, trust_remote_code=False
        )
        return cls(model.to(device), taps)

    def forward(
        self, tokens: Tensor, positions: Tensor, attention: Attention
    ) -> tuple[Tensor, list[Tensor]]:
        """The final hidden state and the tapped ones, each [rows, tokens, hidden]."""
        tapped: list[Tensor] = []
        return self._run(tokens, positions, attention, tapped, stop=False), tapped

    def states(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """The tapped states side by side. Layers after the last tap are not run."""
        tapped: list[Tensor] = []
        with suppress(_LastTap):
            self._run(tokens, positions, attention, tapped, stop=True)
        return torch.cat(tapped, -1)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.head(hidden)
        cap = getattr(self.config, "final_logit_softcapping", None)
        return torch.tanh(logits / cap) * cap if cap else logits

    @property
    def head_dim(self) -> int:
        shared = self.config.hidden_size // self.config.num_attention_heads
        return getattr(self.config, "head_dim", None) or shared

    @property
    def cache_bytes_per_token(self) -> int:
        heads = getattr(self.config, "num_key_value_heads", None) or self.config.num_attention_heads
        return 2 * len(self.layers) * heads * self.head_dim * self.dtype.itemsize

    def _run(
        self,
        tokens: Tensor,
        positions: Tensor,
        attention: Attention,
        tapped: list[Tensor],
        stop: bool,
    ) -> Tensor:
        def tap(layer: nn.Module, inputs: Any, output: Any) -> None:
            tapped.append(output[0] if isinstance(output, tuple) else output)
            if stop and len(tapped) == len(self.taps):
                raise _LastTap

        hooks = [self.layers[layer].register_forward_hook(tap) for layer in self.taps]
        try:
            # Idle rows may run past a learned table of positions; their output is never used.
            positions = positions.clamp(max=self.config.max_position_embeddings - 1)
            output = self.decoder(tokens, position_ids=positions, use_cache=False, dflash=attention)
        finally:
            for hook in hooks:
                hook.remove()
        return output.last_hidden_state


class _LastTap(Exception):
    """Ends a forward pass that has given all that was wanted."""


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **options: Any
) -> tuple[Tensor, None]:
    if options.get("s_aux") is not None or options.get("softcap") is not None:
        raise UserError(
            "This target's attention has sinks or soft-capping, which are not supported. "
            "Set target.model to a Llama, Mistral or Qwen3 model."
        )
    scale, window = options.get("scaling"), options.get("sliding_window")
    # Compiled layers use no cache, and share one graph as long as none reads its own number.
    layer = 0 if torch.compiler.is_compiling() else module.layer_idx
    return options["dflash"].attend(layer, q, k, v, scale, window).transpose(1, 2), None
