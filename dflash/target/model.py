"""The target's forward pass: transformers' own layers, with our attention and KV cache.

Attention is plugged in through transformers' attention interface, so nothing here depends on its
cache classes, which change between releases.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.utils import logging as transformers_logging
from transformers.utils.quantization_config import Mxfp4Config

from dflash.errors import UserError
from dflash.target.head import EmbeddingAndHead, soft_cap
from dflash.target.kv_cache import AttentionOptions, KVCache, Prefill
from dflash.target.linear_attention import State, is_recurrent
from dflash.target.quantization import check_not_quantized, quantization
from dflash.target.spec import context_length, model_class, read_config

NAME = "preallocated"  # transformers takes any name with "flash" in it for FlashAttention
BUFFER = re.compile(r"(inv_freq|_cached|attn\.(masked_)?bias)$")  # constants in older checkpoints


class AttentionBackend(Protocol):
    """The attention for all layers of one forward pass: Prefill, DecodeStep or PackedAttention."""

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor: ...

    def recur(self, layer: int, module: Any, x: Tensor) -> Tensor: ...


LEAST_FP32 = 2**18  # elements; with a smaller weight, calling oneDNN costs more than it saves


class Target:
    def __init__(self, model: Any, taps: Sequence[int] = ()) -> None:
        """Take over a transformers causal LM. `taps` are the layers whose outputs are context."""
        plug_in(model)
        self.config = model.config.get_text_config()
        self.decoder = model.eval().requires_grad_(False).get_decoder()
        self.shared = EmbeddingAndHead(
            model.get_input_embeddings().weight, model.get_output_embeddings().weight
        )
        self.device, self.dtype = model.device, model.dtype
        repack(self.decoder)
        self.head = frozen_linear(self.shared.head)
        self.head_bias = getattr(model.get_output_embeddings(), "bias", None)
        # Cohere multiplies its logits, and Granite divides them.
        factor, divisor = (
            getattr(self.config, k, None) or 1 for k in ("logit_scale", "logits_scaling")
        )
        self.logit_scale = factor / divisor
        self.taps, self.context = list(taps), context_length(self.config)
        # Some kinds of RoPE, such as Phi-3's, turn a token by the length of all that is read.
        ropes = str(getattr(self.config, "rope_parameters", None))
        self.rope_varies = "longrope" in ropes or "dynamic" in ropes
        self.layers = next(
            module
            for module in self.decoder.children()
            if isinstance(module, nn.ModuleList) and len(module) == self.config.num_hidden_layers
        )
        # What each layer stores of one token. One that went round our cache would decode nonsense.
        self.sample = KVCache(batch_size=1, length=1)
        token = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        self.forward(token, token, Prefill(self.sample, 0, token[0] + 1))
        if len(self.sample.layers) != len(self.layers):
            raise unsupported()

    @classmethod
    def load(
        cls,
        folder: Path,
        device: torch.device,
        dtype: torch.dtype,
        taps: Sequence[int] = (),
        trusted: bool = False,
    ) -> "Target":
        return cls(load_model(folder, device, dtype, trusted), taps)

    def forward(
        self, tokens: Tensor, positions: Tensor, backend: AttentionBackend
    ) -> tuple[Tensor, list[Tensor]]:
        """The final hidden state and the tapped ones, each [batch, tokens, hidden]."""
        tapped: list[Tensor] = []
        return self._run(tokens, positions, backend, tapped, stop=False), tapped

    def states(self, tokens: Tensor, positions: Tensor, backend: AttentionBackend) -> Tensor:
        """The tapped layers' hidden states, concatenated. Layers after the last tap are not run."""
        tapped: list[Tensor] = []
        with suppress(_LastTap):
            self._run(tokens, positions, backend, tapped, stop=True)
        return torch.cat(tapped, -1)

    def logits(self, hidden: Tensor) -> Tensor:
        """The target's own logits, with any bias, scale and soft cap.

        A drafter shares only the head's weight, as it does in servers.
        """
        logits = self.head(hidden)
        if self.head_bias is not None:
            logits = logits + self.head_bias
        if self.logit_scale != 1:
            logits = logits * self.logit_scale
        return soft_cap(logits, getattr(self.config, "final_logit_softcapping", None))

    def cache_bytes(self, length: int) -> int:
        """The size in bytes of one sequence's KV cache, at `length` tokens."""
        return sum(
            buffer.nbytes * (1 if isinstance(pair, State) else length)
            for pair in self.sample.layers.values()
            for buffer in pair
        )

    def _run(
        self,
        tokens: Tensor,
        positions: Tensor,
        backend: AttentionBackend,
        tapped: list[Tensor],
        stop: bool,
    ) -> Tensor:
        def tap(layer: nn.Module, inputs: Any, output: Any) -> None:
            tapped.append(output[0] if isinstance(output, tuple) else output)
            if stop and len(tapped) == len(self.taps):
                raise _LastTap

        hooks = [self.layers[layer].register_forward_hook(tap) for layer in self.taps]
        try:
            # Finished sequences may run past a learned table of positions. Their output is unused.
            positions = positions.clamp(max=self.context - 1)
            output = self.decoder(tokens, position_ids=positions, use_cache=False, dflash=backend)
        finally:
            for hook in hooks:
                hook.remove()
        return output.last_hidden_state


def load_model(
    folder: Path, device: torch.device, dtype: torch.dtype, trusted: bool, images: bool = False
) -> Any:
    """Load the target as a plain transformers model.

    Each weight goes straight to the device, not all through the host.
    """
    transformers_logging.disable_progress_bar()
    config, options = read_config(folder, trusted), {}
    if quantization(config) == "mxfp4":  # gpt-oss
        options["quantization_config"] = Mxfp4Config(dequantize=True)
    elif method := quantization(config):
        raise UserError(
            f"The target is quantized ({method}), and this runs it in the built-in engine. Name "
            "its bf16 original, or use the workflow, which runs such a target in vLLM."
        )
    else:
        check_not_quantized(folder)
    model, loading = model_class(config, images).from_pretrained(
        folder,
        dtype=dtype,
        device_map=device,
        use_safetensors=True,
        trust_remote_code=trusted,
        output_loading_info=True,
        **options,
    )
    if missing := sorted(
        name for name in loading["missing_keys"] if "layers" in name and "_tower" not in name
    ):
        raise UserError(
            f"The target's files lack {len(missing)} weights, such as {missing[0]}, which "
            f"would be random. Fetch all of {folder} again."
        )
    if ignored := _ignored_weights(model, loading["unexpected_keys"]):
        raise UserError(
            f"The target's files hold {len(ignored)} weights, such as {ignored[0]}, that its "
            f"config.json gives no place, so it would run without them. Fetch all of {folder} "
            "again, or save it anew with `model.save_pretrained(...)`."
        )
    return model


def _ignored_weights(model: Any, unexpected: Iterable[str]) -> list[str]:
    """The unused weights of parts that run. Other towers and prediction layers may be left out."""
    running = [model.get_input_embeddings(), model.get_output_embeddings()]
    for child in model.get_decoder().children():
        running += child if isinstance(child, nn.ModuleList) else [child]
    parts = tuple(f"{name}." for name, module in model.named_modules() if module in running)
    return sorted(name for name in unexpected if name.startswith(parts) and not BUFFER.search(name))


class _LastTap(Exception):
    """An exception that ends a forward pass once the last tapped layer has run."""


def plug_in(model: Any) -> None:
    """Patch the model so that its forward pass takes an `AttentionBackend`, as `dflash=`."""
    AttentionInterface.register(NAME, _attention)
    model.set_attn_implementation(NAME)
    for module in filter(is_recurrent, model.modules()):
        module.forward = partial(_recurrence, module)


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **options: Any
) -> tuple[Tensor, None]:
    if options.get("softcap") is not None or "dflash" not in options:
        raise unsupported()
    attention_options = AttentionOptions(
        options.get("scaling"), options.get("sliding_window"), options.get("s_aux")
    )
    # Compiled layers use no cache, and share one graph as long as none reads its own number.
    layer = 0 if torch.compiler.is_compiling() else module.layer_idx
    return options["dflash"].attend(layer, q, k, v, attention_options).transpose(1, 2), None


def _recurrence(module: Any, hidden_states: Tensor, **options: Any) -> Tensor:
    return options["dflash"].recur(module.layer_idx, module, hidden_states)


def unsupported() -> UserError:
    return UserError(
        "This target's layers mix tokens in a way that is not supported. Set target.model to one "
        "of the families in docs/targets.md."
    )


def can_repack(weight: Tensor) -> bool:
    if not (weight.is_cpu and torch.backends.mkldnn.is_available()):
        return False
    if weight.dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return weight.dtype == torch.float32 and weight.numel() >= LEAST_FP32


def frozen_linear(weight: Tensor, bias: Tensor | None = None) -> Callable[[Tensor], Tensor]:
    """A linear function of a fixed weight, which on a CPU is kept in oneDNN's own layout.

    Otherwise every matmul rearranges its weight first, which in bf16 is half the time of a step.
    """
    if not can_repack(weight):
        return lambda x: F.linear(x, weight, bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 256)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")


def repack(model: nn.Module) -> None:
    """Make all of a model's linear layers `frozen_linear`, and free their plain weights."""
    for layer in model.modules():
        if type(layer) is nn.Linear and can_repack(layer.weight):
            layer.forward = frozen_linear(layer.weight, layer.bias)  # type: ignore[method-assign, assignment]
            layer.weight = nn.Parameter(layer.weight.new_empty(0), requires_grad=False)
