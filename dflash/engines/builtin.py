"""The built-in engine: the target's own layers, in this process."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from dflash.drafter.spec import choose_taps
from dflash.engines.decoder import SpeculativeDecoder
from dflash.engines.engine import Engine, Placement
from dflash.engines.interface import Completer, Reply, Request
from dflash.planning.experiment import Experiment
from dflash.system.device import open_device, use_compile_cache_copy
from dflash.target.capture import Capturer
from dflash.target.model import Target, load_model
from dflash.target.reference import PROMPTS, checked_target
from dflash.tokens.sampling import Sampling
from dflash.tokens.template import Template


class Builtin(Engine):
    @contextmanager
    def open_writer(self, place: Placement) -> Iterator[Completer]:
        yield Batches(load_target(place.experiment, open_device(self.gpus > 0, place.threads)))

    @contextmanager
    def open_capturer(self, place: Placement) -> Iterator[Capturer]:
        use_compile_cache_copy(place.experiment.paths.folder("warmup"), place.private_folder)
        yield load_capturer(place.experiment, open_device(self.gpus > 0, place.threads))


class Batches(Completer):
    """A completer that decodes without a drafter, in batches that fill the device."""

    enforces_schemas = False

    def __init__(self, target: Target) -> None:
        self.decoder = SpeculativeDecoder(target, on_step=lambda count: self.on_tokens(count))

    def complete(self, requests: Sequence[Request]) -> list[Reply]:
        return self.decoder.decode(requests)

    def batch_size(self, length: int, sampling: Sampling) -> int:
        return self.decoder.max_batch_size(length, sampling)


def load_capturer(experiment: Experiment, device: torch.device, check: bool = False) -> Capturer:
    """Load the target for capturing hidden states.

    Warmup and every target rank load it this way, so that their compiled graphs match.
    """
    taps = choose_taps(experiment.config.drafter, experiment.target_shape.layers)
    return Capturer(load_target(experiment, device, taps, check), experiment.config.capture.fp8)


def load_target(
    experiment: Experiment, device: torch.device, taps: Sequence[int] = (), check: bool = False
) -> Target:
    """Load the target, and with `check` refuse it unless its logits are transformers' own."""
    model = load_plain_model(experiment, device)
    return checked_target(model, taps, trial_prompts(experiment)) if check else Target(model, taps)


def load_plain_model(experiment: Experiment, device: torch.device) -> Any:
    dtype, trusted = getattr(torch, experiment.dtype), experiment.config.target.trust_remote_code
    return load_model(experiment.target_folder, device, dtype, trusted, experiment.engines.images)


def trial_prompts(experiment: Experiment) -> list[list[int]]:
    encode = Template.load(experiment.target_folder, experiment.config.target).encode
    return [encode(prompt)[: experiment.data.longest] for prompt in PROMPTS]
