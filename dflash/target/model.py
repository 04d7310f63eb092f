"""The target's forward pass: transformers' own layers, with our attention and cache."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import logging as transformers_logging
from transformers.utils.quantization_config import Mxfp4Config

from dflash.drafter.loss import soft_cap
from dflash.errors import UserError
from dflash.experiment import Experiment
from dflash.specs.target import model_class, quantization, read_config
from dflash.target import interface
from dflash.target.cache import Cache, Prefill
from dflash.target.interface import Mixer
from dflash.target.recurrent import State
from dflash.target.repacking import frozen_linear, repack
from dflash.target.tables import Tables


class Target:
    def __init__(self, model: Any, taps: Sequence[int] = ()) -> None:
        """Take over a transformers causal LM. `taps` are the layers whose outputs are context."""
        interface.plug_in(model)
        self.config = model.config.get_text_config()
        self.decoder = model.eval().requires_grad_(False).get_decoder()
        self.tables = Tables(
            model.get_input_embeddings().weight, model.get_output_embeddings().weight
        )
        self.device, self.dtype = model.device, model.dtype
        repack(self.decoder)
        self.head = frozen_linear(self.tables.head)
        self.taps = list(taps)
        # Some kinds of RoPE, such as Phi-3's, turn a token by the length of all that is read.
        ropes = str(getattr(self.config, "rope_parameters", None))
        self.rope_varies = "longrope" in ropes or "dynamic" in ropes
        self.layers = next(
            module
            for module in self.decoder.children()
            if isinstance(module, nn.ModuleList) and len(module) == self.config.num_hidden_layers
        )
        # What each layer stores of one token. One that went round our cache would decode nonsense.
        self.sample = Cache(rows=1, length=1)
        token = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        self.forward(token, token, Prefill(self.sample, 0, token[0] + 1))
        if len(self.sample.layers) != len(self.layers):
            raise interface.unsupported()

    @classmethod
    def load(
        cls,
        folder: Path,
        device: torch.device,
        dtype: torch.dtype,
        taps: Sequence[int] = (),
        trusted: bool = False,
    ) -> "Target":
        transformers_logging.disable_progress_bar()
        config, options = read_config(folder, trusted), {}
        if quantization(config) == "mxfp4":  # gpt-oss
            options["quantization_config"] = Mxfp4Config(dequantize=True)
        model, loading = model_class(config).from_pretrained(
            folder,
            dtype=dtype,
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
        return cls(model.to(device), taps)

    @classmethod
    def of(cls, experiment: Experiment, device: torch.device, taps: Sequence[int] = ()) -> "Target":
        dtype, trusted = (
            getattr(torch, experiment.dtype),
            experiment.config.target.trust_remote_code,
        )
        return cls.load(experiment.target_folder, device, dtype, taps, trusted)

    def forward(
        self, tokens: Tensor, positions: Tensor, mixer: Mixer
    ) -> tuple[Tensor, list[Tensor]]:
        """The final hidden state and the tapped ones, each [rows, tokens, hidden]."""
        tapped: list[Tensor] = []
        return self._run(tokens, positions, mixer, tapped, stop=False), tapped

    def states(self, tokens: Tensor, positions: Tensor, mixer: Mixer) -> Tensor:
        """The tapped states side by side. Layers after the last tap are not run."""
        tapped: list[Tensor] = []
        with suppress(_LastTap):
            self._run(tokens, positions, mixer, tapped, stop=True)
        return torch.cat(tapped, -1)

    def logits(self, hidden: Tensor) -> Tensor:
        return soft_cap(self.head(hidden), getattr(self.config, "final_logit_softcapping", None))

    def cache_bytes(self, length: int) -> int:
        """Of one row."""
        return sum(
            buffer.nbytes * (1 if isinstance(pair, State) else length)
            for pair in self.sample.layers.values()
            for buffer in pair
        )

    def _run(
        self,
        tokens: Tensor,
        positions: Tensor,
        mixer: Mixer,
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
            output = self.decoder(tokens, position_ids=positions, use_cache=False, dflash=mixer)
        finally:
            for hook in hooks:
                hook.remove()
        return output.last_hidden_state


class _LastTap(Exception):
    """Ends a forward pass that has given all that was wanted."""
