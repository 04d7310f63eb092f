"""The drafter's shape, from the config and the target's, and the FLOPs of training it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from dflash.catalog.heads import HEADS, HeadKind
from dflash.config import AUTO_WINDOW, DrafterConfig
from dflash.errors import UserError
from dflash.target.spec import TargetShape

FIRST_DRAFT_SLOT = 1  # slot 0 of a block holds its anchor, and predicts nothing


class MaskSpec(NamedTuple):
    """How a layer narrows the attention mask: see mask.py."""

    window: int | None = None  # slots attend only to keys fewer than this many positions away
    causal: bool = False  # and to none of their block's later slots


@dataclass(frozen=True)
class DrafterSpec:
    layers: int
    block_size: int
    mask_token_id: int
    target_layer_ids: list[int]
    num_target_layers: int
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    rope_theta: float = 1e6  # old SGLang assumes this value
    norm_eps: float = 1e-6
    sliding_layers: list[int] = field(default_factory=list)
    sliding_window: int | None = None
    is_causal: bool | None = False  # None: the sliding layers are, and the others are not
    architecture: str = "dflash"  # its draft head's name in catalog/heads.py
    head: dict[str, int] = field(default_factory=dict)  # that head's sizes
    # Only in others' drafters:
    input_embedding_scale: float = 1.0
    output_multiplier: float = 1.0
    final_logit_softcapping: float | None = None
    attention_bias: bool = False
    sample_from_anchor: bool = False  # each slot drafts the next token, so one fewer is run
    rope_scaling: dict[str, Any] = field(default_factory=dict)

    @property
    def kind(self) -> HeadKind:
        return HEADS[self.architecture]

    @property
    def convolves(self) -> bool:
        """Whether the drafter's layers have convolutions within a block, as DFlash 2's do."""
        return "conv_kernel_size" in self.head

    def for_target(self, target: TargetShape) -> "DrafterSpec":
        """This spec with the target's depth filled in, which some trainers do not record."""
        return replace(self, num_target_layers=self.num_target_layers or target.layers)

    @property
    def full_layers(self) -> list[int]:
        """The layers that are exceptions to the window, if there is one."""
        others = [layer for layer in range(self.layers) if layer not in self.sliding_layers]
        return others if self.sliding_layers else []

    @property
    def reach(self) -> int:
        """The most positions that any layer attends back."""
        return max(mask.window or self.max_positions for mask in self.mask_specs)

    @property
    def mask_specs(self) -> list[MaskSpec]:
        full = MaskSpec(None, bool(self.is_causal))
        sliding = MaskSpec(self.sliding_window, self.is_causal is not False)
        return [sliding if i in self.sliding_layers else full for i in range(self.layers)]

    @property
    def has_sizes_for_fp8(self) -> bool:
        sizes = self.hidden_size, self.intermediate_size, self.head_dim, self.vocab_size
        return not any(size % 16 for size in sizes)

    @property
    def context_width(self) -> int:
        return len(self.target_layer_ids) * self.hidden_size

    @property
    def parameters(self) -> int:
        """The number of weights in the drafter's layers and its `fc`."""
        layer = 2 * self.head_dim * (self.heads + self.kv_heads) + 3 * self.intermediate_size
        return self.hidden_size * (self.layers * layer + self.context_width)


def default_taps(target_layers: int) -> list[int]:
    """The default target layers to tap: five, evenly spread from the second to the third from last.

    This is as in the paper.
    """
    first = min(1, target_layers - 2)
    top = max(target_layers - 3, first)
    return sorted({round(first + i * (top - first) / 4) for i in range(5)})


def choose_taps(config: DrafterConfig, target_layers: int) -> list[int]:
    """The target layers whose outputs are the context. Servers disagree on the last layer's."""
    last = target_layers - 2
    if last < 0:
        raise UserError("The target has one layer. Set target.model to one with at least two.")
    if config.target_layers == "auto":
        return default_taps(target_layers)
    if config.target_layers[-1] > last:
        raise UserError(
            f"drafter.target_layers names layer {config.target_layers[-1]}, but servers can tap "
            f"only layers 0 to {last} of this target. Choose among those, or set it to auto."
        )
    return config.target_layers


def design_drafter(
    config: DrafterConfig, target: TargetShape, spare_token: int | None
) -> DrafterSpec:
    """The spec of a new drafter, from the config and the target's shape.

    `spare_token` is one that the data never uses, if there is one. An `auto` window is its longest:
    train shortens it to what the corpus fills.
    """
    mask = spare_token if config.mask_token_id == "auto" else config.mask_token_id
    if mask is None or mask >= target.vocab_size:
        raise UserError(
            f"Set drafter.mask_token_id to a token that your data does not need, below the "
            f"target's vocabulary size of {target.vocab_size}."
        )
    sliding, window = set(range(config.layers)) - set(config.full_layers), config.sliding_window
    kind = HEADS[config.architecture]
    divisors = {name: math.gcd(kind.sizes[name], target.hidden_size) for name in kind.divisors}
    return DrafterSpec(
        layers=config.layers,
        block_size=config.block_size,
        mask_token_id=mask,
        target_layer_ids=choose_taps(config, target.layers),
        num_target_layers=target.layers,
        vocab_size=target.vocab_size,
        hidden_size=target.hidden_size,
        **_sizes(config, target),
        max_positions=target.max_positions,
        sliding_layers=sorted(sliding) if window else [],
        sliding_window=(AUTO_WINDOW if window == "auto" else window) or None,
        is_causal=config.causal,
        architecture=config.architecture,
        head={**kind.sizes, **divisors},
    )


def _sizes(config: DrafterConfig, target: TargetShape) -> dict[str, Any]:
    """The drafter's attention and MLP sizes: the config's, or by default the target's.

    The default differs if the target's heads are too large for our kernels or are no guide, as
    under latent attention, or if its MLP is one expert's.
    """
    sizes = {k: getattr(target, k) for k in ("intermediate_size", "heads", "kv_heads", "head_dim")}
    if target.head_dim > 128 or target.is_latent or not target.attention_layers:
        heads = min(32, max(4, target.hidden_size // 512 * 4))
        sizes |= {"heads": heads, "kv_heads": heads // 4, "head_dim": 128}
    if target.experts:
        sizes["intermediate_size"] = max(target.intermediate_size, 3 * target.hidden_size)
    sizes |= {key: given for key in sizes if (given := getattr(config, key)) != "auto"}
    if config.kv_heads == "auto":
        sizes["kv_heads"] = math.gcd(sizes["heads"], sizes["kv_heads"])
    if sizes["heads"] % sizes["kv_heads"]:
        raise UserError(f"Set drafter.kv_heads to a divisor of the {sizes['heads']} heads.")
    return sizes


def mismatches(spec: DrafterSpec, target: TargetShape) -> list[str]:
    """How a drafter that was made elsewhere differs from one for this target."""
    sizes = {
        "hidden size": (spec.hidden_size, target.hidden_size),
        "vocabulary": (spec.vocab_size, target.vocab_size),
        "number of target layers": (spec.num_target_layers, target.layers),
    }
    return [
        f"its {name} is {ours}, and the target's {theirs}"
        for name, (ours, theirs) in sizes.items()
        if ours != theirs
    ]


def beyond_its_training(spec: DrafterSpec, trained: int | None) -> str:
    """Advice for a drafter that attends further back than it was `trained` to. Otherwise empty.

    Where that is not known, a window is taken to have been trained.
    """
    if spec.reach <= (trained or spec.max_positions - 1):
        return ""
    if not trained:
        return (
            "It has a layer without a window, and how far it was trained is not known: beyond that "
            "it may collapse. Evaluate it on your longest prompts, or set drafter.sliding_window."
        )
    return (
        f"It attends further than it was trained to, and may collapse beyond {trained:,} tokens. "
        f"Train it with a drafter.sliding_window of at most {trained:,}, for every layer."
    )


def state_bytes(taps: int, hidden_size: int, itemsize: int, fp8: bool) -> int:
    """The stored size of one token's context: see tokens/states.py."""
    return taps * (hidden_size + 4 if fp8 else hidden_size * itemsize)


def row_flops(
    spec: DrafterSpec, tokens: int, contexts: Sequence[int], block_size: int, vocabulary: int
) -> float:
    """The forward and backward FLOPs of a row's `tokens`, and blocks with these context lengths.

    It is for model FLOP utilisation, so padding and recomputation do not count. Nor do the small
    parts that DFlash 2 and DSpark add.
    """
    hidden, blocks = spec.hidden_size, len(contexts)
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    slots, drafts = blocks * block_size, blocks * (block_size - FIRST_DRAFT_SLOT)
    weights = slots * hidden * (2 * queries + 3 * spec.intermediate_size)
    weights += (tokens + slots) * hidden * 2 * keys
    attention = 2 * queries * block_size * (sum(contexts) + slots)
    # fc needs no gradient for its input, and the head none for its weight.
    ends = hidden * (tokens * spec.context_width + drafts * vocabulary)
    return 6.0 * spec.layers * (weights + attention) + 4.0 * ends
