"""One training step: gradients from a few rows, summed over ranks, then one update."""

import math
from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dflash.drafter import loss
from dflash.drafter.attention import narrow
from dflash.drafter.blocks import Blocks
from dflash.drafter.dflash2 import Candidates
from dflash.drafter.model import Drafter
from dflash.drafter.optimizer import MuonSettings, Optimizer
from dflash.drafter.parts import Attend
from dflash.specs.drafter import Reach
from dflash.target.tables import Tables
from dflash.training import tuning
from dflash.training.batches import Batch

MAX_GRADIENT_NORM = 1.0


@dataclass(frozen=True)
class Outcome:
    loss: float
    gradient_norm: float
    tokens: int
    flops: float
    stop: bool  # some rank was asked to stop

    @property
    def applied(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.gradient_norm)


class Trainer:
    def __init__(
        self,
        drafter: Drafter,
        tables: Tables,
        muon: MuonSettings | None,
        compiled: bool,
        fp8: bool = False,
    ) -> None:
        """With `muon` comes D-PACE; without, AdamW and the paper's weights."""
        self.drafter, self.tables = drafter, tables
        self.kernels = kernels = tuning.choose_kernels(drafter, tables.head, fp8)
        self.optimizer = Optimizer(drafter, muon, tables.head.dtype, kernels.adam, kernels.gram)
        self.weigh = loss.dpace_weights if muon else loss.decaying_weights
        if compiled:
            tuning.compile_drafter(drafter)
        self.ranks = dist.get_world_size() if dist.is_initialized() else 1
        self.model: nn.Module = drafter
        if self.ranks > 1:
            self.model = DistributedDataParallel(
                drafter, broadcast_buffers=False, gradient_as_bucket_view=True, init_sync=False
            )
        self._sums = tables.head.new_zeros(2, dtype=torch.float32)  # weighted loss, weight
        self._tokens, self._flops = 0, 0.0

    def accumulate(self, batch: Batch, last: bool = True) -> None:
        """Add a row's gradient. With a step's `last` row, the ranks exchange theirs."""
        local = isinstance(self.model, DistributedDataParallel) and not last
        with self.model.no_sync() if local else nullcontext():  # type: ignore[operator]
            self._add_gradient(batch.states, batch.blocks)
        self._tokens += batch.text.length
        self._flops += batch.flops

    def update(self, lr: float, stop: bool = False) -> Outcome:
        """Divide by the weight of all ranks' slots, clip, and apply, unless it is not finite."""
        gradients = [w.grad for w in self.drafter.parameters() if w.grad is not None]
        counts = torch.tensor([self._tokens, self._flops, stop], dtype=torch.float64)
        sums = torch.cat([self._sums.double(), counts.to(self._sums.device, non_blocking=True)])
        if self.ranks > 1:
            dist.all_reduce(sums)
        norm = nn.utils.get_total_norm(gradients)
        total, weight, tokens, flops, stops, size = torch.cat([sums, norm[None]]).tolist()
        scale = self.ranks / (weight or 1.0)  # DDP gives the mean over ranks
        outcome = Outcome(total / (weight or 1.0), size * scale, int(tokens), flops, stops > 0)
        if outcome.applied:
            clip = MAX_GRADIENT_NORM / max(outcome.gradient_norm, MAX_GRADIENT_NORM)
            self.optimizer.set(lr, scale * clip)
            self._apply()
        self._drop_gradient()
        self._sums.zero_()
        self._tokens, self._flops = 0, 0.0
        return outcome

    def predict(self, states: Tensor, blocks: Blocks) -> Tensor:
        """The drafted tokens [blocks, block size - 1], from the graphs that training compiled."""
        hidden, head = self._hidden(self.drafter, states, blocks).detach(), self.tables.head
        chunk = max(1, loss.chunk_size(head) // blocks.size)
        parts = (t.split(chunk) for t in (hidden, blocks.anchors))
        with torch.no_grad():
            drafts = [
                self.drafter.choose(slots, lambda x: F.linear(x, head), anchors)
                for slots, anchors in zip(*parts, strict=True)
            ]
        return torch.cat(drafts)

    def _add_gradient(self, states: Tensor, blocks: Blocks) -> None:
        hidden = self._hidden(self.model, states, blocks)
        losses, weights = self._losses(hidden, blocks)
        self._sums += torch.stack([(losses.detach() * weights).sum(), weights.sum()])
        if probe := self.drafter.probe:
            scale = self.drafter.context_scale
            losses = losses + probe.losses(hidden, states[0], scale, blocks.chosen_at)
        (losses * weights).sum().backward()

    def _apply(self) -> None:
        self.optimizer.step()

    def _drop_gradient(self) -> None:
        self.drafter.zero_grad()

    def _hidden(self, model: nn.Module, states: Tensor, blocks: Blocks) -> Tensor:
        """[blocks, block size - 1, width]"""
        keys = len(blocks.positions)

        def attention(reach: Reach) -> Attend:
            return self.kernels.attention(narrow(blocks.sight, keys, reach), keys)

        inputs = self.tables.embedding[blocks.tokens]
        hidden = model(inputs, blocks.size, states, blocks.positions[None], attention)
        return hidden.unflatten(0, blocks.labels.shape)

    def _losses(self, hidden: Tensor, blocks: Blocks) -> tuple[Tensor, Tensor]:
        """Each slot's loss and weight."""
        selector, labels = self.drafter.candidate_selector, blocks.labels
        multiplier, found = self.drafter.spec.output_multiplier, []
        observe = (lambda logits: found.append(selector.candidates(logits))) if selector else None
        scaled = hidden if multiplier == 1 else hidden * multiplier
        listed = blocks.shortlist if len(blocks.shortlist) else None
        places = labels if listed is None else torch.searchsorted(listed, labels)
        losses = self.kernels.cross_entropy(scaled.flatten(0, 1), places.flatten(), listed, observe)
        losses = losses.view_as(labels)
        weights = self.weigh(losses, blocks.valid)
        if selector:
            top, tokens = (
                torch.cat(c).unflatten(0, labels.shape) for c in zip(*found, strict=True)
            )
            candidates = Candidates(top, tokens if listed is None else listed[tokens])
            losses = losses + selector.losses(hidden, candidates, blocks.anchors, labels)
        return losses, weights
