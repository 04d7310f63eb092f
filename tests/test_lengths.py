"""Prompts of any length: excerpts, the window, shared prefixes and YaRN."""

import json
import shutil
import threading
from dataclasses import replace

import numpy as np
import plans
import pytest
import tiny
import torch
from chats import INPUTS, chat, jsonl
from transformers import AutoConfig, AutoModelForCausalLM

from dflash.checks.target import length_problems
from dflash.drafter.recipe import FAST, Phase
from dflash.drafter.spec import beyond_its_training
from dflash.errors import UserError
from dflash.formats.provenance import trained_context
from dflash.formats.weights import save_drafter
from dflash.system.budget import Budget
from dflash.target.capture import Capturer
from dflash.target.model import Target
from dflash.target.spec import shape_of
from dflash.tokens.excerpts import Excerpt, Span, excerpt_spans, kept_tokens, trained_window
from dflash.tokens.packing import PackedRow
from dflash.tokens.shards import Corpus, Document, Shard, shard_path, write_shard
from dflash.tokens.sharing import branches, readings
from dflash.training.loader import Collator
from dflash.training.sampler import RowSampler
from dflash.training.step import Trainer, new_drafter


def document(*runs, seed=0):
    """Random tokens, in runs of these lengths: a prompt, a reply, a prompt, and so on."""
    supervised = np.repeat(np.arange(len(runs)) % 2 == 1, runs)
    tokens = np.random.default_rng(seed).integers(256, size=len(supervised), dtype=np.int32)
    return Document(tokens, supervised)


def corpus_of(folder, *documents):
    write_shard(shard_path(folder, 0), documents)
    return Corpus(folder, 1)


def captured(target, excerpts, path):
    list(Capturer(target).write([(path, excerpts)]))
    return list(Shard(path))


def excerpts_of(corpus, window, longest=None):
    return [Excerpt.at(corpus, Span(*s)) for s in excerpt_spans(corpus, window, longest).tolist()]


@pytest.mark.parametrize("head", [{}, tiny.DFLASH2, tiny.DSPARK])
def test_excerpts_give_the_loss_and_gradients_of_the_whole_document(head, target, tmp_path):
    window, corpus = 24, corpus_of(tmp_path, document(200, 20, 10, 15, 150, 30, 5))
    spec = tiny.spec(sliding_layers=[0, 1], sliding_window=window, **head)
    parts = captured(target, excerpts_of(corpus, window), tmp_path / "parts.arrow")
    whole = captured(target, excerpts_of(corpus, 0), tmp_path / "whole.arrow")
    assert [(part.start, len(part.tokens)) for part in parts] == [(177, 68), (372, 53)]

    def learned(documents, row_tokens):
        torch.manual_seed(0)
        drafter = new_drafter(spec, FAST, target.shared.head)
        for weight in drafter.parameters():  # some start at zero, and would hide others
            weight.data += 0.05 * torch.randn_like(weight) * weight.requires_grad
        drafter.context_scale.uniform_(0.5, 2)
        trainer = Trainer(drafter, target.shared, FAST, compiled=False)
        collator = Collator(spec, row_tokens, 512, tiny.CPU, torch.float32)
        batch = collator.batch(documents, Phase(8), (0,))  # there is room for every anchor
        listed = torch.from_numpy(PackedRow.of(parts, 128).shortlist(160, tiny.VOCABULARY))
        labels = batch.blocks.labels.where(batch.blocks.valid, listed[0])
        trainer.accumulate(
            replace(batch, blocks=replace(batch.blocks, shortlist=listed, labels=labels))
        )
        gradients = [w.grad.clone() for w in drafter.parameters() if w.grad is not None]
        return trainer.update(0.0).loss, gradients

    (loss, gradients), (exact, expected) = learned(parts, 128), learned(whole, 512)
    assert loss == pytest.approx(exact, rel=1e-5)
    for ours, theirs in zip(gradients, expected, strict=True):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()


@pytest.mark.parametrize("seed", range(20))
def test_every_anchor_is_in_one_excerpt_with_its_whole_window(seed, tmp_path):
    rng = np.random.default_rng(seed)
    window = int(rng.integers(2, 20))
    longest = 2 * window + int(rng.integers(30))
    documents = [document(*rng.integers(1, 60, rng.integers(1, 7))) for _ in range(6)]
    corpus, found = corpus_of(tmp_path, *documents), []
    for span in map(Span._make, excerpt_spans(corpus, window, longest).tolist()):
        anchors = span.start + PackedRow.of([Excerpt.at(corpus, span).text()], longest).anchors()
        assert ((anchors - window + 1).clip(0) >= span.start).all()
        found += [(span.document, anchor) for anchor in anchors]
    whole = [PackedRow.of([one], len(one.tokens)).anchors() for one in documents]
    assert found == [(number, anchor) for number, own in enumerate(whole) for anchor in own]
    stored = np.diff(excerpt_spans(corpus, window)[:, 1::2]).sum()
    assert 0 <= sum(kept_tokens(one, window) for one in documents) - stored <= 2 * window


def test_a_prompt_of_32000_tokens_costs_what_one_of_a_window_does(in_a_folder, tmp_path):
    model = tiny.language_model(num_hidden_layers=2, max_position_embeddings=32768, head_dim=8)
    config, costs = plans.config(train={"row_tokens": 256}), []
    for prompt in (64, 32000):
        corpus = corpus_of(tmp_path, document(prompt, 40))
        captured(Target(model, [0]), excerpts_of(corpus, 64), path := tmp_path / "states.arrow")
        spans = excerpt_spans(corpus, 64, 256)
        rows = RowSampler(config, spans, np.zeros(1, bool)).rows_in_an_epoch()
        costs.append((path.stat().st_size, len(Shard(path)[0].tokens), rows))
    assert costs[0] == costs[1]


@pytest.mark.parametrize(
    ("runs", "window"), [((40, 100), 128), ((3000, 100), 512), ((5, 9), 32), ((100, 200), 256)]
)
def test_an_automatic_window_is_one_that_training_fills(runs, window, tmp_path):
    assert trained_window(corpus_of(tmp_path, document(*runs)), 512) == window


def test_a_long_sliding_prefill_is_transformers(monkeypatch):
    monkeypatch.setattr("dflash.target.kv_cache.WHOLE_MASK", 600)
    model, text = tiny.language_model("mistral", max_position_embeddings=2048), document(1200, 9)
    with torch.no_grad():
        exact = model(torch.tensor(text.tokens)[None].long(), output_hidden_states=True)
    states = Capturer(Target(model, [1])).states([Excerpt.whole(text)])
    assert torch.allclose(states, exact.hidden_states[2][0], atol=1e-4)


def test_yarn_extends_the_context(in_a_folder):
    config = AutoConfig.from_pretrained(INPUTS / "models/yarn")
    shape, text = shape_of(config), document(900, 9)
    assert shape.max_positions == plans.config().data_for(shape.max_positions).longest == 1024
    assert not any(length_problems(plans.config(data={"max_length": 512}), shape))
    assert any(length_problems(plans.config(data={"max_length": 1025}), shape))
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        exact = model(torch.tensor(text.tokens)[None].long(), output_hidden_states=True)
    states = Capturer(Target(model, [1])).states([Excerpt.whole(text)])
    assert torch.allclose(states, exact.hidden_states[2][0], atol=1e-3)


def test_a_drafter_with_a_full_layer_needs_whole_documents(in_a_folder):
    rows = {"row_tokens": 1024}
    for drafter in {"sliding_window": 0}, {"full_layers": [1]}, {"sliding_window": 513}:
        assert plans.config(drafter=drafter, train=rows).data_for(9999).longest == 1024
        with pytest.raises(UserError, match="must fit in a row"):
            plans.config(drafter=drafter, train=rows, data={"max_length": 2048})
    assert plans.config(train=rows, data={"max_length": 2048}).data_for(9999).longest == 2048


def test_shared_prefixes_are_read_once():
    rules, one, two, reply = (document(n, seed=n).tokens for n in (300, 400, 401, 50))
    parts = [rules, one], [rules, two, reply], [rules, one, reply], [rules, two, one], [reply]
    texts = [np.concatenate(own) for own in parts]
    groups = readings(texts)
    assert sorted(groups) == [[0, 2], [1], [3], [4]]
    ordered = [texts[group[-1]] for group in groups]
    (batch,) = branches(ordered, 9999)
    row = np.concatenate([branch.tokens for branch in batch])
    for (tokens, trunk, shared), text in zip(batch, ordered, strict=True):
        assert np.array_equal(np.concatenate([row[trunk : trunk + shared], tokens]), text)
    assert len(row) <= sum(map(len, ordered)) - 701


def test_a_budget_admits_what_fits_and_anything_alone():
    budget, entered = Budget(10), threading.Event()

    def large():
        with budget.holding(99):
            entered.set()

    with budget.holding(4), budget.holding(6):
        threading.Thread(target=large).start()
        assert not entered.wait(0.1)
    assert entered.wait(9)


def test_an_earlier_drafter_is_told_how_far_it_was_trained_and_takes_a_window(
    in_a_folder, tmp_path
):
    home = tmp_path / "results/old"
    save_drafter(home / "drafter", tiny.spec(), tiny.drafter().state_dict(), "float32")
    assert "is not known" in beyond_its_training(tiny.spec(), trained_context(home / "drafter"))
    settings = {"train": {"steps": 9}, "drafter": {"init": ""}}
    (home / "summary.json").write_text(json.dumps({"config": settings}))
    (home / "data.json").write_text(json.dumps({"lengths": {"p95": 200}}))
    assert "beyond 200" in beyond_its_training(tiny.spec(), trained_context(home / "drafter"))

    init = {"init": str(home / "drafter")}
    kept, given = (plans.experiment(drafter=init | own) for own in ({}, {"sliding_window": 64}))
    assert (kept.start.spec.reach, kept.stored_window) == (512, 0)
    assert (given.start.spec.reach, given.stored_window, given.start.overrides) == (64, 64, [])
    assert kept.keys["train"] != given.keys["train"]
    assert not beyond_its_training(given.start.spec, 200)


def write_long_log(folder):
    """Its prompts are longer than a row, and some have a long later turn."""
    rows = [chat(f"{n} " + "Rules. " * 30 + f"Count to {n}.") for n in range(12)]
    rows += [chat(f"Hello {n}.", "", "A result. " * 25) for n in range(4)]
    settings = {"temperature": 0.5, "top_p": 0.9, "max_tokens": 20}
    log = jsonl({"request": {"messages": messages, **settings}} for messages in rows)
    (folder.path / "train.jsonl").write_text(log)
    folder.configure(data={"max_length": "auto", "max_new_tokens": "auto", "self_prompts": 0})
    folder.configure(train={"steps": 4}, evaluate={"held_out": 3, "max_new_tokens": "auto"})


@pytest.mark.full
def test_long_sampled_calls_are_trained_on_and_judged_with_no_setting(fresh, command):
    write_long_log(fresh)
    foretold = json.loads(command(fresh.path, "estimate", "--json").out)
    fresh.run()
    data, summary = fresh.read("data.json"), fresh.read("summary.json")
    assert data["dropped"] == {"in evaluate.held_out": 3} and "max_length" not in str(data)
    assert (foretold["dropped"], foretold["left_out"]) == (data["dropped"], {})
    unanswered = 300 * sum(data["left_out"].values())  # by a random target
    assert foretold["tokens"]["corpus"] == pytest.approx(data["tokens"] + unanswered, rel=0.1)
    assert data["lengths"]["max"] > 256 and summary["resolved"]["drafter.sliding_window"] == 64
    assert [summary["datasets"]["held_out"][key] for key in ("prompts", "compared")] == [3, 3]
    assert list(summary["breakdown"]["temperature"]) == ["0.5"]
    assert summary["probes"]["context"]["setting"] == 384
    assert "a probe of" in (fresh.home / "report.html").read_text()
    written = list(Shard(shard_path(fresh.cache("generate"), 0)))
    assert {one.sampling for one in written} == {'{"seed": 0, "temperature": 0.5, "top_p": 0.9}'}

    fresh.configure(data={"max_length": 256}, evaluate={"held_out": 0})
    assert "leave out: 4 later turns, past data.max_length" in command(fresh.path, "estimate").out


@pytest.mark.full
def test_excerpts_stream_as_they_are_stored_and_serve_a_shorter_window(fresh, tmp_path):
    write_long_log(fresh)
    fresh.configure(drafter={"sliding_window": 48})
    streamed = fresh.copy(tmp_path / "streamed")
    fresh.run("train")
    stored = [one for path in fresh.cache("capture").glob("*.arrow") for one in Shard(path)]
    assert max(len(one.tokens) for one in stored) <= 47 + 20
    streamed.run("train", "--config", "topology={mode: streaming}")
    streamed.assert_trained_like(fresh)

    shutil.rmtree(fresh.cache("train"))
    assert "captured before" in fresh.run("train", "--config", "drafter={sliding_window: 32}")
    assert all(path.stat().st_nlink == 2 for path in fresh.path.glob("results/cache/cap*/*.arrow"))
