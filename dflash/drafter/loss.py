"""The whole training loss. For each draft slot of each block:

    weight * (cross-entropy of its label + the draft head's own loss + the probe's loss)

In decoding, a draft helps only if all before it are accepted, so earlier slots weigh more. The
weights are constants to the gradient. training/step.py divides by their sum over the whole step.
Only DFlash 2's draft head has a loss of its own, and not all recipes have a probe.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dflash.drafter.mask import Blocks
from dflash.drafter.model import Drafted, Drafter
from dflash.target.head import soft_cap

DPACE_ALPHA = 0.5
PROBE_WEIGHT = 6.0  # of its mean squared error, beside the cross-entropy

OnLogits = Callable[[Tensor], None] | None  # shown each chunk's logits, before they are gone
Bias = tuple[Tensor, Tensor]  # [slots, rank] and [tokens, rank]: their product joins the logits
# From hidden [slots, width] and labels [slots] to losses [slots]. With a shortlist of tokens, the
# labels are indices into it. training/backends.py chooses one for the device.
CrossEntropy = Callable[[Tensor, Tensor, Tensor | None, OnLogits, Bias | None], Tensor]


class RowLoss(NamedTuple):
    """A packed row's loss and its weight, each summed over the row's slots."""

    objective: Tensor  # what is differentiated
    logged: Tensor  # the same without the probe's loss
    weight: Tensor


def row_loss(
    drafter: Drafter,
    drafted: Drafted,
    states: Tensor,  # [row tokens, taps * width] the target's
    blocks: Blocks,
    weighting: str,
    cross_entropy: CrossEntropy,
) -> RowLoss:
    token_loss, head_loss = slot_losses(drafter, drafted.hidden, blocks, cross_entropy)
    if weighting == "dpace":
        weights = dpace_weights(token_loss, blocks.valid)
    else:
        weights = exponential_weights(blocks.valid)
    losses = token_loss + head_loss
    logged = (losses.detach() * weights).sum()
    if drafter.probe:
        losses = losses + PROBE_WEIGHT * probe_loss(drafter, drafted.probed, states, blocks)
    return RowLoss((losses * weights).sum(), logged, weights.sum())


def slot_losses(
    drafter: Drafter, hidden: Tensor, blocks: Blocks, cross_entropy: CrossEntropy
) -> tuple[Tensor, Tensor | float]:
    """The cross-entropy through the target's LM head, and the draft head's own loss."""
    shortlist, multiplier = blocks.shortlist, drafter.spec.output_multiplier
    listed = shortlist if len(shortlist) else None
    labels = blocks.labels if listed is None else torch.searchsorted(listed, blocks.labels)

    def of_labels(hidden: Tensor, on_logits: OnLogits = None, bias: Bias | None = None) -> Tensor:
        x = (hidden if multiplier == 1 else hidden * multiplier).flatten(0, 1)
        if bias and listed is not None:
            bias = bias[0], bias[1].index_select(0, listed)
        return cross_entropy(x, labels.flatten(), listed, on_logits, bias).view_as(labels)

    return drafter.draft_head.loss(hidden, blocks, of_labels)


def exponential_weights(valid: Tensor) -> Tensor:
    """The paper's loss weights, exp(-(k - 1) / gamma) for slot k. `valid` is [blocks, drafts]."""
    drafts = valid.shape[1]
    gamma = float(np.interp(drafts + 1, [8, 10, 16], [4, 5, 7]))  # by the block size
    return valid * torch.exp(-torch.arange(drafts, device=valid.device) / gamma)


def dpace_weights(token_loss: Tensor, valid: Tensor) -> Tensor:
    """D-PACE's loss weights: a slot weighs as much as the accepted length that rests on it.

    See arXiv 2605.18810.
    """
    acceptance = (1 - DPACE_ALPHA) * torch.exp(-token_loss.detach()) + DPACE_ALPHA  # smoothed
    reached = acceptance.cumprod(1) * valid
    return reached.flip(1).cumsum(1).flip(1)


def probe_loss(drafter: Drafter, hidden: Tensor, states: Tensor, blocks: Blocks) -> Tensor:
    """Feature distillation: from each slot, predict the target's state as it chose the label.

    A hidden state is a denser signal than a token, and it costs no capture: the states are in the
    row anyway, as the context of later blocks.
    """
    assert drafter.probe
    width = drafter.spec.hidden_size
    tap = max(0, len(drafter.spec.target_layer_ids) - 2)  # the last mostly repeats the label
    channels = slice(tap * width, (tap + 1) * width)
    scaled = states[:, channels] * drafter.context_scale[channels]
    wanted = F.rms_norm(scaled, [width]).to(hidden.dtype)[blocks.label_sources]
    predicted = F.linear(hidden, drafter.probe.weight.to(hidden.dtype))
    return (predicted - wanted).square().mean(-1, dtype=torch.float32)


class ChunkedCrossEntropy(torch.autograd.Function):
    """F.cross_entropy(hidden @ lm_head.T, labels), without ever holding all logits.

    The LM head is frozen, so a slot's gradient is known as soon as its logits are: the head's
    vectors averaged under the softmax, less the label's. That is kept in place of the logits, and
    nothing is computed twice. kernels/cross_entropy.py does the same on a GPU.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        lm_head: Tensor,
        labels: Tensor,
        chunk: int,
        on_logits: OnLogits = None,
        cap: float | None = None,
    ) -> Tensor:
        gradient, label_probabilities = lm_head[labels], []
        chunks = (tensor.split(chunk) for tensor in (hidden.detach(), labels[:, None], gradient))
        for x, label, x_gradient in zip(*chunks, strict=True):
            logits = soft_cap(x @ lm_head.T, cap)
            if on_logits:
                on_logits(logits)
            probabilities = logits.softmax(-1)
            label_probabilities.append(probabilities.gather(1, label)[:, 0])
            if cap:
                slope = 1 - (logits / cap).square()
                probabilities *= slope
                x_gradient *= slope.gather(1, label)
            x_gradient.addmm_(probabilities, lm_head, beta=-1)
        ctx.save_for_backward(gradient)
        return -torch.cat(label_probabilities).float().clamp(min=1e-37).log()

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = ctx.saved_tensors
        return gradient * weights[:, None].to(gradient.dtype), *[None] * 5


def biased_cross_entropy(
    hidden: Tensor, lm_head: Tensor, bias: Bias, labels: Tensor, cap: float | None
) -> Tensor:
    """Each slot's cross-entropy, with DSpark's low-rank `bias` added to the logits.

    The gradient of the bias's table needs the slots' weights, which follow from the losses. So each
    chunk's logits are computed again in the backward pass.
    """
    vectors, table = (part.to(hidden.dtype) for part in bias)

    def of_chunk(x: Tensor, vector: Tensor, label: Tensor) -> Tensor:
        logits = torch.addmm(soft_cap(x @ lm_head.T, cap), vector, table.T)
        return F.cross_entropy(logits, label, reduction="none").float()

    run = partial(checkpoint, of_chunk, use_reentrant=False, preserve_rng_state=False)
    chunks = (tensor.split(chunk_size(lm_head)) for tensor in (hidden, vectors, labels))
    return torch.cat([run(*chunk) for chunk in zip(*chunks, strict=True)])


def chunk_size(lm_head: Tensor) -> int:
    """The number of slots whose logits are held at once.

    Those take a GiB or two on a GPU, and far less on a CPU.
    """
    if not lm_head.is_cuda:
        return 512
    return max(2, 2**30 // (lm_head.itemsize * len(lm_head)) // 2048) * 2048
