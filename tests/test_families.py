"""Every family of targets, from its saved files to lossless decoding, against transformers."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from trained import requests
from transformers import AutoModelForCausalLM

from dflash.config import DataConfig, DrafterConfig
from dflash.data.reader import Tally, read_conversations
from dflash.drafter.model import Drafter
from dflash.drafter.recipe import FAST, Phase
from dflash.drafter.spec import design_drafter
from dflash.engines.decoder import Proposer, SpeculativeDecoder
from dflash.engines.interface import Request
from dflash.errors import UserError
from dflash.formats.weights import load_drafter, save_drafter
from dflash.sources import model_folder
from dflash.target.capture import Capturer, is_plain
from dflash.target.head import load_embedding_and_head
from dflash.target.kv_cache import Prefill
from dflash.target.model import Target
from dflash.target.reference import PROMPTS, checked_target
from dflash.target.spec import read_config, shape_of
from dflash.tokens.dialogue import Dialogue
from dflash.tokens.documents import to_documents
from dflash.tokens.excerpts import Excerpt
from dflash.tokens.sampling import Sampling
from dflash.tokens.shards import Document, Shard
from dflash.tokens.template import Template
from dflash.training.loader import Collator
from dflash.training.step import Trainer
from dflash.training.validation import context_scale

GREEDY = Sampling.of([5])
TAPS = [1, 3]


def generated(model, asked):
    replies = []
    for request in asked:
        prompt, limit = torch.tensor([request.prompt]), request.max_new_tokens
        options = {"eos_token_id": [5], "pad_token_id": 0, "do_sample": False}
        mask = torch.ones_like(prompt)
        output = model.generate(prompt, attention_mask=mask, max_new_tokens=limit, **options)
        replies.append(output[0, len(request.prompt) :].tolist())
    return replies


def check_from_capture_to_decoding(folder, model, asked, expected, scratch, steps, lr):
    target, shape = (
        Target.load(folder, tiny.CPU, torch.float32, TAPS),
        shape_of(read_config(folder)),
    )
    documents = []
    for request, reply in zip(asked, expected, strict=True):
        tokens = np.array([*request.prompt, *reply], np.int32)
        documents.append(Document(tokens, np.arange(len(tokens)) >= len(request.prompt)))
    list(Capturer(target).write([(scratch / "shard.arrow", [*map(Excerpt.whole, documents)])]))
    stored = list(Shard(scratch / "shard.arrow"))
    for document in stored:  # each by itself, so nothing can have come from its neighbours
        with torch.no_grad():
            ids = torch.tensor(document.tokens)[None].long()
            hidden = model(ids, output_hidden_states=True).hidden_states
        theirs = torch.cat([hidden[tap + 1] for tap in TAPS], -1)[0]
        ours = torch.tensor(document.states).view(torch.float32)
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)

    tables = load_embedding_and_head(folder, shape.tied_head, tiny.CPU, torch.float32)
    assert torch.equal(tables.embedding, model.get_input_embeddings().weight)
    assert torch.equal(tables.head, model.get_output_embeddings().weight)
    settings = DrafterConfig(layers=1, block_size=4, target_layers=TAPS, intermediate_size=96)
    drafter = Drafter(design_drafter(settings, shape, spare_token=1))
    collator = Collator(drafter.spec, 256, 128, tiny.CPU, torch.float32)
    drafter.context_scale.copy_(context_scale([collator.batch(stored, Phase(4), (0,))], collator))
    trainer = Trainer(drafter, tables, FAST, False)
    for step in range(steps):
        trainer.accumulate(collator.batch(stored, Phase(4), (step,)))
        trainer.update(lr)
    save_drafter(scratch, drafter.spec, drafter.state_dict(), "float32")

    plain = SpeculativeDecoder(target)
    drafted = replace(
        plain, proposer=Proposer(load_drafter(scratch, tiny.CPU, torch.float32), target)
    )
    replies = drafted.decode(asked)
    assert [r.tokens for r in replies] == [r.tokens for r in plain.decode(asked)] == expected
    commits = {count for reply in replies for count in reply.commits}
    assert len(commits) > 1 and min(commits) < 4  # some drafts stood, and some were taken back


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_family(family, tmp_path, monkeypatch):
    monkeypatch.setattr("dflash.engines.decoder.GROUP_SIZE", 2)
    monkeypatch.setattr("dflash.target.kv_cache.SHORT", 30)
    folder, model = tiny.save_target(tmp_path / "target", family), tiny.language_model(family)
    asked = [
        replace(r, max_new_tokens=2 + 7 * i) for i, r in enumerate(requests(4, sampling=GREEDY))
    ]
    asked.append(Request(list(range(10, 80)), 12, GREEDY))  # longer than a recurrent layer's chunk
    check_from_capture_to_decoding(
        folder, model, asked, generated(model, asked), tmp_path, 15, 0.02
    )


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_family_reads_a_shared_prefix_once(family, monkeypatch):
    monkeypatch.setattr("dflash.engines.decoder.GROUP_SIZE", 3)
    monkeypatch.setattr("dflash.engines.decoder.token_budget", lambda _: 20)
    monkeypatch.setattr("dflash.target.kv_cache.SHORT", 16)
    prefix = list(range(100, 111))  # longer than a window, and one of the prompts is no more
    asked = [Request(prefix + list(range(n, 2 * n)), 5, GREEDY) for n in (0, 2, 4, 9, 20)]
    model, read = tiny.language_model(family), []
    expected, target = generated(model, asked), Target(model)
    target.decoder.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0]))
    assert [reply.tokens for reply in SpeculativeDecoder(target).decode(asked)] == expected
    assert sum(tokens[:, :3].tolist().count(prefix[:3]) for tokens in read) == 1


def test_a_prefix_of_long_prompts_gets_their_rope():
    factors = {"short_factor": [1.0] * 8, "long_factor": [8.0] * 8, "factor": 32.0}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16}
    model = tiny.language_model(rope_parameters=rope | factors)
    asked = [Request([*range(100, 114), *range(n, n + 4)], 8, GREEDY) for n in (10, 20, 30)]
    expected = generated(model, asked)
    assert [reply.tokens for reply in SpeculativeDecoder(Target(model)).decode(asked)] == expected


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_family_with_repacked_fp32_weights(family, monkeypatch):
    monkeypatch.setattr("dflash.target.model.LEAST_FP32", 0)
    model, asked = tiny.language_model(family), requests(2, new=5, sampling=GREEDY)
    expected = generated(model, asked)
    assert [reply.tokens for reply in SpeculativeDecoder(Target(model)).decode(asked)] == expected


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_family_in_bf16_is_near_fp32(family):
    documents = [*map(Excerpt.whole, tiny.documents([9, 70]))]
    exact, rounded = (
        Capturer(Target(tiny.language_model(family).to(dtype), [0])).states(documents).float()
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert (rounded - exact).norm(dim=1).median() < 0.05 * exact.norm(dim=1).median()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_familys_logits_pass_warmups_check(family, dtype):
    prompts = [tiny.tokenizer().encode(prompt) for prompt in PROMPTS]
    assert checked_target(tiny.language_model(family).to(dtype), TAPS, prompts).taps == TAPS


@pytest.mark.parametrize("family", ["phi", "granite", "cohere"])
def test_a_heads_bias_and_scale_reach_the_sampled_distribution(family):
    model, prompt, count = tiny.language_model(family), [40, 41, 42], 4000
    with torch.no_grad():
        expected = model(torch.tensor([prompt])).logits[0, -1].softmax(0).numpy()
    asked = [Request(prompt, 1, Sampling.of([5], 1.0), (index,)) for index in range(count)]
    replies = SpeculativeDecoder(Target(model)).decode(asked)
    found = np.bincount([reply.tokens[0] for reply in replies], minlength=tiny.VOCABULARY)
    common = expected * count > 5
    chi_square = ((found - expected * count) ** 2 / (expected * count))[common].sum()
    assert chi_square < common.sum() + 4 * (2 * common.sum()) ** 0.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", ["scale", "attention"])
def test_a_forward_pass_that_is_broken_on_purpose_is_caught(fault, dtype, monkeypatch):
    if fault == "scale":
        monkeypatch.setattr(Target, "logits", lambda self, hidden: self.head(hidden))
    else:
        attend = Prefill.attend
        monkeypatch.setattr(Prefill, "attend", lambda s, i, q, k, v, o: attend(s, i, q, k, -v, o))
    with pytest.raises(UserError, match="does not compute what this granite target does"):
        checked_target(tiny.language_model("granite").to(dtype), TAPS, [list(range(30))])


def test_only_plain_attention_is_packed():
    plain = {name for name in tiny.FAMILIES if is_plain(Target(tiny.language_model(name)))}
    assert plain == {"llama", "mistral", "qwen3", "gemma4", "gpt2", "phi", "granite", "cohere"}


@pytest.mark.full
def test_the_real_distilgpt2_on_plain_text(tmp_path):
    folder = model_folder("distilbert/distilgpt2", "main")
    template, data = Template(folder, thinking=False), DataConfig(max_length=64)
    (tmp_path / "text.txt").write_text(
        "The river rises in the hills, and\n\nOne, two, three, four,\n"
    )
    read = read_conversations(
        tmp_path / "text.txt", lambda c: to_documents(template, data, c), Tally()
    )
    dialogues = [Dialogue(template, opening, 64) for (opening,) in read]
    asked = [Request(dialogue.document.tokens.tolist(), 16, GREEDY) for dialogue in dialogues]
    assert asked[1].prompt == template.tokenizer("One, two, three, four,")["input_ids"]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    check_from_capture_to_decoding(folder, model, asked, generated(model, asked), tmp_path, 8, 0.01)
