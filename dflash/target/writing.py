"""A generate rank: the target writes prompts for itself, and answers those and the user's."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dflash.data.corpus import SHARD_DOCUMENTS, held_out
from dflash.data.shards import Document, Shard, shard_path, write_shard
from dflash.data.template import Template
from dflash.decoding.engine import Engine, Request
from dflash.runtime.device import open_device
from dflash.runtime.rank import Rank
from dflash.target.model import Target

PROMPT_TEMPERATURE = 0.8
PROMPT, REPLY = 0, 1  # two streams of random numbers


def work(rank: Rank) -> dict[str, Any]:
    writer = Writer(rank)
    start = time.perf_counter()
    for numbers in writer.waves(rank.job.details["shards"][rank.index :: rank.peers]):
        for number, documents in writer.answer(writer.prompts(numbers)).items():
            write_shard(shard_path(rank.job.experiment.folder("generate"), number), documents)
    return {"tokens": writer.tokens, "seconds": time.perf_counter() - start}


class Writer:
    """Shards are numbered with the prepared ones first, then those of the target's own prompts."""

    def __init__(self, rank: Rank) -> None:
        experiment = rank.job.experiment
        self.data, self.source = experiment.config.data, experiment.folder("prepare")
        self.prepared = experiment.record("prepare")["shards"]
        device = open_device(rank.job.layout.gpus > 0, rank.threads)
        target = Target.load(experiment.target_folder, device, getattr(torch, experiment.dtype))
        self.template = template = Template(
            experiment.target_folder, experiment.config.target.thinking
        )
        self.user = Engine(
            target, template.user_stop_tokens(), PROMPT_TEMPERATURE, on_step=self._count
        )
        self.assistant = Engine(
            target, template.stop_tokens, self.data.temperature, on_step=self._count
        )
        self.rank, self.tokens = rank, 0

    def waves(self, numbers: list[int]) -> Iterator[list[int]]:
        """As many shards at a time as fill the device. An interruption loses one such wave."""
        rows = self.assistant.rows_that_fit(128 + self.data.max_new_tokens)
        size = max(1, rows // SHARD_DOCUMENTS)
        return (numbers[first : first + size] for first in range(0, len(numbers), size))

    def prompts(self, numbers: list[int]) -> dict[int, list[Document]]:
        shards = {
            number: list(Shard(shard_path(self.source, number))) if number < self.prepared else []
            for number in numbers
        }
        places, requests = [], []
        for number in (number for number in numbers if number >= self.prepared):
            first = (number - self.prepared) * SHARD_DOCUMENTS
            for index in range(first, min(first + SHARD_DOCUMENTS, self.data.self_prompts)):
                opener = self.data.openers[index % len(self.data.openers)]
                places.append((number, opener))
                start, seed = self.template.user_turn(opener), (self.data.seed, PROMPT, index)
                requests.append(Request(start, self.data.self_prompt_tokens, seed))
        for (number, opener), reply in zip(places, self.user.decode(requests), strict=True):
            text = (opener + self.template.decode(reply.tokens)).strip()
            tokens = np.array(self.template.prompt([{"role": "user", "content": text}]), np.int32)
            if text and len(tokens) + 2 <= self.data.max_length:
                validation = held_out(tokens, self.data.validation_fraction, self.data.seed)
                shards[number].append(Document(tokens, np.zeros(len(tokens), bool), validation))
        return shards

    def answer(self, shards: dict[int, list[Document]]) -> dict[int, list[Document]]:
        requests = [
            Request(
                prompt.tokens.tolist(),
                min(self.data.max_new_tokens, self.data.max_length - len(prompt.tokens)),
                (self.data.seed, REPLY, number, index),
            )
            for number, prompts in shards.items()
            for index, prompt in enumerate(prompts)
        ]
        replies = iter(self.assistant.decode(requests))
        return {
            number: [self._answered(prompt, next(replies).tokens) for prompt in prompts]
            for number, prompts in shards.items()
        }

    def _count(self, tokens: int) -> None:
        self.tokens += tokens
        self.rank.report(self.tokens)

    def _answered(self, prompt: Document, reply: list[int]) -> Document:
        tokens = np.concatenate([prompt.tokens, reply], dtype=np.int32)
        supervised = np.arange(len(tokens)) >= len(prompt.tokens)
        return replace(prompt, tokens=tokens, supervised=supervised)
