"""What a target rank runs, on whichever engine: its share of the missing text or states."""

import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from dflash.corpus.replies import Writer
from dflash.corpus.states import capture_share
from dflash.corpus.store import open_corpus
from dflash.corpus.writing import write_shards
from dflash.engines.engine import Placement
from dflash.engines.interface import Completer
from dflash.engines.lookup import load_engine
from dflash.planning.records import GenerateRecord
from dflash.runtime.job import RankResult
from dflash.runtime.rank import Rank
from dflash.tokens.sampling import Sampling, from_json
from dflash.tokens.template import Template

if TYPE_CHECKING:
    from dflash.target.storing import Capturing

SAMPLED_DOCUMENTS = 32


def generate(rank: Rank) -> RankResult:
    experiment = rank.job.experiment
    engine = load_engine(experiment.engines.generate, experiment)
    with engine.open_writer(Placement.of(rank, "generate")) as completer:
        return generate_with(completer, rank)


def generate_with(completer: Completer, rank: Rank) -> RankResult:
    experiment = rank.job.experiment
    template = Template.load(experiment.target_folder, experiment.config.target)
    writer = Writer(experiment, template, completer.enforces_schemas)
    start = time.perf_counter()
    write_shards(completer, writer, rank.shards, lambda n: rank.report(rank.status.done + n))
    return RankResult(tokens=rank.status.done, seconds=time.perf_counter() - start)


def capture(rank: Rank) -> RankResult:
    with open_capturer(rank, "capture") as capturer:
        result = capture_share(rank, capturer)
    return result.model_copy(update={"compile": capturer.compile_counts()})


@contextmanager
def open_capturer(rank: Rank, stage: str) -> Iterator["Capturing"]:
    experiment = rank.job.experiment
    engine = load_engine(experiment.engines.capture, experiment)
    with engine.open_capturer(Placement.of(rank, stage)) as capturer:
        capturer.on_batch, capturer.waiting = rank.tick, rank.waiting
        yield capturer


def agreement(rank: Rank) -> RankResult:
    """Count the reply tokens that the target would have chosen, in a sample of the corpus."""
    from dflash.engines.builtin import load_target  # these import torch
    from dflash.system.device import open_device
    from dflash.target.agreement import count_agreement

    experiment = rank.job.experiment
    corpus, paths = open_corpus(experiment.paths), experiment.paths
    data, count = experiment.config.data, len(corpus.lengths)
    given = count - (GenerateRecord.read(paths).own_prompts or 0)  # its own prompts come last
    if not experiment.config.server.url:  # they are then in no doubt
        count = given
    rules = Template.load(experiment.target_folder, experiment.config.target).rules(data)
    target = load_target(experiment, open_device(rank.job.layout.gpus > 0, rank.threads))
    agreed, expected = 0, 0.0
    for index in random.Random(0).sample(range(count), min(count, SAMPLED_DOCUMENTS)):
        stated = from_json((document := corpus[index]).sampling)
        if data.replies == "generate" or index >= given:  # see EarlierText.note
            stated = Sampling(data.fixed_temperature).stated | stated
        if not (sampling := rules.sampling(stated)).schema:
            same, likely = count_agreement(target, document, sampling)
            agreed, expected = agreed + same, expected + likely
            rank.report(round(expected))
    return RankResult(tokens=round(expected), agreed=agreed)
