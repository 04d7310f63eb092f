"""Tiny drafters that have learned the tiny target's replies to `requests(12)`, in part."""

from dataclasses import replace

import numpy as np
import tiny
import torch

from dflash.drafter.model import Drafter
from dflash.drafter.recipe import FAST, Phase
from dflash.engines.decoder import Proposer, SpeculativeDecoder
from dflash.engines.interface import Request
from dflash.formats.weights import load_drafter, save_drafter
from dflash.target.capture import Capturer
from dflash.tokens.excerpts import Excerpt
from dflash.tokens.sampling import Sampling
from dflash.tokens.shards import Document
from dflash.training.step import Trainer
from dflash.training.validation import acceptance_length, context_scale

STOPS = [tiny.STOP, 5]
GREEDY = Sampling.of(STOPS)
KINDS = {
    "dflash": {},
    "dflash2": tiny.DFLASH2,
    "dspark": tiny.DSPARK,
    "sliding": {"sliding_layers": [0], "sliding_window": 5},
    "causal": {"is_causal": True},
    "foreign": tiny.DFLASH2
    | {
        "sliding_layers": [1],
        "sliding_window": 12,
        "is_causal": None,
        "input_embedding_scale": 3.0,
        "output_multiplier": 1.5,
        "final_logit_softcapping": 20.0,
        "attention_bias": True,
        "rope_theta": 500.0,
        "rope_scaling": {"rope_type": "yarn", "factor": 16, "original_max_position_embeddings": 32},
    },
}


def requests(count, seed=0, new=40, sampling=GREEDY):
    rng = np.random.default_rng(seed)
    prompts = [rng.integers(40, 48, size=rng.integers(3, 14)).tolist() for _ in range(count)]
    return [Request(prompt, new, sampling, (index,)) for index, prompt in enumerate(prompts)]


def transcripts(target, asked):
    documents = []
    for request, reply in zip(asked, SpeculativeDecoder(target).decode(asked), strict=True):
        tokens = np.array([*request.prompt, *reply.tokens], np.int32)
        document = Document(tokens, np.arange(len(tokens)) >= len(request.prompt))
        states = Capturer(target).states([Excerpt.whole(document)]).view(torch.uint8).numpy()
        documents.append(replace(document, states=states))
    return documents


def train(folder, target, kind):
    torch.manual_seed(0)
    collator, drafter = tiny.collator(256, 512), Drafter(tiny.spec(**KINDS[kind]))
    documents, trainer = (
        transcripts(target, requests(12)),
        Trainer(drafter, target.shared, FAST, False),
    )
    rows = [documents[first : first + 4] for first in (0, 4, 8)]
    batches = [collator.batch(row, Phase(8), (0,)) for row in rows]
    drafter.context_scale.copy_(context_scale(batches, collator))
    for step in range(120 if kind == "dflash" else 70):
        trainer.accumulate(collator.batch(rows[step % 3], Phase(8), (step,)))
        trainer.update(lr=0.02)
    save_drafter(folder, drafter.spec, drafter.state_dict(), "float32")
    (folder / "validated").write_text(str(acceptance_length(trainer, batches, collator)))


def engine(target, export):
    drafter = load_drafter(export, tiny.CPU, torch.float32)
    return SpeculativeDecoder(target, Proposer(drafter, target))
