"""The drafter's shape, worked out from the config and the target's."""

from dataclasses import dataclass

from dflash.config import DrafterConfig
from dflash.errors import UserError
from dflash.target.files import TargetShape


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

    @property
    def context_width(self) -> int:
        return len(self.target_layer_ids) * self.hidden_size


def choose_taps(config: DrafterConfig, target_layers: int) -> list[int]:
    """The target layers whose outputs are the context. Servers disagree on the last layer's."""
    last = target_layers - 2
    if last < 0:
        raise UserError("The target has one layer. Set target.model to one with at least two.")
    if config.target_layers == "auto":
        first, top = min(1, last), max(target_layers - 3, min(1, last))
        return sorted({round(first + i * (top - first) / 4) for i in range(5)})
    if config.target_layers[-1] > last:
        raise UserError(
            f"drafter.target_layers names layer {config.target_layers[-1]}, but servers can tap "
            f"only layers 0 to {last} of this target. Choose among those, or set it to auto."
        )
    return config.target_layers


def design(config: DrafterConfig, target: TargetShape, spare_token: int | None) -> DrafterSpec:
    """`spare_token` is one that the data never uses, if there is one."""
    mask = spare_token if config.mask_token_id == "auto" else config.mask_token_id
    if mask is None or mask >= target.vocab_size:
        raise UserError(
            f"Set drafter.mask_token_id to a token that your data does not need, below the "
            f"target's vocabulary size of {target.vocab_size}."
        )
    width = config.intermediate_size
    return DrafterSpec(
        layers=config.layers,
        block_size=config.block_size,
        mask_token_id=mask,
        target_layer_ids=choose_taps(config, target.layers),
        num_target_layers=target.layers,
        vocab_size=target.vocab_size,
        hidden_size=target.hidden_size,
        intermediate_size=target.intermediate_size if width == "auto" else width,
        heads=target.heads,
        kv_heads=target.kv_heads,
        head_dim=target.head_dim,
        max_positions=target.max_positions,
    )


def state_bytes(taps: int, hidden_size: int, itemsize: int, fp8: bool) -> int:
    """The stored size of one token's context: see data/states.py."""
    return taps * (hidden_size + 4 if fp8 else hidden_size * itemsize)
