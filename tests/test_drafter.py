"""The drafter, its mask and its loss, against plain implementations."""

import math
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask

from dflash.config import DrafterConfig
from dflash.drafter import loss
from dflash.drafter.dflash2 import Selector
from dflash.drafter.mask import DenseAttention, SparseAttention, apply_window, visible
from dflash.drafter.model import Drafter, expand_to_slots
from dflash.drafter.recipe import FAST, MUON, PAPER, Phase, Schedule
from dflash.drafter.spec import MaskSpec, choose_taps
from dflash.errors import UserError
from dflash.tokens.packing import PackedRow
from dflash.tokens.shards import Document
from dflash.training.optimizer import Muon, newton_schulz


def run(drafter, states, blocks):
    x = tiny.tables().embedding[blocks.tokens]
    keys = len(blocks.positions)

    def attention(mask_spec):
        return DenseAttention(apply_window(blocks.kv_ranges, keys, mask_spec), keys)

    return drafter(x, blocks.size, states, blocks.positions[None], attention).hidden.flatten(0, 1)


@pytest.mark.parametrize("kind", [{}, tiny.DFLASH2])
@pytest.mark.parametrize("seed", range(5))
def test_a_block_sees_only_its_own_documents_past(seed, kind):
    rng, collator, drafter = np.random.default_rng(seed), tiny.collator(), tiny.drafter(**kind)
    batch = collator.batch(tiny.documents([30, 45, 38], seed), Phase(8), (seed,))
    anchors = batch.row.draw_anchors(16, (seed,))
    which = rng.integers(16)
    anchor, slots = anchors[which], slice(7 * which, 7 * which + 7)
    start = anchor - batch.row.positions[anchor]
    expected = run(drafter, batch.states, batch.blocks)[slots]

    states = torch.randn_like(batch.states)
    states[0, start:anchor] = batch.states[0, start:anchor]
    tokens = rng.integers(256, size=128)
    tokens[anchor] = batch.row.tokens[anchor]
    text = PackedRow(tokens, batch.row.supervised, batch.row.positions, batch.row.length)
    blocks = collator.blocks(text, anchors, Phase(8))
    assert torch.equal(run(drafter, states, blocks)[slots], expected)

    for edge in (start, anchor - 1):
        changed = states.clone()
        changed[0, edge] += 1
        assert not torch.allclose(run(drafter, changed, blocks)[slots], expected)


def test_labels_follow_the_anchor_and_end_with_the_reply():
    first = Document(np.arange(10, 18), np.array([0, 1, 1, 1, 0, 0, 1, 1], bool))
    second = Document(np.arange(20, 23), np.ones(3, bool))
    text = PackedRow.of([first, second], 128)
    assert text.anchors().tolist() == [1, 2, 6, 8, 9]
    blocks = tiny.collator().blocks(text, text.anchors(), Phase(6))
    labels = [row[valid].tolist() for row, valid in zip(blocks.labels, blocks.valid, strict=True)]
    assert labels == [[12, 13], [13], [17], [21, 22], [22]] + [[]] * 16
    assert blocks.tokens[:3].tolist() == [tiny.SPARE, 11, 12]
    assert blocks.positions[128 + 24 : 128 + 30].tolist() == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("block_size", [4, 10, 16])
def test_sparse_tiles_are_those_that_torch_finds_from_the_whole_mask(block_size):
    batch = tiny.collator(1024, 512).batch(tiny.documents([700, 40, 250]), Phase(block_size), (0,))
    kv_ranges = batch.blocks.kv_ranges
    ours = SparseAttention(kv_ranges, 1536).mask
    theirs = create_block_mask(lambda b, h, q, k: visible(kv_ranges, q, k), 1, 1, 512, 1536, "cpu")

    def tiles(mask, kind):
        counts, indices = (getattr(mask, f"{kind}_{x}")[0, 0] for x in ("num_blocks", "indices"))
        return [sorted(row[:count].tolist()) for count, row in zip(counts, indices, strict=True)]

    assert any(tiles(theirs, "full_kv"))
    for kind in ("kv", "full_kv", "q", "full_q"):
        assert tiles(ours, kind) == tiles(theirs, kind)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_attention_backends_agree_with_a_plain_softmax():
    """Flex attention's gradients need a GPU: see test_gpu.py."""
    kv_ranges = tiny.collator().batch(tiny.documents([30, 45]), Phase(8), (0,)).blocks.kv_ranges
    torch.manual_seed(0)
    inputs = [torch.randn(1, h, n, 16, requires_grad=True) for h, n in [(4, 128), *[(2, 256)] * 2]]
    q, k, v = inputs
    seen = torch.zeros(128, 256, dtype=torch.bool)
    for row, (a, b, c, d) in zip(seen, kv_ranges.T, strict=True):
        row[a:b] = row[c:d] = True
    scores = (q @ k.repeat_interleave(2, 1).mT / 4).masked_fill(~seen, -math.inf)
    plain = scores.softmax(-1) @ v.repeat_interleave(2, 1)
    dense = DenseAttention(kv_ranges, 256)(q, k, v)
    torch.testing.assert_close(dense, plain)
    gradients = (torch.autograd.grad(out.square().sum(), inputs) for out in (dense, plain))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        sparse = SparseAttention(kv_ranges, 256)(q.detach(), k.detach(), v.detach())
    torch.testing.assert_close(sparse, plain)


@pytest.mark.parametrize("cap", [None, 2.0])
def test_chunked_cross_entropy_equals_torchs(cap):
    head = tiny.tables().head
    hidden, labels = torch.randn(50, 64, requires_grad=True), torch.randint(264, (50,))
    weights = torch.rand(50)
    ours = loss.ChunkedCrossEntropy.apply(hidden, head, labels, 16, None, cap)
    logits = cap * (hidden @ head.T / cap).tanh() if cap else hidden @ head.T
    theirs = F.cross_entropy(logits, labels, reduction="none")
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(x @ weights, hidden) for x in (ours, theirs)))


def test_slot_weights():
    losses = -torch.tensor([[1.0, 0.5, 0.2]], requires_grad=True).log()
    weights = loss.dpace_weights(losses, torch.tensor([[True, True, False]]))
    assert weights.tolist() == [pytest.approx([1 + 0.75, 0.75, 0])]
    assert not weights.requires_grad
    for block_size, gamma in [(16, 7), (10, 5), (8, 4)]:
        decayed = loss.exponential_weights(torch.ones(1, block_size - 1, dtype=torch.bool))
        assert decayed[0, :2].tolist() == pytest.approx([1, math.exp(-1 / gamma)])


@pytest.mark.parametrize("shape", [(32, 48), (48, 32)])
def test_muon_follows_torchs(shape):
    torch.manual_seed(0)
    ours, other, theirs = (torch.zeros(shape, requires_grad=True) for _ in range(3))
    muon = Muon({"other": other, "ours": ours}, torch.float32, MUON.muon)
    muon.param_groups[0].update(lr=torch.tensor(0.01), scale=torch.tensor(1.0))
    reference = torch.optim.Muon([theirs], 0.01, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    for _ in range(4):
        theirs.grad, other.grad = torch.randn(shape), 100 * torch.randn(shape)
        ours.grad = theirs.grad.clone()
        muon.step()
        reference.step()
    assert (ours - theirs).norm() < 0.03 * theirs.norm()  # torch's works in bf16


def test_four_polynomials_bring_singular_values_near_one():
    torch.manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(rows, 32)).Q for rows in (48, 32))
    values = torch.logspace(0, -2.2, 32)
    made = newton_schulz(((left * values) @ right.T)[None], FAST.muon.coefficients)[0]
    torch.testing.assert_close(left.T @ made @ right, torch.eye(32), atol=0.24, rtol=0)


def test_the_mask_tokens_gradient_is_summed_accurately_in_bf16():
    distinct = torch.zeros(1 + 512, 8, dtype=torch.bfloat16, requires_grad=True)
    expand_to_slots(distinct, 8, 4096).sum().backward()
    assert distinct.grad[:, 0].tolist() == [7 * 512] + [1] * 512


def test_schedules():
    fast, paper = (
        Schedule(replace(FAST, lr=1.0), 100, 16),
        Schedule(replace(PAPER, lr=1.0), 100, 16),
    )
    short, middle, whole = fast.phases
    assert fast.phases == [(4, True), (8, True), (16, False)]
    assert list(map(fast.phase_at, (70, 71, 92, 93, 100))) == [short, middle, middle, whole, whole]
    assert Schedule(replace(FAST, lr=1.0), 100, 3).phases == [(3, True), (3, False)]
    assert [fast.lr_at(step) for step in (1, 4, 51, 76, 100)] == [0.25, 1, 1, 0.5, 0.02]
    assert paper.phases == [paper.phase_at(1)] == [whole]
    assert [paper.lr_at(step) for step in (4, 52, 100)] == pytest.approx([1, 0.5, 0], abs=0.01)


def test_the_muon_recipe_and_a_warm_start_keep_whole_blocks():
    muon, warm = Schedule(replace(MUON, lr=1.0), 100, 16), Schedule(FAST.for_fine_tuning(), 100, 16)
    assert MUON.muon and not MUON.scale_context
    assert muon.lr_at(52) == pytest.approx(0.5, abs=0.01)
    assert muon.phases == warm.phases == [Phase(16)]


@pytest.mark.parametrize(
    "mask_spec", [MaskSpec(3), MaskSpec(20), MaskSpec(3, True), MaskSpec(None, True)]
)
def test_windows_and_causal_blocks_follow_positions(mask_spec):
    blocks = tiny.collator().batch(tiny.documents([30, 45]), Phase(10), (0,)).blocks
    slot, key = torch.arange(128)[:, None], torch.arange(256)
    ahead = blocks.positions - blocks.positions[128:, None]
    expected = visible(blocks.kv_ranges, slot, key) & (ahead.abs() < (mask_spec.window or 999))
    expected &= (ahead <= 0) | (not mask_spec.causal)
    assert torch.equal(visible(apply_window(blocks.kv_ranges, 256, mask_spec), slot, key), expected)


def test_dflash2_starts_as_dflash():
    second, first = Drafter(tiny.spec(**tiny.DFLASH2)), Drafter(tiny.spec())
    second.load_state_dict(first.state_dict(), strict=False)
    batch, head = (
        tiny.collator().batch(tiny.documents([30, 45]), Phase(8), (0,)),
        tiny.tables().head,
    )
    hidden = [
        run(drafter, batch.states, batch.blocks).view(16, 7, 64) for drafter in (first, second)
    ]
    torch.testing.assert_close(*hidden)
    drafts = second.draft_head.choose(hidden[0], hidden[0] @ head.T, batch.blocks.anchors)
    assert torch.equal(drafts, (hidden[0] @ head.T).argmax(-1))


@pytest.mark.parametrize("vocabulary", [264, 4096, 4097])
def test_candidates_are_the_top_k(vocabulary):
    logits = torch.randn(5, 3, vocabulary, generator=torch.Generator().manual_seed(0))
    logits[0, 0, 8:12] += 9  # all in one run
    found = Selector(tiny.spec(**tiny.DFLASH2)).candidates(logits)
    torch.testing.assert_close(tuple(found), tuple(logits.topk(4)))


def test_taps_are_ones_that_every_server_reads_alike():
    assert choose_taps(DrafterConfig(), 30) == [1, 8, 14, 20, 27]
    assert choose_taps(DrafterConfig(), 36) == [1, 9, 17, 25, 33]
    for layers in range(2, 10):
        taps = choose_taps(DrafterConfig(), layers)
        assert taps == sorted(set(taps)) and 0 <= taps[0] <= taps[-1] <= layers - 2
    assert choose_taps(DrafterConfig(target_layers=[4, 2, 4]), 6) == [2, 4]
    with pytest.raises(UserError, match="only layers 0 to 4"):
        choose_taps(DrafterConfig(target_layers=[5]), 6)
