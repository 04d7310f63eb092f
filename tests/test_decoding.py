"""The engine, against transformers."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from trained import GREEDY, KINDS, STOPS, engine, requests

from dflash.engines.decoder import Proposer, SpeculativeDecoder
from dflash.engines.interface import Reply, Request
from dflash.measure import forcing, scoring, timing
from dflash.target.model import Target
from dflash.tokens.sampling import Sampling


@pytest.fixture
def speculative(target, export):
    return engine(target, export("dflash"))


def test_a_stop_token_inside_an_accepted_run_ends_the_reply(speculative):
    asked = requests(12)
    for stop in {reply.tokens[len(reply.tokens) // 2] for reply in speculative.decode(asked)}:
        asked = requests(12, sampling=Sampling.of([stop]))
        ours, plain = speculative.decode(asked), replace(speculative, proposer=None).decode(asked)
        assert [reply.tokens for reply in ours] == [reply.tokens for reply in plain]
        assert all(sum(reply.commits) == len(reply.tokens) - 1 for reply in ours)


def test_sampling_with_a_drafter_keeps_the_targets_distribution(speculative, target_folder):
    """The second token is the first that a draft can stand for. Its exact law is known."""
    model, prompt, count = tiny.language_model(), requests(1)[0].prompt, 3000
    with torch.no_grad():
        pairs = torch.tensor([[*prompt, token] for token in range(tiny.VOCABULARY)])
        laws = (model(pairs).logits[:, -2:] / 0.15).softmax(-1)
    exact = (laws[0, 0] @ laws[:, 1]).numpy()
    replies = speculative.decode(
        [Request(prompt, 3, Sampling(0.15), (seed,)) for seed in range(count)]
    )
    assert 0.02 < np.mean([reply.commits[0] > 1 for reply in replies]) < 0.98
    seen = np.bincount([reply.tokens[1] for reply in replies], minlength=tiny.VOCABULARY)
    assert (abs(seen - count * exact) < 4 * np.sqrt(count * exact) + 3).all()


def test_a_sampled_reply_depends_on_its_seed_alone(speculative):
    engine, asked = speculative, requests(6, sampling=Sampling.of(STOPS, 0.2))
    together = [reply.tokens for reply in engine.decode(asked)]
    plain = replace(engine, proposer=None)
    assert together == [plain.decode([request])[0].tokens for request in asked]
    assert together != [r.tokens for r in plain.decode([replace(r, seed=(99,)) for r in asked])]


def test_each_request_of_a_batch_has_its_own_sampling(speculative):
    kinds = GREEDY, Sampling.of(STOPS, 0.5), Sampling.of([41, 42, 43])
    asked = [request for kind in kinds for request in requests(2, new=12, sampling=kind)]
    together = speculative.decode(asked)
    assert together == [speculative.decode([request])[0] for request in asked]
    assert together[:2] != together[2:4]


def test_a_shared_prefix_reaches_the_drafter(speculative):
    """A request that is answered alone shares nothing."""
    prompt = max((request.prompt for request in requests(12)), key=len)
    asked = [Request(prompt[:length], 24, GREEDY) for length in (len(prompt), len(prompt) - 1)]
    together = speculative.decode(asked)
    assert together == [speculative.decode([request])[0] for request in asked]
    assert max(together[0].commits) > 1


@pytest.mark.parametrize("kind", KINDS)
def test_teacher_forcing_takes_the_steps_that_decoding_does(kind, target, export, monkeypatch):
    monkeypatch.setattr(forcing, "MOST_TEXTS", 7)
    decoder = engine(target, export(kind))
    drafters = [decoder.proposer.drafter, deepcopy(decoder.proposer.drafter)]
    drafters[1].spec = replace(drafters[1].spec, sliding_layers=[0, 1], sliding_window=3)
    asked = requests(12) + requests(4, sampling=Sampling.of(STOPS, 0.1)) + requests(1, new=1)
    decoded = [replace(decoder, proposer=Proposer(one, target)).decode(asked) for one in drafters]
    texts = [(one.prompt, reply.tokens) for one, reply in zip(asked, decoded[0], strict=True)]
    assert forcing.teacher_forced(target, drafters, texts) == decoded
    assert forcing.teacher_forced(target, drafters[1:], texts) == decoded[1:]  # on excerpts
    assert decoded[0] != decoded[1] and max(n for one in decoded[1] for n in one.commits) > 2


def test_acceptance_figures():
    looping = Reply([1, 2, 3] * 9, [1, 4])
    scores = scoring.acceptance([looping, Reply(list(range(30)), [2, 1]), Reply([], [])], 4)
    assert (scores.acceptance_length, scores.checks) == (2.0, 4)
    assert scores.slot_acceptance == [0.5, 0.25, 0.25]
    assert (scores.looping, scores.acceptance_without_loops) == (1, 1.5)


@pytest.mark.parametrize("prompts", [3, 40])
def test_an_interval_holds_the_true_ratio_95_times_in_100(prompts):
    rng, held = np.random.default_rng(0), []
    for _ in range(600):
        checks = rng.integers(20, 100, prompts)
        rows = np.stack([checks * rng.normal(3, 0.5, prompts), checks], 1)
        low, high = scoring.interval(rows, np.divide)
        held.append(low < 3 < high)
    assert 0.92 < np.mean(held) < 0.98
    assert scoring.interval(rows[:1], np.divide) is None


def test_speed_is_all_tokens_over_all_seconds():
    scores = timing.speed([[10, 1.0, 10, 0.5], [30, 3.0, 30, 0.5], [0, 0.0, 0, 0.0]])
    assert (scores.plain_tokens_per_s, scores.tokens_per_s, scores.speedup) == (10, 40, 4)
    assert timing.speed([]).speedup is None


def test_fewer_drafts_give_the_same_text(speculative):
    asked, expected = requests(4), [r.tokens for r in speculative.decode(requests(4))]
    replies = replace(speculative, proposer=replace(speculative.proposer, drafts=2)).decode(asked)
    assert [reply.tokens for reply in replies] == expected
    assert max(count for reply in replies for count in reply.commits) == 3
    lengths = timing.estimate_lengths(speculative, asked[0], [0.5, 0.25, 0.25, 0.125, 0, 0])
    estimates = {row.drafts: row.acceptance_length for row in lengths}
    assert estimates == {1: 1.5, 2: 1.75, 3: 2.0, 4: 2.125}


def test_timing_by_steps_equals_decoding_each_request_whole(speculative, monkeypatch):
    """On a clock that moves as under a CUDA graph: by the block and the cache's length."""
    now, step = [0.0], SpeculativeDecoder.draft_and_verify

    def clocked(self, batch, groups):
        now[0] += (50 + self.block) * (100 + int(batch.limit.max()))
        step(self, batch, groups)

    monkeypatch.setattr(SpeculativeDecoder, "draft_and_verify", clocked)
    monkeypatch.setattr("dflash.engines.decoder.time.perf_counter", lambda: now[0])
    monkeypatch.setattr("dflash.engines.decoder.capture_cuda_graph", lambda step: step)
    asked, plain = requests(4), replace(speculative, proposer=None)
    drafting = [speculative, replace(speculative, proposer=replace(speculative.proposer, drafts=2))]
    arguments = plain, drafting, asked, speculative.decode(asked)
    whole, spent = timing.time_requests(*arguments), now[0]
    for decoder in (plain, *drafting):
        decoder.uses_cuda_graphs = True
    assert len({len(request.prompt) for request in asked}) > 2
    assert np.allclose(timing.time_requests(*arguments), whole)
    assert now[0] - spent < spent / 2


def test_only_a_near_tie_excuses_parting():
    model, prompt = tiny.language_model(), [40, 41, 42]
    with torch.no_grad():
        best, _, other = model(torch.tensor([prompt])).logits[0, -1].topk(3).indices.tolist()
    target, tie = Target(model), scoring.TIE[torch.float32]
    assert scoring.divergence_margin(target, prompt, [best], [best]) is None
    assert scoring.divergence_margin(target, prompt, [best], [best, 1]) > tie
    assert scoring.divergence_margin(target, prompt, [best], [other]) > tie
    target.shared.head[other] = target.shared.head[best]
    assert scoring.divergence_margin(target, prompt, [best], [other]) <= tie
