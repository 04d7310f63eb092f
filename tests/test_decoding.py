"""The engine against transformers, and the export against the DFlash authors' package."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch

from dflash.data.shards import Document
from dflash.decoding import scoring
from dflash.decoding.engine import Engine, Reply, Request
from dflash.decoding.proposer import Proposer
from dflash.drafter.model import Drafter
from dflash.drafter.serving import load_drafter, save_drafter
from dflash.target.capturing import Capturer
from dflash.target.model import Target
from dflash.training import measure
from dflash.training.step import Trainer

AUTHORS = Path(os.environ.get("DFLASH_AUTHORS", Path(sys.prefix, "authors")))
STOPS = [tiny.STOP, 5]


def requests(count, seed=0, new=40):
    rng = np.random.default_rng(seed)
    prompts = [rng.integers(40, 48, size=rng.integers(3, 14)).tolist() for _ in range(count)]
    return [Request(prompt, new, (index,)) for index, prompt in enumerate(prompts)]


def transcripts(target, asked):
    documents = []
    for request, reply in zip(asked, Engine(target, STOPS).decode(asked), strict=True):
        tokens = np.array([*request.prompt, *reply.tokens], np.int32)
        document = Document(tokens, np.arange(len(tokens)) >= len(request.prompt))
        states = Capturer(target).states([document]).view(torch.uint8).numpy()
        documents.append(replace(document, states=states))
    return documents


@pytest.fixture(scope="module")
def target(target_folder):
    return Target.load(target_folder, tiny.CPU, torch.float32, [1, 3])


@pytest.fixture(scope="module")
def export(once, target):
    """A drafter that has learned the replies to `requests(12)` in part."""

    def train(folder):
        torch.manual_seed(0)
        batcher, drafter = tiny.batcher(256, 512), Drafter(tiny.spec())
        documents, trainer = (
            transcripts(target, requests(12)),
            Trainer(drafter, target.tables, True, False),
        )
        rows = [documents[first : first + 4] for first in (0, 4, 8)]
        batches = [batcher.batch(row, 8, (0,)) for row in rows]
        drafter.context_scale.copy_(measure.context_scale(batches, batcher))
        for step in range(120):
            trainer.accumulate(batcher.batch(rows[step % 3], 8, (step,)))
            trainer.update(lr=0.02)
        save_drafter(folder, drafter.spec, drafter.state_dict(), "float32")
        batches = [batcher.batch(row, 8, (0,)) for row in rows]
        (folder / "validated").write_text(str(measure.acceptance_length(trainer, batches, batcher)))

    return once("export", train)


@pytest.fixture
def speculative(target, export):
    drafter = load_drafter(export, tiny.CPU, torch.float32)
    return Engine(target, STOPS, proposer=Proposer(drafter, target))


@pytest.mark.parametrize("family", ["llama", "qwen3", "mistral", "gpt2"])
def test_batched_decoding_equals_transformers_one_by_one(family):
    changes = {"sliding_window": 8} if family == "mistral" else {}
    model = tiny.language_model(family, **changes)
    asked = [replace(r, max_new_tokens=1 + 3 * i) for i, r in enumerate(requests(9))]
    expected = []
    for request in asked:
        prompt = torch.tensor([request.prompt])
        limit = request.max_new_tokens
        output = model.generate(prompt, max_new_tokens=limit, eos_token_id=STOPS, pad_token_id=0)
        expected.append(output[0, len(request.prompt) :].tolist())
    target = Target(model, [1, 3])
    for proposer in (None, Proposer(tiny.drafter(), target)):
        replies = Engine(target, STOPS, proposer=proposer).decode(asked)
        assert [reply.tokens for reply in replies] == expected


def test_a_stop_token_inside_an_accepted_run_ends_the_reply(speculative):
    asked = requests(12)
    for stop in {reply.tokens[len(reply.tokens) // 2] for reply in speculative.decode(asked)}:
        drafted = replace(speculative, stop_tokens=[stop])
        ours, plain = drafted.decode(asked), replace(drafted, proposer=None).decode(asked)
        assert [reply.tokens for reply in ours] == [reply.tokens for reply in plain]
        assert all(sum(reply.commits) == len(reply.tokens) - 1 for reply in ours)


def test_the_authors_package_drafts_the_same_tokens(speculative, export, target_folder):
    assert AUTHORS.exists(), "`make test` installs the authors' package"
    asked = requests(6) + requests(4, seed=1)
    task = {
        "target_folder": str(target_folder),
        "drafter_folder": str(export),
        "prompts": [request.prompt for request in asked],
        "max_new_tokens": 40,
        "stop": STOPS,
    }
    answer = subprocess.run(
        [sys.executable, Path(__file__).with_name("authors.py")],
        input=json.dumps(task),
        env=os.environ | {"PYTHONPATH": str(AUTHORS)},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    theirs = json.loads(answer.stdout)
    assert theirs["faults"] == []

    blocks, propose, compared = [], speculative.proposer.propose, []
    speculative.proposer.propose = lambda *a: blocks.append(propose(*a)) or blocks[-1]
    for request, result in zip(asked, theirs["results"], strict=True):
        blocks.clear()
        (reply,) = speculative.decode([request])
        whole = [block for block in result["blocks"] if len(block) == 8]  # they cut the last ones
        assert [block[0].tolist() for block in blocks[: len(whole)]] == whole
        assert reply.commits[: len(whole)] == result["commits"][: len(whole)]
        assert reply.tokens == result["tokens"]
        compared += reply.commits[: len(whole)]
    assert sum(count >= 4 for count in compared) >= 10 and min(compared) == 1


def test_validation_in_training_equals_real_decoding_of_the_export(speculative, export):
    scores = scoring.acceptance(speculative.decode(requests(12)), 8)
    assert scores["acceptance_length"] == pytest.approx(float((export / "validated").read_text()))
    assert scores["acceptance_length"] > 2


def test_sampling_with_a_drafter_keeps_the_targets_distribution(speculative, target_folder):
    """The second token is the first that a draft can stand for. Its exact law is known."""
    model, prompt, count = tiny.language_model(), requests(1)[0].prompt, 3000
    with torch.no_grad():
        pairs = torch.tensor([[*prompt, token] for token in range(tiny.VOCABULARY)])
        laws = (model(pairs).logits[:, -2:] / 0.15).softmax(-1)
    exact = (laws[0, 0] @ laws[:, 1]).numpy()
    engine = replace(speculative, stop_tokens=[], temperature=0.15)
    replies = engine.decode([Request(prompt, 3, (seed,)) for seed in range(count)])
    assert 0.02 < np.mean([reply.commits[0] > 1 for reply in replies]) < 0.98
    seen = np.bincount([reply.tokens[1] for reply in replies], minlength=tiny.VOCABULARY)
    assert (abs(seen - count * exact) < 4 * np.sqrt(count * exact) + 3).all()


def test_a_sampled_reply_depends_on_its_seed_alone(speculative):
    engine, asked = replace(speculative, temperature=0.2), requests(6)
    together = [reply.tokens for reply in engine.decode(asked)]
    plain = replace(engine, proposer=None)
    assert together == [plain.decode([request])[0].tokens for request in asked]
    assert together != [r.tokens for r in plain.decode([replace(r, seed=(99,)) for r in asked])]


def test_acceptance_figures():
    scores = scoring.acceptance([Reply([], [1, 4]), Reply([], [2, 1]), Reply([], [])], 4)
    assert scores == {"acceptance_length": 2.0, "slot_acceptance": [0.5, 0.25, 0.25], "checks": 4}


def test_only_a_near_tie_excuses_parting():
    model, prompt = tiny.language_model(), [40, 41, 42]
    with torch.no_grad():
        best, _, other = model(torch.tensor([prompt])).logits[0, -1].topk(3).indices.tolist()
    target, tie = Target(model), scoring.TIE[torch.float32]
    assert scoring.parting_gap(target, prompt, [best], [best]) is None
    assert scoring.parting_gap(target, prompt, [best], [best, 1]) > tie
    assert scoring.parting_gap(target, prompt, [best], [other]) > tie
    target.tables.head[other] = target.tables.head[best]
    assert scoring.parting_gap(target, prompt, [best], [other]) <= tie
