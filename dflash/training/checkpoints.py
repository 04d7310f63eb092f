"""Saving and resuming training. A checkpoint is one safetensors file, versioned and checksummed.

It holds the weights, the optimizer's moments and the step. That is all that a resume needs: the
rows, their anchors and the learning rate follow from the step. A file appears only once it is
whole, and a damaged one is passed over for the one before it.
"""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from dflash.drafter.model import Drafter
from dflash.errors import Damaged, check_version
from dflash.planning import migrate
from dflash.planning.paths import checkpoint_name
from dflash.planning.train_state import TrainState
from dflash.system.files import atomic
from dflash.training.optimizer import Optimizer

log = logging.getLogger(__name__)

VERSION = 2


@dataclass(frozen=True)
class Checkpoint:
    progress: dict[str, Any]  # the fields of TrainState
    weights: dict[str, Tensor]
    moments: dict[str, Tensor]


def resume(folder: Path, drafter: Drafter, optimizer: Optimizer) -> TrainState | None:
    """Load the newest intact checkpoint into the drafter and the optimizer.

    Gives how far it had come, or None if there is none.
    """
    if not (checkpoint := latest(folder)):
        return None
    drafter.load_state_dict(migrate.weights(checkpoint.weights, drafter.state_dict(), folder))
    optimizer.load(checkpoint.moments)
    return TrainState(**checkpoint.progress)


def save(folder: Path, checkpoint: Checkpoint, keep: int) -> None:
    write(path := folder / checkpoint_name(checkpoint.progress["step"]), checkpoint)
    # Any later file is one that a resume found damaged.
    kept = [other for other in _newest_first(folder) if other <= path][:keep]
    for other in set(_newest_first(folder)) - set(kept):
        other.unlink()


def write(path: Path, checkpoint: Checkpoint) -> None:
    tensors = {
        f"{kind}:{name}": tensor.detach().cpu()
        for kind in ("weights", "moments")
        for name, tensor in getattr(checkpoint, kind).items()
    }
    progress = json.dumps(checkpoint.progress)
    header = {
        "version": str(VERSION),
        "progress": progress,
        "checksum": _checksum(progress, tensors),
    }
    with atomic(path) as partial:
        save_file(tensors, partial, header)


def latest(folder: Path) -> Checkpoint | None:
    """The newest checkpoint that is whole."""
    for path in _newest_first(folder):
        try:
            return load(path)
        except Damaged as error:
            log.warning("%s Falling back to the checkpoint before it, or to the start.", error)
    return None


def is_whole(path: Path) -> bool:
    try:
        load(path)
    except Damaged:
        return False
    return True


def load(path: Path) -> Checkpoint:
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata()
            check_version(path, int(header["version"]), VERSION)
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
        if _checksum(header["progress"], tensors) != header["checksum"]:
            raise Damaged(path, "it does not match its checksum")
    except (FileNotFoundError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise Damaged(path, str(error)) from None
    weights, moments = (
        {name.removeprefix(kind): t for name, t in tensors.items() if name.startswith(kind)}
        for kind in ("weights:", "moments:")
    )
    progress = json.loads(header["progress"])
    is_current = int(header["version"]) == VERSION
    return Checkpoint(progress if is_current else migrate.progress(progress), weights, moments)


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-*.safetensors"), reverse=True)


def _checksum(progress: str, tensors: dict[str, Tensor]) -> str:
    digest = xxhash.xxh3_128(progress.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
