"""Merging a LoRA adapter into its base. From then on the target is a model like any other."""

import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from dflash.errors import UserError
from dflash.sources import ADAPTER_WEIGHTS, NAMED_TEMPLATES, loaded_files
from dflash.target.model import load_model
from dflash.target.reference import TOLERANCE, logit_error


@torch.no_grad()
def merge(base: Path, adapter: Path, merged: Path, dtype: torch.dtype, trusted: bool) -> None:
    """Merge a LoRA adapter into its base, and save the model in the folder `merged`.

    It gets the base's tokenizer, which is the one that a server would use.
    """
    adapted = _apply(load_model(base, torch.device("cpu"), dtype, trusted), adapter)
    tokens = torch.arange(16)[None]
    unmerged = adapted(input_ids=tokens, use_cache=False).logits[0]
    model = adapted.merge_and_unload()
    error = logit_error(model(input_ids=tokens, use_cache=False).logits[0], unmerged)
    if not error <= TOLERANCE[dtype]:
        raise UserError(
            f"target.adapter: merging {adapter} moves its logits by {error:.1%}. Name a full "
            "fine-tuned model in target.model instead."
        )
    staged = merged.with_suffix(".next")
    for folder in (staged, merged):
        shutil.rmtree(folder, ignore_errors=True)
    model.generation_config = type(model.generation_config)()  # saving refuses many real ones
    model.save_pretrained(staged)
    (staged / "generation_config.json").unlink()
    for path in [*loaded_files(base), *base.glob(NAMED_TEMPLATES)]:
        copy = staged / path.relative_to(base)
        if ".safetensors" not in path.suffixes and not copy.exists():
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
    staged.rename(merged)


def _apply(model: Any, adapter: Path) -> Any:
    """Load a LoRA adapter onto the model, and refuse it if their weights do not match.

    peft itself only warns of weights that it cannot place, and runs the base.
    """
    from peft import PeftConfig, PeftModel, get_peft_model_state_dict

    remedy = "Check that its files are whole, and that target.model is the base it was trained on."
    try:
        with safe_open(adapter / ADAPTER_WEIGHTS, "pt") as file:
            stored = set(file.keys())
        settings = PeftConfig.from_pretrained(adapter)
        changes_head = any("lm_head" in name or "embed" in name for name in stored)
        if changes_head and not getattr(settings, "ensure_weight_tying", False):
            _untie(model)
        adapted = PeftModel.from_pretrained(model, adapter, torch_device="cpu")
    except (OSError, SafetensorError, ValueError, TypeError, KeyError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise UserError(f"target.adapter: {adapter} does not load ({cause}). {remedy}") from None
    if settings.peft_type != "LORA" or settings.alora_invocation_tokens:
        raise UserError(
            f"target.adapter: {adapter} is no LoRA that applies to every token. Name a full "
            "fine-tuned model in target.model instead."
        )
    placed = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    if stray := sorted(name for name in stored ^ placed.keys() if ".lora_" in name):
        raise UserError(
            f"target.adapter: {adapter} and the target differ in {len(stray)} weights, such as "
            f"{stray[0]}. {remedy}"
        )
    return adapted


def _untie(model: Any) -> None:
    """Untie the LM head from the embedding, so that merging into one does not change the other."""
    head = model.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight.clone())
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
