"""What the ranks of our own engine run. Each writes its share of the missing shards."""

import random
import time
from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

import torch

from dflash.corpus.replies import Writer
from dflash.corpus.states import capture_share
from dflash.corpus.store import open_corpus
from dflash.drafter.spec import choose_taps
from dflash.engines.decoder import SpeculativeDecoder
from dflash.engines.interface import Request
from dflash.planning.experiment import Experiment
from dflash.planning.records import GenerateRecord
from dflash.runtime.job import RankResult
from dflash.runtime.rank import Rank
from dflash.system.device import compile_counts, open_device, use_compile_cache_copy
from dflash.target.agreement import count_agreement
from dflash.target.capture import Capturer
from dflash.target.model import Target, load_model
from dflash.target.reference import PROMPTS, checked_target
from dflash.tokens.shards import SHARD_DOCUMENTS
from dflash.tokens.template import Template

SAMPLED_DOCUMENTS = 32


def generate(rank: Rank) -> RankResult:
    experiment, data = rank.job.experiment, rank.job.experiment.config.data
    target = load_target(experiment, open_device(rank.job.layout.gpus > 0, rank.threads))

    def count(tokens: int) -> None:
        rank.report(rank.status.done + tokens)

    @cache
    def decoder(stops: frozenset[int], temperature: float) -> SpeculativeDecoder:
        return SpeculativeDecoder(target, stops, temperature, on_step=count)

    def complete(
        asked: Sequence[Request], stops: Collection[int], temperature: float
    ) -> list[list[int]]:
        return [reply.tokens for reply in decoder(frozenset(stops), temperature).decode(asked)]

    template = Template.load(experiment.target_folder, experiment.config.target)
    writer = Writer(experiment, template)
    # As many shards at a time as fill the device. An interruption loses one such batch.
    replying = decoder(frozenset(template.stop_tokens), data.temperature)
    size = max(1, replying.max_batch_size(128 + data.max_new_tokens) // SHARD_DOCUMENTS)
    start = time.perf_counter()
    for batch in writer.batches(rank.shards, size):
        writer.write(batch, complete)
    return RankResult(tokens=rank.status.done, seconds=time.perf_counter() - start)


def capture(rank: Rank) -> RankResult:
    result = capture_share(rank, open_capturer(rank))
    result.compile = compile_counts()
    return result


def agreement(rank: Rank) -> RankResult:
    """The corpus ends with the target's own prompts, which are in doubt only from a server."""
    experiment = rank.job.experiment
    corpus, paths = open_corpus(experiment.paths), experiment.paths
    count = len(corpus.lengths)
    if not experiment.config.server.url:
        count -= GenerateRecord.read(paths).own_prompts or 0
    target = load_target(experiment, open_device(rank.job.layout.gpus > 0, rank.threads))
    agreed = tokens = 0
    for index in random.Random(0).sample(range(count), min(count, SAMPLED_DOCUMENTS)):
        same, seen = count_agreement(target, corpus[index])
        agreed, tokens = agreed + same, tokens + seen
        rank.report(tokens)
    return RankResult(tokens=tokens, agreed=agreed)


def open_capturer(rank: Rank) -> Capturer:
    experiment = rank.job.experiment
    use_compile_cache_copy(experiment.paths.folder("warmup"), rank.private_folder)
    capturer = load_capturer(experiment, open_device(rank.job.layout.gpus > 0, rank.threads))
    capturer.on_batch, capturer.waiting = rank.tick, rank.waiting
    return capturer


def load_capturer(experiment: Experiment, device: torch.device, check: bool = False) -> Capturer:
    """Alike in warmup and in every target rank, so that their compiled graphs match."""
    taps = choose_taps(experiment.config.drafter, experiment.target_shape.layers)
    return Capturer(load_target(experiment, device, taps, check), experiment.config.capture.fp8)


def load_target(
    experiment: Experiment, device: torch.device, taps: Sequence[int] = (), check: bool = False
) -> Target:
    """With `check`, it is refused unless its logits are transformers' own."""
    model = load_plain_model(experiment, device)
    return checked_target(model, taps, trial_prompts(experiment)) if check else Target(model, taps)


def load_plain_model(experiment: Experiment, device: torch.device) -> Any:
    dtype, trusted = getattr(torch, experiment.dtype), experiment.config.target.trust_remote_code
    return load_model(experiment.target_folder, device, dtype, trusted)


def trial_prompts(experiment: Experiment) -> list[list[int]]:
    encode = Template.load(experiment.target_folder, experiment.config.target).encode
    return [encode(prompt)[: experiment.config.data.max_length] for prompt in PROMPTS]
