"""The traffic that bench replays: evaluate's prompts as sessions, and which to time at a load."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dflash.config import Config
from dflash.drafter.spec import DrafterSpec
from dflash.engines.deployment import Deployment
from dflash.engines.engine import Engine
from dflash.engines.http import Server
from dflash.engines.interface import Request
from dflash.errors import UserError
from dflash.planning.records import Decoded, Replies
from dflash.sources import HELD_OUT, bundled_names
from dflash.tokens.images import has_images
from dflash.tokens.sampling import Sampling
from dflash.tokens.sharing import unshared_tokens

CONCURRENCY = {"gpu": [1, 8, 32, 128], "cpu": [1, 4]}
PROMPTS = {"gpu": 8, "cpu": 4}  # sessions of each data set, at least, for each timing
# Each data set is halved. Settings are chosen on one half, and reported on the other.
CHOOSING, CONFIRMING = 0, 1
WAVES = {CHOOSING: 2, CONFIRMING: 3}  # each client makes at least about so many timed calls


class Session(NamedTuple):
    dataset: str
    calls: list[Request]  # in order, each after its logged history
    weight: float = 1.0  # in a timing, where a small data set has more than its share


@dataclass(frozen=True)
class Workload:
    datasets: dict[str, list[Decoded]]  # evaluate's prompts, with our own engine's replies
    stop_tokens: frozenset[int]
    concurrency: list[int]
    least_sessions: int  # to time, of each data set
    image_folders: tuple[Path, ...] = ()
    stand_ins: frozenset[str] = frozenset()  # data sets that are not timed beside held-out calls

    @classmethod
    def of(
        cls, config: Config, replies: Replies, gpus: int, image_folders: tuple[Path, ...] = ()
    ) -> "Workload":
        settings, device = config.bench, "gpu" if gpus else "cpu"
        return cls(
            replies.datasets,
            frozenset(replies.stop_tokens),
            CONCURRENCY[device] if settings.concurrency == "auto" else settings.concurrency,
            PROMPTS[device] if settings.prompts == "auto" else settings.prompts,
            image_folders,
            frozenset(bundled_names(config.evaluate.sources)),
        )

    def taken_by(self, server: type[Server]) -> "Workload":
        """The workload without the calls that such a server cannot take: those with images."""
        if server.takes_images:
            return self
        texts = {n: [*_without_images(own)] for n, own in self.datasets.items()}
        if not any(texts.values()):
            raise UserError("Every prompt has images, which only vLLM is sent. Bench with vLLM.")
        return replace(self, datasets={name: own for name, own in texts.items() if own})

    @property
    def calls(self) -> list[Request]:
        return [call for own in self.sessions.values() for one in own for call in one.calls]

    @property
    def uncached_tokens(self) -> float:
        """The mean number of a prompt's tokens that a server does not find in its prefix cache."""
        prompts = [np.array(call.prompt) for call in self.calls]
        return unshared_tokens(prompts) / len(prompts)

    def fit(self, deployment: Deployment, spec: DrafterSpec, engine: Engine) -> Deployment:
        """The deployment, with the context length and the concurrency that this load needs."""
        asked = itertools.chain(*self.datasets.values())
        longest = max(len(call.prompt) + call.max_new_tokens for call in asked)
        needed = min(spec.max_positions, longest + spec.block_size)
        return replace(
            deployment,
            context=engine.context(needed),
            concurrency=self.concurrency[-1],
            images=any(call.has_images for call in self.calls),
        )

    def request(self, decoded: Decoded) -> Request:
        return replace(to_request(decoded, self.stop_tokens), image_folders=self.image_folders)

    def timed(self, half: int) -> dict[int, list[Session]]:
        """The sessions to time at each load. None comes again until all of its half have come.

        Data sets count by their size, and are mixed.
        """
        halves = {name: own[half::2] or own for name, own in self.sessions.items()}
        queues = {name: itertools.cycle(own) for name, own in halves.items()}
        calls = sum(len(session.calls) for own in halves.values() for session in own)
        least = self.least_sessions if half == CONFIRMING else -(-self.least_sessions // 2)
        timed = {}
        for load in self.concurrency:
            share = WAVES[half] * load / calls
            counts = Counter({n: max(least, math.ceil(share * len(halves[n]))) for n in halves})
            names = random.Random(load).sample([*counts.elements()], counts.total())
            weights = {name: len(self.sessions[name]) / count for name, count in counts.items()}
            timed[load] = [next(queues[name])._replace(weight=weights[name]) for name in names]
        return timed

    def untimed(self) -> Iterator[Session]:
        """Sessions without end, to keep the load up. They start from those that are timed last."""
        places = [
            (-(index + 1) / len(own), name, index)
            for name, own in self.sessions.items()
            for index in range(len(own))
        ]
        return itertools.cycle(self.sessions[name][index] for _, name, index in sorted(places))

    @cached_property
    def sessions(self) -> dict[str, list[Session]]:
        """The sessions of each data set that is timed, shuffled."""
        return {
            name: [Session(name, [*map(self.request, one)]) for one in shuffled_sessions(own)]
            for name, own in self.datasets.items()
            if not (name in self.stand_ins and HELD_OUT in self.datasets)
        }


def shuffled_sessions(calls: list[Decoded]) -> list[list[Decoded]]:
    found: list[list[Decoded]] = []
    for call in calls:
        if not call.follows:
            found.append([])
        found[-1].append(call)
    random.Random(0).shuffle(found)
    return found


def _without_images(calls: list[Decoded]) -> Iterator[Decoded]:
    """The calls that have no image. One that followed a call with an image opens a session."""
    follows = False
    for call in calls:
        if not has_images(call.prompt):
            yield call._replace(follows=call.follows and follows)
        follows = not has_images(call.prompt)


def to_decoded(request: Request, reply: list[int], follows: bool = False) -> Decoded:
    """A request and its reply, as `Workload` takes them."""
    stated = dict(request.sampling.stated)
    return Decoded(list(request.prompt), reply, request.max_new_tokens, stated, follows)


def to_request(decoded: Decoded, stop_tokens: frozenset[int]) -> Request:
    sampling = Sampling(stop_tokens=stop_tokens, **decoded.sampling or {})
    return Request(decoded.prompt, decoded.max_new_tokens, sampling, (0,))
