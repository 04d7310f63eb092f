"""Identifying the servers of server.url by answers to fixed prompts: see planning/servers.py."""

import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from dflash.engines.interface import Request
from dflash.engines.remote import ServerPool
from dflash.errors import UserError
from dflash.planning.experiment import Experiment
from dflash.planning.hashes import HashCache, short_hash
from dflash.planning.paths import HASHES
from dflash.planning.servers import pin_writer
from dflash.sources import BUNDLED, model_folder
from dflash.tokens.sampling import Sampling
from dflash.tokens.template import Template

PROMPTS, TOKENS = 8, 16  # of each bundled set, and of each answer
SECONDS = 60.0


def identify_servers(experiments: Iterable[Experiment], forced: bool = False) -> bool:
    """Identify the model on each server that has text to write.

    Returns whether any answered, in which case the caller must plan again.
    """
    due = {
        (one.weights, one.config.server.model_dump_json()): one
        for one in experiments
        if one.config.server.url and not one.unresolved
        if forced or not any(one.paths.record(stage).exists() for stage in ("generate", "train"))
    }
    return sum(map(_identify, due.values())) > 0


def _identify(experiment: Experiment) -> bool:
    config = experiment.config
    try:
        folder = model_folder(config.target.model, experiment.revision, weights=False)
        template = Template.load(folder, config.target)
    except UserError:  # validate lists it with the others
        return False
    asked = ((url, _answers(experiment, template, url)) for url in config.server.urls)
    if answers := {url: own for url, own in asked if own}:
        hashes = HashCache(HASHES)
        pin_writer(experiment, hashes.pins, answers)
        hashes.save()
    return bool(answers)


def _answers(experiment: Experiment, template: Template, url: str) -> list[str]:
    """A hash of each of a server's greedy answers to the fixed prompts.

    Empty if the server fails, which generate will explain.
    """
    changes = {"url": url, "retries": 0, "timeout_seconds": SECONDS}
    settings, model = experiment.config.server.model_copy(update=changes), experiment.config.target
    lines = (path.read_bytes().splitlines()[:PROMPTS] for path in sorted(BUNDLED.glob("*.jsonl")))
    texts = [json.loads(line)["messages"][0]["content"] for own in lines for line in own]
    # Without the chat template, so that an edit of that is no other server.
    greedy = Sampling.of(template.stop_tokens)
    asked = [[Request(template.encode(template.start + text), TOKENS, greedy)] for text in texts]
    with (
        ThreadPoolExecutor(min(len(asked), settings.concurrency)) as threads,
        closing(ServerPool(settings, model.model, template, 2**31)) as server,
    ):
        try:
            server.probe()
            replies = threads.map(server.complete, asked)
            return [short_hash(template.decode(reply.tokens)) for (reply,) in replies]
        except UserError:
            return []
