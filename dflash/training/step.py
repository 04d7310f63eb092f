"""One training step: gradients from a few rows, summed over ranks, then one update."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dflash.drafter import loss
from dflash.drafter.dflash2 import Candidates
from dflash.drafter.mask import Blocks, narrow
from dflash.drafter.model import Attend, Drafter, give_aids
from dflash.drafter.recipe import MuonSettings, Recipe
from dflash.drafter.spec import DrafterSpec, Reach, row_flops
from dflash.formats.weights import load_drafter
from dflash.planning.experiment import Experiment
from dflash.system.device import can_capture_cuda_graph, capture_cuda_graph
from dflash.target.head import Tables, load_tables
from dflash.training.backends import choose_kernels, compile_drafter
from dflash.training.loader import Batch, Batcher
from dflash.training.metrics import Outcome
from dflash.training.optimizer import Optimizer

MAX_GRADIENT_NORM = 1.0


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
        self.kernels = kernels = choose_kernels(drafter, tables.head, fp8)
        self.optimizer = Optimizer(drafter, muon, tables.head.dtype, kernels.adam, kernels.gram)
        self.weigh = loss.dpace_weights if muon else loss.decaying_weights
        if compiled:
            compile_drafter(drafter)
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


MOST_FLOPS = 20e12  # in a row: about 50 ms on an H100, which is enough to hide the launches

Replay = Callable[[], None]


def gains_by_replay(batcher: Batcher) -> bool:
    spec = batcher.spec
    contexts = np.zeros(batcher.row_slots // spec.block_size)
    flops = row_flops(spec, batcher.row_tokens, contexts, spec.block_size, spec.vocab_size)
    return batcher.device.type == "cuda" and flops < MOST_FLOPS


class ReplayingTrainer(Trainer):
    def record(self, empty: Iterable[Batch]) -> None:
        """Before the first step, and before loading a state. `empty` has a row of each shape."""
        self._rows: dict[tuple, tuple[list[Tensor], Replay]] = {}
        self._gradients = []
        for weight in self.drafter.parameters():
            weight.grad = torch.zeros_like(weight)
            self._gradients.append(weight.grad)
        pool = torch.cuda.graph_pool_handle()

        def recorded(work: Replay) -> Replay:
            return capture_cuda_graph(work, pool) if can_capture_cuda_graph(work) else work

        for batch in empty:
            inputs = _inputs(batch.states, batch.blocks)
            work = partial(super()._add_gradient, batch.states, batch.blocks)
            self._rows[_shapes(inputs)] = inputs, recorded(work)
        self._update = recorded(super()._apply)
        for moment in self.optimizer.state().values():  # Adam has counted the trial runs
            moment.zero_()

    def _add_gradient(self, states: Tensor, blocks: Blocks) -> None:
        inputs = _inputs(states, blocks)
        places, replay = self._rows[_shapes(inputs)]
        torch._foreach_copy_(places, inputs)
        replay()

    def _apply(self) -> None:
        self._update()

    def _drop_gradient(self) -> None:
        torch._foreach_zero_(self._gradients)


def _inputs(states: Tensor, blocks: Blocks) -> list[Tensor]:
    return [states, *vars(blocks).values()]


def _shapes(tensors: list[Tensor]) -> tuple:
    return tuple(tensor.shape for tensor in tensors)


def build(
    experiment: Experiment, spec: DrafterSpec, device: torch.device, replay: bool = False
) -> tuple[Trainer, Batcher]:
    """Only a lone rank may `replay`: the exchange of gradients cannot be recorded."""
    config, dtype = experiment.config, getattr(torch, experiment.dtype)
    tables = load_tables(experiment.target_folder, experiment.target_shape.tied_head, device, dtype)
    train, recipe = config.train, Recipe.of(config)
    torch.manual_seed(config.seed)
    with device:
        drafter = Drafter(spec)
    if experiment.start:
        drafter.load_state_dict(
            load_drafter(experiment.start.folder, device, torch.float32).state_dict()
        )
    elif recipe.aided:
        give_aids(drafter, tables.head)
    for layer in drafter.layers:
        layer.recomputes = train.recompute
    batcher = Batcher(spec, train.row_tokens, train.row_slots, device, dtype, config.capture.fp8)
    parts = drafter, tables, recipe.muon, experiment.compiles, train.fp8
    if not (replay and gains_by_replay(batcher)) or train.recompute:
        return Trainer(*parts), batcher
    trainer = ReplayingTrainer(*parts)
    trainer.record(batcher.batch([], shape, (0,)) for shape in recipe.shapes)
    return trainer, batcher
