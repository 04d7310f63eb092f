"""One training step: forward, loss and backward for each of its rows, then clip and update.

Gradients are summed over rows and ranks, and divided once by the sum of the slots' weights. So a
step is the same however its rows are spread over ranks.
"""

import logging
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dflash.config import Config
from dflash.drafter.dspark import MarkovHead, TiedMarkovHead
from dflash.drafter.layer import Attend
from dflash.drafter.loss import chunk_size, row_loss
from dflash.drafter.mask import Blocks, apply_window
from dflash.drafter.model import Drafted, Drafter, Probe, init_from_head
from dflash.drafter.precision import trains_in_fp8
from dflash.drafter.recipe import Recipe, choose_schedule
from dflash.drafter.spec import DrafterSpec, MaskSpec, row_flops
from dflash.formats.weights import load_drafter
from dflash.system.device import can_capture_cuda_graph, capture_cuda_graph, is_hopper
from dflash.target.head import EmbeddingAndHead
from dflash.training.backends import WIDE, choose_backends, compile_drafter, save_memory, use_fp8
from dflash.training.loader import Batch, Collator
from dflash.training.metrics import StepResult
from dflash.training.optimizer import Optimizer

log = logging.getLogger("dflash")

MAX_GRADIENT_NORM = 1.0
CUDA_GRAPH_FLOPS = 20e12  # a larger row takes over 50 ms on an H100, which hides kernel launches


class Trainer:
    def __init__(
        self,
        drafter: Drafter,
        shared: EmbeddingAndHead,  # the target's, frozen
        recipe: Recipe,
        compiled: bool,
        fp8: bool = False,
        node_peers: dist.ProcessGroup | None = None,
    ) -> None:
        self.drafter, self.shared, self.recipe, self.fp8 = drafter, shared, recipe, fp8
        self.backends = backends = choose_backends(
            drafter.spec, shared.head, fp8 and recipe.fp8_head
        )
        dtype = shared.head.dtype
        self.optimizer = Optimizer(drafter, recipe.muon, dtype, backends.gram, node_peers)
        if fp8:
            use_fp8(drafter)
        elif drafter.spec.hidden_size >= WIDE:
            save_memory(drafter)
        if compiled:
            compile_drafter(drafter)
        self.ranks = dist.get_world_size() if dist.is_initialized() else 1
        self.ddp = None
        if dist.is_initialized():
            # It starts by broadcasting the weights: unlike GPUs draw unlike ones from one seed.
            self.ddp = DistributedDataParallel(
                drafter, broadcast_buffers=False, gradient_as_bucket_view=True
            )
        self._sums = shared.head.new_zeros(2, dtype=torch.float32)  # weighted loss, weight
        self._tokens, self._flops = 0, 0.0

    def bind_gradients(self, empty: Batch) -> None:
        """Make the gradients views of DDP's buckets, as a first all-reduce does.

        Every rank must call it. Until then each row allocates its own gradients, for which there is
        no room beside loaded moments.
        """
        if self.ddp:
            self._forward_backward(empty.states, empty.blocks)
            self._zero_grad()
            self._sums.zero_()

    def accumulate(self, batch: Batch, last: bool = True) -> None:
        """Add a row's gradient. With a step's `last` row, the ranks all-reduce theirs."""
        with self.ddp.no_sync() if self.ddp and not last else nullcontext():
            self._forward_backward(batch.states, batch.blocks)
        self._tokens += batch.row.length
        self._flops += batch.flops

    def _forward_backward(self, states: Tensor, blocks: Blocks) -> None:
        drafted = self.forward(self.ddp or self.drafter, states, blocks)
        weighting, cross_entropy = self.recipe.slot_weights, self.backends.cross_entropy
        loss = row_loss(self.drafter, drafted, states[0], blocks, weighting, cross_entropy)
        loss.objective.backward()
        self._sums += torch.stack([loss.logged, loss.weight])

    def forward(self, model: nn.Module, states: Tensor, blocks: Blocks) -> Drafted:
        """Run the drafter over a row's blocks. `model` is the drafter, or its DDP wrapper."""
        keys = len(blocks.positions)

        def attention(mask: MaskSpec) -> Attend:
            return self.backends.attention(apply_window(blocks.kv_ranges, keys, mask), keys)

        embeddings = self.shared.embedding[blocks.tokens]
        return model(embeddings, blocks.size, states, blocks.positions[None], attention)

    def update(self, lr: float, stop: bool = False) -> StepResult:
        """Normalise, clip and apply the gradient, unless it is not finite.

        `stop` rides on the same all-reduce, so that all ranks stop after the same step.
        """
        gradients = [w.grad for w in self.drafter.parameters() if w.grad is not None]
        counts = torch.tensor([self._tokens, self._flops, stop], dtype=torch.float64)
        sums = torch.cat([self._sums.double(), counts.to(self._sums.device, non_blocking=True)])
        if self.ddp:
            dist.all_reduce(sums)
        figures = torch.cat([sums, nn.utils.get_total_norm(gradients)[None]])
        loss, weight, tokens, flops, stops, norm = figures.tolist()  # the one wait for the device
        scale = self.ranks / (weight or 1.0)  # DDP gives the mean over ranks
        result = StepResult(loss / (weight or 1.0), norm * scale, int(tokens), flops, stops > 0)
        if result.applied:
            clip = MAX_GRADIENT_NORM / max(result.gradient_norm, MAX_GRADIENT_NORM)
            self.optimizer.set(lr, scale * clip)
            self._optimizer_step()
        self._zero_grad()
        self._sums.zero_()
        self._tokens, self._flops = 0, 0.0
        return result

    def predict(self, states: Tensor, blocks: Blocks) -> Tensor:
        """The drafted tokens [blocks, drafts], for validation.

        The forward pass keeps gradients on, to run the graphs that training compiled.
        """
        hidden = self.forward(self.drafter, states, blocks).hidden.detach()
        lm_head = self.shared.head
        chunk = max(1, chunk_size(lm_head) // blocks.size)
        chunks = zip(hidden.split(chunk), blocks.anchors.split(chunk), strict=True)
        choose = self.drafter.draft_head.choose
        with torch.no_grad():
            return torch.cat([choose(x, F.linear(x, lm_head), anchors) for x, anchors in chunks])

    def _optimizer_step(self) -> None:
        self.optimizer.step()

    def _zero_grad(self) -> None:
        # Under DDP the gradients are its buckets. New ones would be a second copy.
        self.drafter.zero_grad(set_to_none=self.ddp is None)


class CudaGraphTrainer(Trainer):
    """A trainer that replays CUDA graphs, for small drafters whose kernels are launch-bound.

    It captures a row of each phase, and the update, as CUDA graphs. These read and write fixed
    addresses, so rows are copied into static buffers, and gradients stay allocated.
    """

    def capture_cuda_graphs(self, empty: Iterable[Batch]) -> None:
        """Capture the CUDA graphs of each phase's row and of the update.

        Call it before the first step, and before loading a state. `empty` has a row of each phase.
        """
        self._graphs: dict[tuple, tuple[list[Tensor], Callable[[], None]]] = {}
        self._gradients = []
        for weight in self.optimizer.weights.values():
            weight.grad = torch.zeros_like(weight)
            self._gradients.append(weight.grad)
        pool = torch.cuda.graph_pool_handle()

        def captured(work: Callable[[], None]) -> Callable[[], None]:
            return capture_cuda_graph(work, pool) if can_capture_cuda_graph(work) else work

        for batch in empty:
            buffers = [batch.states, *vars(batch.blocks).values()]
            work = partial(super()._forward_backward, batch.states, batch.blocks)
            self._graphs[tuple(buffer.shape for buffer in buffers)] = buffers, captured(work)
        self._replay_update = captured(super()._optimizer_step)
        for moment in self.optimizer.state().values():  # Adam has counted the trial runs
            moment.zero_()

    def _forward_backward(self, states: Tensor, blocks: Blocks) -> None:
        inputs = [states, *vars(blocks).values()]
        buffers, replay = self._graphs[tuple(tensor.shape for tensor in inputs)]
        torch._foreach_copy_(buffers, inputs)
        replay()

    def _optimizer_step(self) -> None:
        self._replay_update()

    def _zero_grad(self) -> None:
        torch._foreach_zero_(self._gradients)


def new_drafter(spec: DrafterSpec, recipe: Recipe, lm_head: Tensor) -> Drafter:
    """A new drafter on the LM head's device, with random weights from torch's global seed."""
    with lm_head.device:
        drafter = Drafter(spec)
        if recipe.init_from_head:
            init_from_head(drafter, lm_head)
        if recipe.probe:
            drafter.probe = Probe(spec.hidden_size, round(recipe.probe_depth * spec.layers))
        if recipe.tied_markov_head and isinstance(drafter.draft_head, MarkovHead):
            drafter.markov_head = TiedMarkovHead(spec, lm_head)
    return drafter


def build_trainer(
    config: Config,
    spec: DrafterSpec,
    shared: EmbeddingAndHead,
    init_folder: Path | None,
    compiled: bool,
    cuda_graphs: bool = False,  # only for a lone rank: an all-reduce cannot be captured
    node_peers: dist.ProcessGroup | None = None,
) -> tuple[Trainer, Collator]:
    """Build the trainer and its collator.

    Warmup and every drafter rank build them alike, so that their compiled graphs match.
    """
    train, schedule = config.train, choose_schedule(config)
    device, dtype = shared.head.device, shared.head.dtype
    torch.manual_seed(config.seed)
    drafter = new_drafter(spec, schedule.recipe, shared.head)
    if init_folder:
        drafter.load_state_dict(load_drafter(init_folder, device, torch.float32).state_dict())
    for layer in drafter.layers:
        layer.recompute = train.recompute
    collator = Collator(spec, train.row_tokens, train.row_slots, device, dtype, config.capture.fp8)

    contexts = [0] * (train.row_slots // spec.block_size)
    flops = row_flops(spec, train.row_tokens, contexts, spec.block_size, spec.vocab_size)
    launch_bound = device.type == "cuda" and flops < CUDA_GRAPH_FLOPS
    on_hopper = device.type == "cuda" and is_hopper()
    fp8 = trains_in_fp8(config, spec, on_hopper and dtype == torch.bfloat16)
    if fp8:
        log.info("The drafter trains in FP8.")
    if not (cuda_graphs and launch_bound) or train.recompute:
        return Trainer(drafter, shared, schedule.recipe, compiled, fp8, node_peers), collator
    trainer = CudaGraphTrainer(drafter, shared, schedule.recipe, compiled, fp8)
    trainer.capture_cuda_graphs(collator.batch([], phase, (0,)) for phase in schedule.phases)
    return trainer, collator
