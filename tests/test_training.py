"""A training step, checkpoints, and what training measures."""

import copy
import itertools
import json
import operator
from functools import partial
from unittest import mock

import numpy as np
import pytest
import tiny
import torch
import torch.distributed as dist
import torch.nn.functional as F

from dflash.drafter.loss import probe_loss, slot_losses
from dflash.drafter.mask import DenseAttention
from dflash.drafter.model import Drafter, Probe, init_from_head
from dflash.drafter.recipe import FAST, FASTER, PAPER, Phase
from dflash.errors import UserError
from dflash.formats.weights import load_drafter, save_drafter
from dflash.system.device import compile_counts
from dflash.training import checkpoints
from dflash.training.checkpoints import Checkpoint
from dflash.training.metrics import Pace, append_metrics, cut_metrics, read_metrics
from dflash.training.optimizer import Optimizer, gram
from dflash.training.step import Trainer, new_drafter
from dflash.training.validation import acceptance_length, context_scale, count_verify_steps


def row(seed, dtype=torch.float32, lengths=(40, 50)):
    return tiny.collator(dtype=dtype).batch(tiny.documents(lengths, seed, dtype), Phase(8), (seed,))


def step(trainer, *batches, lr=1e-3):
    for batch in batches:
        trainer.accumulate(batch)
    return trainer.update(lr)


def losses_of(trainer, hidden, blocks):
    return sum(slot_losses(trainer.drafter, hidden, blocks, trainer.backends.cross_entropy))


def test_the_paper_recipe_equals_a_plain_implementation():
    drafter, tables = tiny.drafter(), tiny.tables()
    plain = copy.deepcopy(drafter)
    trainer = Trainer(drafter, tables, PAPER, compiled=False)
    optimizer = torch.optim.AdamW(plain.parameters(), 1e-3, weight_decay=0)
    for seed in range(3):
        batches, total, weight = [row(seed), row(seed + 10, lengths=[12])], 0, 0
        for batch in batches:
            blocks = batch.blocks
            x, attention = (
                tables.embedding[blocks.tokens],
                lambda _, kv_ranges=blocks.kv_ranges: DenseAttention(kv_ranges, 256),
            )
            hidden = plain(x, 8, batch.states, blocks.positions[None], attention).hidden
            losses = F.cross_entropy((hidden @ tables.head.T).mT, blocks.labels, reduction="none")
            weights = blocks.valid * torch.exp(-torch.arange(7) / 4)
            total, weight = total + (losses * weights).sum(), weight + weights.sum()
        (total / weight).backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        result = step(trainer, *batches)
        assert result.loss == pytest.approx((total / weight).item(), rel=1e-5)
        assert result.gradient_norm == pytest.approx(norm.item(), rel=1e-4)
    torch.testing.assert_close(drafter.state_dict(), plain.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", [{}, tiny.DFLASH2])
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.full)])
def test_recomputed_activations_give_the_same_gradients(kind, compiled, monkeypatch):
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend="aot_eager_decomp_partition")
    )
    gradients, saved = [], []
    for recompute in (False, True):
        drafter = tiny.drafter(**kind)
        for layer in drafter.layers:
            layer.recompute = recompute
        trainer, sizes = Trainer(drafter, tiny.tables(), FAST, compiled and recompute), []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x, sizes=sizes: sizes.append(x.numel()) or x, lambda x: x
        ):
            trainer.accumulate(row(0))
        gradients.append([weight.grad for weight in drafter.parameters()])
        saved.append(sum(sizes))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
    assert saved[1] < 0.6 * saved[0]


@pytest.mark.parametrize("recompute", [False, True])
def test_a_wide_drafter_keeps_less_for_the_same_gradients(recompute, monkeypatch):
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend="aot_eager_decomp_partition")
    )
    gradients, saved = [], []
    for wide in (65, 64):
        torch._dynamo.reset()
        monkeypatch.setattr("dflash.training.step.WIDE", wide)
        drafter, sizes = tiny.drafter(), []
        for layer in drafter.layers:
            layer.recompute = recompute
        trainer = Trainer(drafter, tiny.tables(), FAST, True)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x, sizes=sizes: sizes.append(x.numel()) or x, lambda x: x
        ):
            trainer.accumulate(row(0))
        gradients.append([weight.grad for weight in drafter.parameters()])
        saved.append(sum(sizes))
    torch.testing.assert_close(*gradients)
    assert saved[1] <= saved[0] * (1 if recompute else 0.95)


def test_after_warmup_no_row_brings_a_new_shape_or_graph(monkeypatch):
    """So the memory that warmup needed is enough, too."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    torch._dynamo.reset()
    collator = tiny.collator()
    trainer = Trainer(tiny.drafter(sliding_layers=[0], sliding_window=9), tiny.tables(), FAST, True)
    warm = {size: collator.random(Phase(size), 64, prompt=16) for size in (4, 8)}
    step(trainer, *warm.values())
    graphs = compile_counts()["graphs"]
    for size, lengths in itertools.product(warm, ([], [5], [128], [9] * 14)):
        batch = collator.batch(tiny.documents(lengths), Phase(size), (0,))
        shapes = (
            [t.shape for t in (b.states, *vars(b.blocks).values())] for b in (batch, warm[size])
        )
        assert operator.eq(*shapes) and step(trainer, batch).applied
    acceptance_length(trainer, [row(0)], collator)
    assert compile_counts()["graphs"] == graphs > 0


def test_the_selectors_loss_equals_a_plain_one():
    drafter, batch, head = tiny.drafter(**tiny.DFLASH2), row(0), tiny.tables().head
    trainer, selector = (
        Trainer(drafter, tiny.tables(), FAST, False),
        drafter.candidate_selector,
    )
    hidden = trainer.forward(drafter, batch.states, batch.blocks).hidden
    labels = batch.blocks.labels
    logits = hidden @ head.T
    labels[::2] = logits.topk(3).indices[::2, :, 2]
    expected = F.cross_entropy(logits.mT, labels, reduction="none")
    for block, slot in np.ndindex(labels.shape):
        top, tokens = logits[block, slot].topk(4)
        before = labels[block, slot - 1] if slot else batch.blocks.tokens[1 + block]
        query = selector.predecessor_codebook[before] * selector.hidden_projection(
            hidden[block, slot]
        )
        scores = top + selector.successor_codebook[tokens] @ query
        expected[block, slot] -= scores.log_softmax(0)[tokens == labels[block, slot]].sum()
    torch.testing.assert_close(losses_of(trainer, hidden, batch.blocks), expected)


@pytest.mark.parametrize("kind", [{}, tiny.DFLASH2])
def test_a_shortlist_equals_a_head_that_rules_out_all_other_tokens(kind):
    documents, drafter, tables = tiny.documents([30, 20]), tiny.drafter(**kind), tiny.tables()
    short, whole = (tiny.collator().batch(documents, Phase(8, on), (0,)) for on in (True, False))
    listed, own = set(short.blocks.shortlist.tolist()), set(short.row.tokens.tolist())
    assert len(listed) == 128 and own < listed and short.flops < whole.flops
    others = sorted(set(range(tiny.VOCABULARY)) - listed)
    assert max(listed - own) < others[0]
    hidden = torch.rand(16, 7, 64) + 0.1
    losses = losses_of(Trainer(drafter, tables, PAPER, False), hidden, short.blocks)
    tables.head[others] = -100.0
    expected = losses_of(Trainer(drafter, tables, PAPER, False), hidden, whole.blocks)
    torch.testing.assert_close(losses, expected)
    assert torch.equal(short.blocks.valid, whole.blocks.valid)


@pytest.mark.parametrize(("layers", "before"), [(1, 1), (2, 1), (5, 3)])
def test_fasters_probe_teaches_only_the_layers_before_it(layers, before):
    tables, batch = tiny.tables(), row(0)
    drafter = new_drafter(tiny.spec(layers=layers), FASTER, tables.head)
    drafted = Trainer(drafter, tables, FASTER, False).forward(drafter, batch.states, batch.blocks)
    probe_loss(drafter, drafted.probed, batch.states[0], batch.blocks).sum().backward()
    taught = [layer.mlp.down_proj.weight.grad is not None for layer in drafter.layers]
    assert taught == [True] * before + [False] * (layers - before)


def test_the_probe_is_taught_the_state_before_each_label_and_is_not_exported(tmp_path):
    drafter, tables, batch = tiny.drafter(), tiny.tables(), row(0)
    drafter.probe = Probe(64)
    drafter.context_scale.uniform_(0.5, 2)
    trainer, blocks = Trainer(drafter, tables, PAPER, False), batch.blocks
    hidden = trainer.forward(drafter, batch.states, blocks).hidden.detach()
    weight, total = drafter.probe.weight.detach().requires_grad_(), 0
    for block, slot in blocks.valid.nonzero().tolist():
        place = blocks.kv_ranges[1, 8 * block] + slot
        assert batch.row.tokens[place + 1] == blocks.labels[block, slot]
        state = (batch.states[0, place] * drafter.context_scale)[:64]
        error = weight @ hidden[block, slot] - state / state.square().mean().sqrt()
        total = total + 6 * error.square().mean() * np.exp(-slot / 4)
    total.backward()
    trainer.accumulate(batch)
    torch.testing.assert_close(drafter.probe.weight.grad, weight.grad)
    count = save_drafter(tmp_path, drafter.spec, drafter.state_dict(), "float32")
    assert count == sum(
        w.numel() for w in load_drafter(tmp_path, tiny.CPU, torch.float32).parameters()
    )


def test_a_tied_markov_head_is_exported_as_a_plain_one_that_computes_the_same(tmp_path):
    tables, batch = tiny.tables(), row(0)
    drafter = new_drafter(tiny.spec(**tiny.DSPARK), FAST, tables.head)
    tied = Trainer(drafter, tables, FAST, False)
    for _ in range(5):
        step(tied, batch, lr=3e-2)
    assert not any("markov_w2" in moment for moment in tied.optimizer.state())
    drafts = tied.predict(batch.states, batch.blocks)
    drafter.markov_head.markov_w2.weight.zero_()  # as if it had not been read since the last step
    save_drafter(tmp_path, drafter.spec, drafter.state_dict(), "float32")
    exported = load_drafter(tmp_path, tiny.CPU, torch.float32).requires_grad_()
    plain = Trainer(exported, tables, FAST.for_fine_tuning(), False)
    hidden = tied.forward(drafter, batch.states, batch.blocks).hidden
    losses = [losses_of(trainer, hidden, batch.blocks) for trainer in (tied, plain)]
    torch.testing.assert_close(*losses)
    assert plain.predict(batch.states, batch.blocks).equal(drafts)
    exported.markov_head.markov_w2.weight.data.zero_()
    assert losses_of(plain, hidden, batch.blocks).mean() > losses[0].mean() + 0.01


def test_a_new_drafters_logits_spread_alike_whatever_the_heads_size():
    for size in (0.1, 10):
        drafter, head = Drafter(tiny.spec()), tiny.tables().head * size + 3
        init_from_head(drafter, head)
        logits = drafter.norm(torch.randn(200, 64)) @ head.T
        assert logits.std(1).mean().item() == pytest.approx(1.2, rel=0.05)


def test_padding_blocks_and_empty_rows_weigh_nothing():
    documents, results = tiny.documents([12]), []
    for slots, empty_rows in [(128, 0), (512, 1)]:
        collator = tiny.collator(row_slots=slots)
        batches = [
            collator.batch(documents, Phase(8), (0,)),
            *[collator.batch([], Phase(8), (0,))] * empty_rows,
        ]
        results.append(step(Trainer(tiny.drafter(), tiny.tables(), FAST, False), *batches))
    assert results[0].applied
    assert results[1].loss == pytest.approx(results[0].loss)
    assert results[1].gradient_norm == pytest.approx(results[0].gradient_norm, rel=1e-5)


@pytest.mark.parametrize("recipe", [FAST, PAPER])
def test_a_non_finite_update_leaves_no_trace(recipe):
    hit, clean = (Trainer(tiny.drafter(), tiny.tables(), recipe, False) for _ in range(2))
    poisoned = row(5)
    poisoned.states[0, 3, 0] = torch.inf
    step(hit, row(0))
    assert not step(hit, poisoned).applied
    step(hit, row(1))
    for seed in (0, 1):
        step(clean, row(seed))
    torch.testing.assert_close(hit.drafter.state_dict(), clean.drafter.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("recipe", "kind"), [(FAST, {}), (PAPER, {}), (FAST, tiny.DSPARK), (FASTER, tiny.DSPARK)]
)
def test_bf16_training_keeps_fp32_state_across_a_resume(recipe, kind, tmp_path):
    bf16, spec = torch.bfloat16, tiny.spec(**kind)
    tables = tiny.tables(bf16)
    first, second = (
        Trainer(new_drafter(spec, recipe, tables.head), tables, recipe, False) for _ in "ab"
    )
    start = first.drafter.norm.weight.detach().clone()
    step(first, row(0, bf16), lr=1e-4)  # far below bf16's spacing at 1.0
    saved = Checkpoint({"step": 1}, first.drafter.state_dict(), first.optimizer.state())
    checkpoints.save(tmp_path, saved, keep=2)
    loaded = checkpoints.latest(tmp_path)
    second.drafter.load_state_dict(loaded.weights)
    second.optimizer.load(loaded.moments)
    for trainer in (first, second):
        step(trainer, row(1, bf16), lr=1e-4)
    state = second.drafter.state_dict() | second.optimizer.state()
    assert {tensor.dtype for tensor in state.values()} == {torch.float32}
    assert (second.drafter.norm.weight != start).all()
    expected = first.drafter.state_dict() | first.optimizer.state()
    torch.testing.assert_close(state, expected, atol=0, rtol=0)


def save_steps(folder, steps):
    for number in steps:
        weights = {"w": torch.full((64,), float(number))}
        checkpoints.save(folder, Checkpoint({"step": number}, weights, {}), keep=2)
    return sorted(folder.iterdir())


def test_any_damage_to_a_checkpoint_falls_back_to_the_one_before(tmp_path):
    _, newest = save_steps(tmp_path, [1, 2, 3])
    whole = newest.read_bytes()
    assert checkpoints.latest(tmp_path).progress == {"step": 3}
    cuts = [whole[:size] for size in (0, 5, 100, len(whole) - 1)]
    flips = [whole[:i] + bytes([whole[i] ^ 0x40]) + whole[i + 1 :] for i in range(0, len(whole), 3)]
    for damaged in cuts + flips:
        newest.write_bytes(damaged)
        assert checkpoints.latest(tmp_path).weights["w"].tolist() == [2.0] * 64


def test_a_damaged_checkpoint_does_not_push_out_whole_ones(tmp_path):
    save_steps(tmp_path, [2, 9])[-1].write_bytes(b"")
    assert [path.stem[-1] for path in save_steps(tmp_path, [4])] == ["2", "4"]


def test_a_checkpoint_from_a_later_release_is_refused_and_kept(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "VERSION", checkpoints.VERSION + 1)
        save_steps(tmp_path, [1])
    with pytest.raises(UserError, match="Upgrade"):
        checkpoints.latest(tmp_path)


def test_context_scale_ignores_padding():
    batches = [row(0), row(1, lengths=[10])]
    states = torch.cat([batch.states[0, : batch.row.length] for batch in batches])
    scale = context_scale(batches, tiny.collator())
    torch.testing.assert_close((states * scale).square().mean(0), torch.ones(128))


def test_verify_steps_are_counted_by_walking_the_blocks():
    # Every anchor of an easy stretch scores, but a server visits only its first.
    assert count_verify_steps([3, 4, 5, 6, 7, 8], [3, 2, 1, 0, 0, 0]) == 3
    assert count_verify_steps([3, 4, 20, 21], [2, 1, 0, 1]) == 3


def test_metrics_are_strict_json_and_are_cut_back(tmp_path):
    path = tmp_path / "metrics.jsonl"
    for number, value in enumerate([1.0, np.nan, 3.0], 1):
        append_metrics(path, {"step": number, "loss": value})
    path.write_text(path.read_text() + '{"step": 4, "lo')
    assert len(read_metrics(path)) == 3
    cut_metrics(path, 2)
    assert [json.loads(line)["loss"] for line in path.read_text().splitlines()] == [1.0, None]


def test_only_a_lasting_slowdown_is_flagged():
    pace, flags = Pace(expected_seconds=1.0), []
    for seconds in [1.1] * 70 + [40.0] + [1.1] * 70 + [2.0] * 40 + [1.0] * 60:
        pace.add(seconds)
        flags.append(pace.is_slow())
    assert not any(flags[:150]) and flags[180] and not flags[-1]


def muon_steps(rank, store, results):
    """Of three ranks, or with no `store` of one alone."""
    if store:
        dist.init_process_group("gloo", store=dist.FileStore(store, 3), rank=rank, world_size=3)
    drafter, counts = tiny.drafter(), []

    def counting_gram(x, **factors):
        counts.append(len(x))
        return gram(x, **factors)

    peers = dist.group.WORLD if store else None
    optimizer = Optimizer(drafter, FAST.muon, torch.float32, gram=counting_gram, peers=peers)
    for _ in range(2):
        for weight in drafter.parameters():
            weight.grad = torch.randn_like(weight)
        optimizer.set(0.01, 1.0)
        optimizer.step()
    torch.save((drafter.state_dict(), sum(counts)), results / str(rank))


@pytest.mark.full
def test_ranks_share_muons_work_and_end_with_one_ranks_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    muon_steps("alone", None, tmp_path)
    torch.multiprocessing.spawn(muon_steps, (str(tmp_path / "store"), tmp_path), 3)
    (alone, work), *ranks = (torch.load(tmp_path / name) for name in ("alone", "0", "1", "2"))
    assert sum(share for _, share in ranks) == work
    for weights, share in ranks:
        assert share < 0.4 * work
        torch.testing.assert_close(weights, ranks[0][0], rtol=0, atol=0)
        torch.testing.assert_close(weights, alone)


def test_a_resumed_rank_adds_its_first_rows_into_ddps_own_buckets(tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    with mock.patch.dict("os.environ", GLOO_SOCKET_IFNAME="lo"):
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        trainer, collator = Trainer(tiny.drafter(), tiny.tables(), FAST, False), tiny.collator()
        trainer.bind_gradients(collator.batch([], Phase(8), (0,)))
        trainer.accumulate(collator.batch(tiny.documents([40]), Phase(8), (0,)), last=False)
        storages = {
            weight.grad.untyped_storage().data_ptr() for weight in trainer.drafter.parameters()
        }
        assert len(storages) == 1
    finally:
        torch.distributed.destroy_process_group()
