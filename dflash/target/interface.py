"""How transformers' layers reach our attention and caches.

Attention is plugged in through transformers' attention interface, so nothing here depends on its
cache classes, which change between releases.
"""

from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface

from dflash.errors import UserError
from dflash.target.cache import Rule
from dflash.target.recurrent import is_recurrent

NAME = "preallocated"  # transformers takes any name with "flash" in it for FlashAttention


class Mixer(Protocol):
    """Whatever mixes the tokens of a forward pass: see cache.py and packing.py."""

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor: ...

    def recur(self, layer: int, module: Any, x: Tensor) -> Tensor: ...


def plug_in(model: Any) -> None:
    """From now on, the model's forward pass takes a `Mixer` under the keyword `dflash`."""
    AttentionInterface.register(NAME, _attention)
    model.set_attn_implementation(NAME)
    for module in filter(is_recurrent, model.modules()):
        module.forward = partial(_recurrence, module)


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **options: Any
) -> tuple[Tensor, None]:
    if options.get("softcap") is not None or "dflash" not in options:
        raise unsupported()
    rule = Rule(options.get("scaling"), options.get("sliding_window"), options.get("s_aux"))
    # Compiled layers use no cache, and share one graph as long as none reads its own number.
    layer = 0 if torch.compiler.is_compiling() else module.layer_idx
    return options["dflash"].attend(layer, q, k, v, rule).transpose(1, 2), None


def _recurrence(module: Any, hidden_states: Tensor, **options: Any) -> Tensor:
    return options["dflash"].recur(module.layer_idx, module, hidden_states)


def unsupported() -> UserError:
    return UserError(
        "This target's layers mix tokens in a way that is not supported. Set target.model to one "
        "of the families in docs/targets.md."
    )
