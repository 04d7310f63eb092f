"""Checks that we can run the target, that servers can tap it, and that it fits the config."""

import logging
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from dflash.catalog.families import family
from dflash.config import Config, TargetConfig
from dflash.drafter.spec import DrafterSpec, mismatches
from dflash.formats.config import TARGETS_OWN
from dflash.sources import adapter_problem, weight_files
from dflash.target.quantization import quantized_tables
from dflash.target.spec import TargetShape

log = logging.getLogger(__name__)


def tapping_problems(settings: TargetConfig, shape: TargetShape) -> Iterator[str]:
    if shape.tapped_by:
        return
    if family(shape.model_type).is_known and not settings.allow_unserved:
        yield (
            f"Neither vLLM, SGLang nor llama.cpp can tap a {shape.model_type} model for DFlash. "
            "To train a drafter all the same, set `target: {allow_unserved: true}`."
        )
    else:
        log.warning("No server is known to tap a %s model for DFlash.", shape.model_type)


def table_problems(config: Any) -> Iterator[str]:
    """Report a quantized embedding or head that the config names, and we cannot unpack."""
    advice = "set target.model to a build that leaves those two as they are"
    for name, method in quantized_tables(config).items():
        if not method.endswith(("NVFP4", "FP8")):
            yield f"The drafter shares the target's {name}, which is in {method}: {advice}."
        elif method.endswith("NVFP4") and not find_spec("modelopt"):
            yield (
                f"The drafter shares the target's {name}, which is in {method}. Run `pip install "
                f"nvidia-modelopt` to have it unpacked, or {advice}."
            )


def length_problems(config: Config, shape: TargetShape) -> Iterator[str]:
    most = shape.max_positions
    if config.evaluate.max_new_tokens != "auto" and config.evaluate.max_new_tokens >= most:
        yield f"The target reads {most} tokens. Set `evaluate: {{max_new_tokens: {most // 2}}}`."
    if config.data.max_length != "auto" and config.data.max_length > most:
        yield f"The target reads {most} tokens. Set `data: {{max_length: {most}}}`."


def drafter_problems(config: Config, spec: DrafterSpec, shape: TargetShape) -> Iterator[str]:
    if differences := mismatches(spec, shape):
        yield (
            f"The drafter {config.drafter.init} does not fit the target: {'; '.join(differences)}. "
            "Set `target: {model: ...}` to the model that it was trained for."
        )
    elif spec.target_layer_ids[-1] > shape.layers - 2 or spec.target_layer_ids[0] < 0:
        yield (
            f"The drafter {config.drafter.init} reads layers {spec.target_layer_ids}, and only 0 "
            f"to {shape.layers - 2} can be tapped. Set `drafter: {{init: ...}}` to another."
        )
    if config.bench.draft_lengths != "auto" and config.bench.draft_lengths[-1] >= spec.block_size:
        yield f"A block has {spec.block_size - 1} drafts. Set no more in bench.draft_lengths."
    if config.train.fp8 is True and not spec.has_sizes_for_fp8:
        yield (
            "FP8 needs the drafter's widths and the vocabulary in multiples of 16. "
            "Set `train: {fp8: false}`."
        )


def weight_problems(folder: Path) -> Iterator[str]:
    if problem := adapter_problem(folder):
        yield problem
    if not (paths := weight_files(folder)):
        yield f"{folder} has no .safetensors weights. Write them with `model.save_pretrained(...)`."
    for path in paths:
        try:
            with safe_open(path, "np"):
                continue
        except (OSError, SafetensorError) as error:
            yield (
                f"{path} is missing or damaged ({error}). Fetch it again, with "
                "`hf download --force-download` or `git lfs pull`."
            )


def check_embedding_and_head(folder: Path, shape: TargetShape) -> None:
    """Check that the target's embedding and head load: some quantized builds pack those too."""
    import torch

    from dflash.target.head import load_embedding_and_head

    load_embedding_and_head(folder, shape.tied_head, torch.device("cpu"), torch.bfloat16)


def own_head_problems(init: Path, target: Path, shape: TargetShape) -> Iterator[str]:
    """Report an embedding or head in the drafter of drafter.init that is not the target's.

    Some drafters repeat the target's embedding and head. Others have trained their own.
    """
    import torch

    from dflash.formats.weights import check_runnable
    from dflash.target.head import load_embedding_and_head

    check_runnable(init)
    for path in weight_files(init):
        with safe_open(path, "pt") as file:
            for name in sorted(TARGETS_OWN.keys() & set(file.keys())):
                shared = load_embedding_and_head(
                    target, shape.tied_head, torch.device("cpu"), torch.bfloat16
                )
                own, targets = file.get_tensor(name).bfloat16(), getattr(shared, TARGETS_OWN[name])
                if own.shape != targets.shape or not torch.allclose(own, targets, 0.02, 1e-4):
                    yield (
                        f"The drafter in {init} has a {name} of its own, and ours share the "
                        f"target's. To fine-tune its layers all the same, delete that tensor."
                    )
