"""Checking an engine against transformers' forward pass.

The `lossless` check cannot do that, since both of its sides are ours.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash.errors import UserError
from dflash.target.kv_cache import Prefill
from dflash.target.model import Target
from dflash.target.storing import wrong_states

LEAST_COSINE, COSINE_TIE = 0.97, 1e-4  # rounding can send a token to another expert
PROMPTS = (
    "The river rises in the hills, and reaches the sea after some three hundred miles.",
    "def mean(values):\n    return sum(values) / len(values)\n\nprint(mean([1, 2, 3]))",
    "A shop has 48 pens, and sells 17. How many are left? There are 31 left.",
)
# Of the median token's logits. In bf16, rounding alone gives a few hundredths.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}


@torch.no_grad()
def checked_target(model: Any, taps: Sequence[int], prompts: Sequence[Sequence[int]]) -> Target:
    """Make a `Target` of the model, and refuse it unless its logits match transformers' own.

    The same weights run first as transformers has them, so this needs no more memory.
    """
    inputs = [torch.tensor([prompt], device=model.device) for prompt in prompts]
    theirs = torch.cat([model(tokens, use_cache=False).logits[0] for tokens in inputs])
    target = Target(model, taps)
    ours = torch.cat([_logits(target, tokens) for tokens in inputs])
    error = logit_error(ours, theirs)
    if not theirs.isfinite().all():
        raise UserError(
            "The target's logits are not finite, even in transformers. Check that its files are "
            "whole, or set `dtype: float32`."
        )
    if not error <= TOLERANCE[target.dtype]:
        raise UserError(
            f"Our forward pass does not compute what this {target.config.model_type} target does: "
            f"its logits are {error:.1%} from transformers' own. Set target.model to one of the "
            "families in docs/targets.md."
        )
    return target


def logit_error(ours: Tensor, theirs: Tensor) -> float:
    """The relative error of `ours` against the logits `theirs`, at the median token."""
    ours, theirs = ours.float(), theirs.float()
    return float(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).median())


def _logits(target: Target, tokens: Tensor) -> Tensor:
    positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
    return target.logits(target.forward(tokens, positions, Prefill())[0][0])


def state_cosines(
    model: Any, taps: Sequence[int], prompts: Sequence[Sequence[int]], states: Tensor
) -> Tensor:
    """The cosine similarity of each tap of `states` to each layer's output in transformers.

    The result is [taps, layers], at the median token.
    """
    theirs = [layer_outputs(model, {"input_ids": torch.tensor([prompt])}) for prompt in prompts]
    return cosines_with(torch.cat(theirs, 1), taps, states)


@torch.no_grad()
def layer_outputs(model: Any, inputs: Mapping[str, Tensor]) -> Tensor:
    """Each layer's output in transformers for one prompt, as [layers, tokens, hidden]."""
    given = {
        name: one.to(model.device, model.dtype if one.is_floating_point() else None)
        for name, one in inputs.items()
    }
    run = model(**given, use_cache=False, output_hidden_states=True)
    return torch.cat(run.hidden_states[1:]).float()


def cosines_with(theirs: Tensor, taps: Sequence[int], states: Tensor) -> Tensor:
    by_tap = states.to(theirs.device).float().unflatten(1, (len(taps), -1)).unbind(1)
    return torch.stack([F.cosine_similarity(tap, theirs, -1).median(1).values for tap in by_tap])


def check_states(cosines: Tensor, taps: Sequence[int], engine: str) -> float:
    """Refuse an engine whose `state_cosines` are low. Gives the lowest of a tap with its layer.

    Neighbouring layers are alike, so each tap must also be nearest its own.
    """
    for tap, own in zip(taps, cosines, strict=True):
        if own[tap] < own.max() - COSINE_TIE:
            fault = f"nearer to layer {int(own.argmax())}'s than to layer {tap}'s"
            raise wrong_states(engine, fault)
        if not own[tap] >= LEAST_COSINE:
            fault = f"unlike transformers' at layer {tap} (cosine {own[tap]:.3f})"
            raise wrong_states(engine, fault)
    return float(cosines[range(len(taps)), taps].min())
