"""The recipes' optimizers: AdamW alone, or Muon on the weight matrices and AdamW on the rest.

Muon is SGD with momentum, whose update is orthogonalized by a Newton-Schulz iteration.
torch.optim.Muon always works in bf16, one matrix at a time. This one follows the run's dtype, so
that fp32 runs are reproducible, and batches matrices of one shape. The ranks of a node each
orthogonalize a share of them, and send it to the others. Every rank keeps all the momenta, so a
checkpoint is the same for any number of ranks.

The learning rate and the gradients' scale are tensors on the device, so that a CUDA graph can
capture an update. `Optimizer` puts them in every parameter group, as `lr` and `scale`.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dflash.drafter.recipe import Coefficients, MuonSettings

TOKEN_TABLES = re.compile("codebook|markov_w")  # a row for each token: they are left to AdamW
Gram = Callable[..., Tensor]  # `gram`, or a kernel that computes the same


def gram(x: Tensor, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    """x times its transpose. With a `beta`, x is symmetric, and this is alpha x² + beta x."""
    return torch.baddbmm(x, x, x, beta=beta, alpha=alpha) if beta else x @ x.mT


def newton_schulz(x: Tensor, coefficients: Coefficients, gram: Gram = gram) -> Tensor:
    """Orthogonalize matrices [count, rows, columns]: bring their singular values near 1."""
    tall = x.shape[1] > x.shape[2]
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for a, b, c in coefficients:
        factor = gram(gram(x.mT if tall else x), alpha=c, beta=b)
        x = torch.baddbmm(x, x, factor, beta=a) if tall else torch.baddbmm(x, factor, x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    def __init__(
        self,
        matrices: Mapping[str, Tensor],
        dtype: torch.dtype,
        settings: MuonSettings,
        gram: Gram = gram,
        peers: dist.ProcessGroup | None = None,
    ) -> None:
        shapes = defaultdict(list)
        for name, matrix in matrices.items():
            shapes[matrix.shape].append((name, matrix))
        firsts = accumulate(map(len, shapes.values()), initial=0)
        groups = zip(shapes.values(), firsts, strict=False)
        super().__init__([{"params": group, "first": first} for group, first in groups], {})
        self.peers = peers
        self.dtype, self.settings, self.gram = dtype, settings, gram

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        begun: Iterable[tuple[Tensor, list[Any]]] = map(self._updates, self.param_groups)
        if self.peers:  # each shape travels while the next is computed
            begun = list(begun)
        for group, (updates, transfers) in zip(self.param_groups, begun, strict=True):
            for transfer in transfers:
                transfer.wait()
            weights = group["params"]
            # This scale gives the update the size of AdamW's, so that both share a learning rate.
            scale = 0.2 * max(weights[0].shape) ** 0.5
            for name, weight, update in zip(group["param_names"], weights, updates, strict=True):
                factor = self.settings.lr_factors.get(
                    name.removesuffix(".weight").split(".")[-1], 1.0
                )
                weight.addcmul_(update, group["lr"], value=-scale * factor)

    def _updates(self, group: dict[str, Any]) -> tuple[Tensor, list[Any]]:
        """The orthogonalized updates for the matrices of one shape, and their pending transfers.

        The updates are complete once the transfers have ended.
        """
        weights = group["params"]
        updates = weights[0].new_empty(len(weights), *weights[0].shape, dtype=self.dtype)
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
        gradients = [weight.grad for weight in weights]
        momenta = [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_mul_(gradients, group["scale"])
        torch._foreach_lerp_(momenta, gradients, 1 - self.settings.momentum)
        torch._foreach_lerp_(gradients, momenta, self.settings.momentum)  # Nesterov
        torch._foreach_copy_(updates.unbind(), gradients)
        if not self.peers:
            return newton_schulz(updates, self.settings.coefficients, self.gram), []

        ranks, transfers = dist.get_process_group_ranks(self.peers), []
        first = group["first"] % len(ranks)  # so that no one rank gets every shape's remainder
        shares = zip(ranks[first:] + ranks[:first], updates.tensor_split(len(ranks)), strict=True)
        owners = {rank: share for rank, share in shares if len(share)}
        if (own := owners.get(dist.get_rank())) is not None:
            own.copy_(newton_schulz(own, self.settings.coefficients, self.gram))
        for rank, share in owners.items():
            transfers.append(dist.broadcast(share, rank, self.peers, async_op=True))
        return updates, transfers


class Adam(torch.optim.AdamW):
    """AdamW without weight decay, on gradients times the group's `scale`."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__(weights, weight_decay=0.0, fused=True)

    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        # The fused kernel is the same either way. Torch only checks that this flag is truthful.
        group["capturable"] = group["lr"].is_cuda and torch.cuda.is_current_stream_capturing()
        torch._foreach_mul_([weight.grad for weight in group["params"]], group["scale"])
        super().step()


class Optimizer:
    def __init__(
        self,
        model: nn.Module,
        muon: MuonSettings | None,
        dtype: torch.dtype,
        gram: Gram = gram,
        peers: dist.ProcessGroup | None = None,  # the ranks that share Muon's work
    ) -> None:
        self.weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
        matrices = {
            name: weight
            for name, weight in self.weights.items()
            if muon and weight.ndim == 2 and not TOKEN_TABLES.search(name)
        }
        others = [weight for name, weight in self.weights.items() if name not in matrices]
        self.parts = [Adam(others), *([Muon(matrices, dtype, muon, gram, peers)] if muon else [])]
        self.lr, self.scale = others[0].new_zeros(()), others[0].new_zeros(())
        for part in self.parts:
            for group in part.param_groups:
                group.update(lr=self.lr, scale=self.scale)

    def set(self, lr: float, scale: float) -> None:
        """Set the next update's learning rate, and the `scale` that multiplies its gradients."""
        self.lr.fill_(lr)
        self.scale.fill_(scale)

    def step(self) -> None:
        for part in self.parts:
            part.step()

    def state(self) -> dict[str, Tensor]:
        """The optimizer's moments, each keyed as `<weight's name>/<moment>`."""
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
            if moment not in held:
                held[moment] = torch.empty_like(value, device=weight.device)
            held[moment].copy_(value)  # in place, where a CUDA graph reads it
