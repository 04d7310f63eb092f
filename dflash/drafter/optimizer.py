"""The recipes' optimizers: AdamW alone, or Muon on linear maps and AdamW on the rest.

torch.optim.Muon always works in bf16, one matrix at a time. This one follows the run's dtype, so
that fp32 runs are reproducible, and batches matrices of one shape.

The rate and the gradients' scale are tensors on the device, so that an update can be recorded.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

MOMENTUM = 0.95
NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)] * 5


def orthogonalize(x: Tensor) -> Tensor:
    """Bring the singular values of wide matrices [count, rows, columns] near 1."""
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for a, b, c in NEWTON_SCHULZ:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[Tensor], dtype: torch.dtype) -> None:
        shapes = defaultdict(list)
        for matrix in matrices:
            shapes[matrix.shape].append(matrix)
        super().__init__(
            [{"params": group} for group in shapes.values()], {"lr": 0.0, "scale": 1.0}
        )
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            weights = group["params"]
            updates = weights[0].new_empty(len(weights), *weights[0].shape, dtype=self.dtype)
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
            gradients = [weight.grad for weight in weights]
            momenta = [self.state[weight]["momentum"] for weight in weights]
            torch._foreach_mul_(gradients, group["scale"])
            torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
            torch._foreach_lerp_(gradients, momenta, MOMENTUM)  # Nesterov
            torch._foreach_copy_(updates.unbind(), gradients)
            rows, columns = weights[0].shape
            updates = orthogonalize(updates.mT).mT if rows > columns else orthogonalize(updates)
            # This scale gives the update the size of AdamW's, so that both share a learning rate.
            rate = group["lr"] * (0.2 * max(rows, columns) ** 0.5)
            for weight, update in zip(weights, updates, strict=True):
                weight.addcmul_(update, rate, value=-1)


class Adam(torch.optim.AdamW):
    """AdamW without weight decay, on gradients times the group's `scale`."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__(weights, weight_decay=0.0, fused=True)

    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        torch._foreach_mul_([weight.grad for weight in group["params"]], group["scale"])
        super().step()


class Optimizer:
    def __init__(
        self, model: nn.Module, muon: bool, dtype: torch.dtype, adam: Callable[..., Any] = Adam
    ) -> None:
        self.weights = dict(model.named_parameters())
        matrices: list[Tensor] = []
        others: list[Tensor] = []
        for name, weight in self.weights.items():
            is_map = weight.ndim == 2 and not name.endswith("codebook")
            (matrices if muon and is_map else others).append(weight)
        self.parts = [adam(others), *([Muon(matrices, dtype)] if matrices else [])]
        self.lr, self.scale = others[0].new_zeros(()), others[0].new_zeros(())
        for part in self.parts:
            for group in part.param_groups:
                group.update(lr=self.lr, scale=self.scale)

    def set(self, lr: float, scale: float) -> None:
        """The next update will take the gradients times `scale`."""
        self.lr.fill_(lr)
        self.scale.fill_(scale)

    def step(self) -> None:
        for part in self.parts:
            part.step()

    def state(self) -> dict[str, Tensor]:
        """Every moment, as `<weight's name>/<moment>`."""
        return {
            f"{name}/{moment}": value
            for part in self.parts
            for name, weight in self.weights.items()
            for moment, value in part.state.get(weight, {}).items()
        }

    def load(self, state: Mapping[str, Tensor]) -> None:
        owners = {w: part for part in self.parts for g in part.param_groups for w in g["params"]}
        for key, value in state.items():
            name, moment = key.split("/")
            weight = self.weights[name]
            held = owners[weight].state[weight]
            if moment not in held:  # if it is, a recorded update may know its place
                held[moment] = torch.empty_like(value, device=weight.device)
            held[moment].copy_(value)
