"""The Triton kernels and FP8, against plain torch. With no GPU, Triton interprets them."""

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from dflash.drafter.mask import DenseAttention, apply_window
from dflash.drafter.recipe import FAST, Phase
from dflash.drafter.spec import MaskSpec
from dflash.kernels import cross_entropy, fp8
from dflash.kernels.attention import RangeAttention
from dflash.kernels.cross_entropy import Fp8Head, FusedCrossEntropy, Head, HopperHead, matmul_odds
from dflash.kernels.gram import symmetric_gram
from dflash.kernels.mlp import mlp
from dflash.system.device import compile_counts
from dflash.target import capture
from dflash.target.capture import Capturer
from dflash.target.model import Target
from dflash.tokens.excerpts import Excerpt
from dflash.tokens.shards import Document
from dflash.tokens.states import decode_states, encode_states
from dflash.training.backends import use_fp8
from dflash.training.optimizer import newton_schulz

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
# The interpreter has no bf16.
DTYPE, TOLERANCE, HEAD_DIM = (torch.bfloat16, 1e-2, 128) if GPU else (torch.float32, 1e-5, 16)


def error(ours, theirs):
    return ((ours.float() - theirs).norm() / theirs.norm()).item()


@pytest.mark.parametrize(
    ("lengths", "block_size", "mask_spec"),
    [
        ([300, 40, 150], 4, MaskSpec()),
        ([30, 400], 10, MaskSpec()),
        ([12], 16, MaskSpec()),
        ([], 16, MaskSpec()),
        ([30, 400], 10, MaskSpec(200, True)),
        ([30, 400], 16, MaskSpec(5)),
    ],
)
@pytest.mark.parametrize("head_dim", [64, 128] if GPU else [HEAD_DIM])
def test_attention_equals_dense_in_outputs_and_gradients(lengths, block_size, mask_spec, head_dim):
    batch = tiny.collator(512, 256).batch(tiny.documents(lengths), Phase(block_size), (0,))
    kv_ranges = apply_window(batch.blocks.kv_ranges, 768, mask_spec).to(DEVICE)
    torch.manual_seed(0)
    shapes = [(6, 256), (2, 768), (2, 768), (6, 256)]
    *inputs, dout = (torch.randn(1, *shape, head_dim).to(DEVICE, DTYPE) for shape in shapes)
    results = []
    for attention, dtype in ((RangeAttention, DTYPE), (DenseAttention, torch.float32)):
        leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
        out = attention(kv_ranges, 768)(*leaves)
        results.append([out, *torch.autograd.grad(out, leaves, dout.to(dtype))])
    assert max(map(error, *results)) < TOLERANCE


def cross_entropy_errors(head_class, dtype, vocabulary):
    torch.manual_seed(0)
    head = (torch.randn(vocabulary, 64) * 0.3 + 0.2).to(DEVICE, dtype)
    labels, weights = torch.randint(vocabulary, (48,), device=DEVICE), torch.rand(48, device=DEVICE)
    hidden = torch.randn(48, 64).to(DEVICE, dtype)
    hidden[:8] = 3 * (head[labels[:8]] - 0.2)  # slots that are sure and right
    exact = hidden.to(torch.float32, copy=True).requires_grad_()
    ours = FusedCrossEntropy.apply(hidden.requires_grad_(), head_class(head), labels, 32)
    theirs = F.cross_entropy(exact @ head.float().T, labels, reduction="none")
    gradients = (
        torch.autograd.grad(y @ weights, x)[0] for y, x in ((ours, hidden), (theirs, exact))
    )
    return error(ours, theirs), error(*gradients)


@pytest.mark.parametrize("head", [Head, HopperHead])
@pytest.mark.parametrize("vocabulary", [261, 40_000])
def test_fused_cross_entropy_equals_torchs(head, vocabulary):
    assert max(cross_entropy_errors(head, DTYPE, vocabulary)) < TOLERANCE


@pytest.mark.parametrize("kind", [Head, HopperHead])
def test_fused_cross_entropy_with_a_markov_bias_equals_torchs(kind):
    torch.manual_seed(0)
    hidden, head = (torch.randn(n, 64).mul(0.5).to(DEVICE, DTYPE) for n in (80, 261))
    bias = [torch.randn(n, 16, device=DEVICE).mul(0.5).requires_grad_() for n in (80, 261)]
    labels, weights = torch.randint(9, (80,), device=DEVICE), torch.rand(80, device=DEVICE)
    leaves = [hidden.requires_grad_(), *bias]
    ours = cross_entropy.fused_biased_cross_entropy(hidden, head, bias, labels, 32, kind)
    logits = hidden.float() @ head.float().T + bias[0] @ bias[1].T
    theirs = F.cross_entropy(logits, labels, reduction="none")
    results = ([y, *torch.autograd.grad(y @ weights, leaves)] for y in (ours, theirs))
    assert max(map(error, *results)) < TOLERANCE


def test_odds_from_the_product_cover_every_tile_and_pass_on_a_nan(monkeypatch):
    monkeypatch.setattr(cross_entropy, "BAND", 2)
    torch.manual_seed(0)
    hidden, head = (torch.randn(n, 200).mul(0.3).to(DEVICE, DTYPE) for n in (300, 601))
    labels = torch.randint(601, (300, 1), device=DEVICE)
    hidden[0, 0] = torch.nan
    odds, sums = matmul_odds(hidden, head, labels[:, 0])
    logits = hidden.float() @ head.float().T
    exact = (logits - logits.gather(1, labels)).exp().scatter(1, labels, 0)
    assert max(error(odds[1:], exact[1:]), error(sums[1:], exact[1:].sum(1))) < TOLERANCE
    assert sums[0].isnan()


@pytest.mark.parametrize("shape", [(400, 520), (520, 400), (256, 256)])
def test_mirrored_products_orthogonalize_as_whole_ones(shape):
    torch.manual_seed(0)
    x = torch.randn(2, *shape).to(DEVICE, DTYPE)
    coefficients = FAST.muon.coefficients[:2]
    ours = newton_schulz(x, coefficients, symmetric_gram)
    assert error(ours, newton_schulz(x.float(), coefficients)) < TOLERANCE


@pytest.mark.skipif(not GPU, reason="the interpreter rounds to FP8 wrongly")
def test_fp8_cross_entropy_is_near_torchs():
    assert max(cross_entropy_errors(Fp8Head, torch.bfloat16, 40_000)) < 0.04


@pytest.mark.parametrize("rows_with_gradient", [slice(None), slice(1, 8)])
def test_fp8_linear_is_near_the_exact_one(rows_with_gradient):
    torch.manual_seed(0)
    x, weight = torch.randn(256, 64, device=DEVICE), torch.randn(96, 64, device=DEVICE) * 0.02
    x[100] *= 6  # outside the sample
    dout = torch.zeros(256, 96, device=DEVICE)
    dout[rows_with_gradient].normal_(std=1e-6)
    results = []
    for linear, dtype in ((fp8.linear, torch.bfloat16), (F.linear, torch.float32)):
        leaves = x.to(dtype, copy=True).requires_grad_(), weight.clone().requires_grad_()
        out = linear(*leaves)
        results.append([out, *torch.autograd.grad(out, leaves, dout.to(dtype))])
    assert max(map(error, *results)) < 0.07


def test_the_mlps_kernels_are_exact_but_for_their_rounding(monkeypatch):
    for name in ("VALUES", "GRADIENTS"):
        monkeypatch.setattr(f"dflash.kernels.mlp.{name}", torch.float32)
    torch.manual_seed(0)
    wide = torch.randn(208, 160, device=DEVICE, requires_grad=True)
    dout, scales = torch.randn(208, 80, device=DEVICE), torch.tensor([2.0, 3, 5], device=DEVICE)
    active = F.silu(wide[:, :80]) * wide[:, 80:]
    (of_wide,) = torch.autograd.grad(active, wide, dout)
    forward = torch.ops.dflash.swiglu(wide.detach(), scales)
    ours = *forward, *torch.ops.dflash.swiglu_backward(forward[0], dout, scales)
    exact = wide / 2, active / 3, active / 3, of_wide / 5
    assert max(map(error, ours, exact)) < 1e-5


@pytest.mark.parametrize("rows_with_gradient", [slice(None), slice(1, 8), slice(0)])
@pytest.mark.parametrize(("slots", "width"), [(208, 80), (256, 256), *[(2048, 1536)] * GPU])
@pytest.mark.parametrize("compiled", [False, *[True] * GPU])
def test_the_fp8_mlp_is_near_the_exact_one(rows_with_gradient, slots, width, compiled):
    """The interpreter rounds to FP8 more coarsely than a GPU."""
    torch.manual_seed(0)
    x, dout = torch.randn(1, slots, 64, device=DEVICE), torch.zeros(1, slots, 64, device=DEVICE)
    dout[:, rows_with_gradient].normal_(std=1e-6)
    weights = [torch.randn(s, device=DEVICE) * 0.2 for s in ((width, 64), (width, 64), (64, width))]
    small = torch.compile(mlp, fullgraph=True, dynamic=False) if compiled else mlp

    def exact(x, gate, up, down):
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    results = []
    for run, dtype in ((small, torch.bfloat16), (exact, torch.float32)):
        leaves = [one.clone().requires_grad_() for one in (x.to(dtype), *weights)]
        out = run(*leaves)
        results.append([out, *torch.autograd.grad(out, leaves, dout.to(dtype))])
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() <= (0.15 if GPU else 0.2) * theirs.norm()


def test_the_last_fp8_mlp_takes_any_number_of_drafts(monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    drafter = tiny.drafter(intermediate_size=96).to(DEVICE)
    x = torch.randn(1, 128, 64, device=DEVICE)  # 12 blocks of 10, and so 108 drafts
    exact = drafter.draft_states(x, 10)
    use_fp8(drafter)
    assert 0 < error(drafter.draft_states(x.bfloat16(), 10), exact) < 0.15


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_fp8_shards_keep_small_layers_and_tokens_beside_large_ones(dtype):
    torch.manual_seed(0)
    exact = torch.randn(5, 2, 64) * torch.logspace(-3, 4, 10).view(5, 2, 1)
    stored = encode_states(exact.flatten(1).to(DEVICE, dtype), taps=2, fp8=True)
    assert stored.shape == (5, 2 * (64 + 4))
    back = decode_states(stored, 2, True, dtype).cpu().view(10, 64)
    assert max(map(error, back, exact.view(10, 64))) < 0.04
    assert not decode_states(torch.zeros_like(stored), 2, True, dtype).any()


@pytest.mark.parametrize(("family", "window"), [("qwen3", None), ("mistral", 50)])
def test_packed_capture_equals_each_document_alone_with_one_graph(family, window, monkeypatch):
    def target(device, dtype):
        model = tiny.language_model(family, sliding_window=window, head_dim=HEAD_DIM)
        return Target(model.to(device, dtype), [0, 1])

    reference = Capturer(target(tiny.CPU, torch.float32))
    if not GPU:  # trace the layers as on a GPU, but generate no code
        compile = torch.compile
        monkeypatch.setattr(torch, "compile", lambda f: compile(f, backend="aot_eager"))
        monkeypatch.setattr(capture, "can_pack", lambda _: True)
    torch._dynamo.reset()
    packed, before = Capturer(target(DEVICE, DTYPE)), compile_counts()["graphs"]
    for lengths in ([150, 5, 90], [20], [100, 200]):
        documents = [*map(Excerpt.whole, tiny.documents(lengths))]
        assert error(packed.states(documents).cpu(), reference.states(documents)) < 4 * TOLERANCE

    # A system prompt, a second turn, an earlier excerpt of that, and a stranger.
    rules, first, second, other = (one.tokens for one in tiny.documents([140, 30, 45, 70], seed=1))
    texts = [rules, first], [rules, second], [rules, second, first], [rules, other], [other]
    documents = [Document(own := np.concatenate(one), np.ones(len(own), bool)) for one in texts]
    excerpts = [Excerpt(one, 20 * n, 0, len(one.tokens)) for n, one in enumerate(documents[::-1])]
    alone = torch.cat([reference.states([Excerpt.whole(e.document)])[e.start :] for e in excerpts])
    read, states = [], packed.target.states
    packed.target.states = lambda tokens, *rest: (
        read.append(tokens.numel()) or states(tokens, *rest)
    )
    assert error(packed.states(excerpts).cpu(), alone) < 4 * TOLERANCE
    assert read == [512]  # of 835 tokens, 385 differ
    assert compile_counts()["graphs"] == before + 1
