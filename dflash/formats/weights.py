"""The export: the config.json and model.safetensors that servers and the authors' package read."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from dflash.drafter.model import Drafter
from dflash.drafter.spec import DrafterSpec
from dflash.errors import UserError
from dflash.formats.config import read_spec, serving_config
from dflash.formats.imports import tensor_name
from dflash.sources import MASK_EMBEDDING, weight_files
from dflash.system.files import atomic, write_json
from dflash.target.quantization import quantized_tensor

TRAINING_ONLY = {"probe.weight", "markov_head.tie"}


def save_drafter(folder: Path, spec: DrafterSpec, weights: Mapping[str, Tensor], dtype: str) -> int:
    """Write the export's config.json and weights, and give the number of parameters written."""
    folded = {name: weight for name, weight in weights.items() if name not in TRAINING_ONLY}
    folded["fc.weight"] = folded["fc.weight"] * folded.pop("context_scale")
    tensors = {name: weight.to(getattr(torch, dtype)) for name, weight in folded.items()}
    write_json(folder / "config.json", serving_config(spec))
    with atomic(folder / "model.safetensors") as partial:
        save_file(tensors, partial, {"format": "pt"})
        partial.chmod((folder / "config.json").stat().st_mode)  # a server may be another user
    return sum(tensor.numel() for tensor in tensors.values())


def check_runnable(folder: Path) -> None:
    """Refuse a drafter with weights that a server would apply, and we would not."""
    if (folder / MASK_EMBEDDING).exists():
        raise UserError(
            f"The drafter in {folder} has a mask embedding of its own, {MASK_EMBEDDING}, which is "
            "not supported. To fine-tune its layers all the same, name a copy without that file."
        )
    with suppress(OSError, SafetensorError):  # damage has its own message
        if name := quantized_tensor(folder):
            raise UserError(
                f"The drafter in {folder} is quantized, as {name} shows. Name its bf16 original."
            )


def load_drafter(folder: Path, device: torch.device, dtype: torch.dtype) -> Drafter:
    check_runnable(folder)
    spec, taps = read_spec(folder)
    with torch.device("meta"):
        drafter = Drafter(spec)
    try:
        weights = {
            ours: weight
            for path in weight_files(folder)
            for name, weight in load_file(path).items()
            if (ours := tensor_name(name))
        }
        if taps != spec.target_layer_ids:
            weights["fc.weight"] = _by_ascending_taps(weights["fc.weight"], taps)
        weights["context_scale"] = torch.ones(spec.context_width)
        drafter.load_state_dict(weights, assign=True)
    except (OSError, KeyError, RuntimeError, SafetensorError) as error:
        raise UserError(
            f"The weights in {folder} are damaged, or do not match its config.json: {error}\n"
            "Fetch them again or, if this workflow wrote them, add `-R export` to that run."
        ) from None
    return drafter.to(device, dtype).requires_grad_(False)


def _by_ascending_taps(fc: Tensor, taps: list[int]) -> Tensor:
    by_tap, listed = fc.unflatten(1, (len(taps), -1)), torch.tensor(taps)
    return torch.cat([by_tap[:, listed == tap].sum(1) for tap in sorted(set(taps))], 1)
