"""Stage generate: the target writes the replies, and prompts too where asked.

Token ids are kept as generated. Decoding and encoding them again would not give the same ids.
"""

import logging
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing
from typing import Any

import numpy as np

from dflash.data.shards import (
    SHARD_DOCUMENTS,
    Corpus,
    Digest,
    Shard,
    prompt_hashes,
    shard_path,
    write_shard,
)
from dflash.data.template import Template
from dflash.engines import store
from dflash.engines.replies import Writer
from dflash.engines.server import Server
from dflash.errors import UserError
from dflash.planning.experiment import Experiment
from dflash.planning.topology import target_layout
from dflash.runtime.supervisor import launch, throughput
from dflash.stage import run_stage
from dflash.system.files import atomic
from dflash.system.progress import Bar

log = logging.getLogger("dflash")


def generate(experiment: Experiment) -> dict[str, Any]:
    """Write the shards of text that are missing."""
    data, folder = experiment.config.data, experiment.folder("generate")
    prepared = experiment.record("prepare")
    count = prepared["shards"] + -(-data.self_prompts // SHARD_DOCUMENTS)
    if problem := store.foreseen_lack_of_space(experiment, experiment.token_bytes, prepared):
        raise UserError(problem)
    if data.replies == "keep":
        for number in range(prepared["shards"]):
            documents = list(Shard(shard_path(experiment.folder("prepare"), number)))
            write_shard(shard_path(folder, number), documents)
    missing = [number for number in range(count) if not shard_path(folder, number).exists()]
    speed = {}
    if missing:
        log.info("Writing %d of %d shards.", len(missing), count)
        speed = (_by_server if experiment.config.server.url else _by_ranks)(experiment, missing)
    return {"shards": count, **_survey(experiment, Corpus(folder, count)), **speed}


def _by_ranks(experiment: Experiment, shards: list[int]) -> dict[str, Any]:
    layout = target_layout(experiment, len(shards))
    modules, bar = {"target": "dflash.engines.builtin_ranks:generate"}, ("generate", None, "token")
    return throughput(layout, launch(experiment, layout, modules, {"shards": shards}, bar))


def _by_server(experiment: Experiment, shards: list[int]) -> dict[str, Any]:
    config, template = experiment.config, Template.of(experiment)
    server = Server(config.server, config.target.model, template)
    writer = Writer(experiment, template, server.complete)
    # Enough shards at a time that the server stays full while one waits for its last replies.
    writers = ThreadPoolExecutor(config.server.concurrency // SHARD_DOCUMENTS + 2)
    with closing(server), Bar("generate", None, "token") as bar:
        server.probe()
        start, left = time.perf_counter(), {writers.submit(writer.write, [n]) for n in shards}
        try:
            while left:
                done, left = wait(left, 0.5, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                bar.show(server.tokens, f"{len(left)} shards to go")
        finally:
            writers.shutdown(wait=False, cancel_futures=True)
    return {"tokens_per_s": server.tokens / (time.perf_counter() - start), "topology": "a server"}


def _survey(experiment: Experiment, corpus: Corpus) -> dict[str, Any]:
    """What later stages need to know of the text as a whole."""
    used = np.zeros(experiment.target_shape.vocab_size, bool)
    digest, prompts, labels = Digest(), [], 0
    for document in corpus:
        used[document.tokens] = True
        digest.add(document)
        prompts += prompt_hashes(document)
        labels += int((document.supervised[1:] & document.supervised[:-1]).sum())
    if not labels:
        raise UserError(
            "There is nothing to train on: no reply has two tokens. Raise data.max_length, and "
            "check that the target's chat template opens a reply."
        )
    with atomic(experiment.folder("generate") / "prompts.u64") as partial:
        np.array(prompts, "<u8").tofile(partial)
    template = Template.of(experiment)
    return {
        "conversations": len(corpus.lengths),
        "tokens": int(corpus.lengths.sum()),
        "digest": str(digest),
        "spare_token": template.spare_token(used),
    }


if __name__ == "__main__":
    run_stage("generate", generate)
