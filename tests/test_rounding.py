"""What bf16 and FP8 do to a whole step, against fp32 and against a plain emulation of FP8."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import NamedTuple
from unittest.mock import patch

import pytest
import tiny
import torch
import torch.nn.functional as F

from dflash.drafter import layer
from dflash.drafter.recipe import PAPER, Phase
from dflash.system.device import is_hopper, open_device
from dflash.target.head import EmbeddingAndHead
from dflash.training.loader import Collator
from dflash.training.step import Trainer

SHARP, MILD = 1, 1 / 3  # factors on tiny.drafter's matrices, which are 7.5 times a fresh drafter's


class Step(NamedTuple):
    gradient: torch.Tensor
    loss: float
    fall: float  # of the loss, by the update

    def error(self, exact):
        return float((self.gradient - exact.gradient).norm() / exact.gradient.norm())


def rounded(x, dtype):
    scale = x.abs().max() / torch.finfo(dtype).max
    return (x / scale).to(dtype).float() * scale


@contextmanager
def emulated_fp8(drafter):
    """FP8 in the layers' matmuls as Micikevicius et al. give it (arXiv 2209.05433), in plain torch.

    Values are rounded to E4M3 and gradients to E5M2, each under the tightest scale for its tensor.
    """
    exact, covered = layer.project, set(drafter.layers.modules())

    def operand(x):
        return x + (rounded(x.detach(), torch.float8_e4m3fn) - x.detach())

    def project(x, *linears):
        if linears[0] not in covered:
            return exact(x, *linears)
        y = F.linear(operand(x), operand(torch.cat([linear.weight for linear in linears])))
        y.register_hook(lambda gradient: rounded(gradient, torch.float8_e5m2))
        return y

    with patch.object(layer, "project", project):
        yield


def step(factor, fp8=False, on_gpu=False, seed=0):
    """On a GPU, with our kernels in bf16. On the CPU, with dense attention, in fp32."""
    device, dtype = (open_device(True, 1), torch.bfloat16) if on_gpu else (tiny.CPU, torch.float32)
    drafter = tiny.drafter(head_dim=64, vocab_size=272, intermediate_size=128).to(device)
    for weight in drafter.parameters():
        weight.data *= factor if weight.ndim == 2 else 1
    tables = [F.pad(table, (0, 0, 0, 8)).bfloat16() for table in vars(tiny.tables()).values()]
    shared = EmbeddingAndHead(*(table.to(device, dtype) for table in tables))
    trainer = Trainer(drafter, shared, PAPER, compiled=on_gpu, fp8=fp8 and on_gpu)
    assert (trainer.backends.attention.__name__ == "RangeAttention") == on_gpu
    documents = tiny.documents([700, 40, 250], seed, torch.bfloat16)
    collator = Collator(drafter.spec, 1024, 512, device, torch.bfloat16)
    batch = collator.batch(documents, Phase(8), (0,))
    batch = replace(batch, states=batch.states.to(dtype))
    with emulated_fp8(drafter) if fp8 and not on_gpu else nullcontext():
        trainer.accumulate(batch)
        gradient = torch.cat([weight.grad.flatten().cpu() for weight in drafter.parameters()])
        loss = trainer.update(lr=1e-3).loss
        trainer.accumulate(batch)
        return Step(gradient, loss, loss - trainer.update(lr=0.0).loss)


@pytest.mark.parametrize(("factor", "least", "most"), [(SHARP, 0.25, 0.35), (MILD, 0.04, 0.08)])
def test_fp8s_rounding_alone_moves_a_gradient_by_a_quarter_where_attention_is_sharp(
    factor, least, most
):
    """So no kernel could keep within a quarter there, and ours is judged on milder weights."""
    errors = [step(factor, True, seed=seed).error(step(factor, seed=seed)) for seed in range(2)]
    assert least < max(errors) < most


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("fp8", "factor", "tolerance"), [(False, SHARP, 0.05), (True, MILD, 0.25)])
def test_a_whole_step_with_the_hopper_kernels_equals_the_plain_path(fp8, factor, tolerance):
    if not is_hopper():
        pytest.skip("needs an H100 or an H200")
    torch._dynamo.reset()
    ours, exact = step(factor, fp8, on_gpu=True), step(factor)
    assert ours.error(exact) < tolerance
    assert ours.error(exact) < 1.25 * step(factor, fp8=True).error(exact)
    assert ours.loss == pytest.approx(exact.loss, rel=tolerance / 10)
    assert ours.fall == pytest.approx(exact.fall, rel=tolerance) and ours.fall > 0
