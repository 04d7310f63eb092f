"""The stored hidden states: which shard holds each excerpt's, and which are still to capture.

States are found by their document's text and their place in it. A shard of another cache that holds
any is hard-linked into this one. So it takes no more disk, and stays when that cache is removed.
"""

import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from pydantic import BaseModel

from dflash.corpus.store import open_corpus
from dflash.errors import Damaged, check_version
from dflash.planning import migrate
from dflash.planning.experiment import Experiment
from dflash.planning.origins import reusable_caches
from dflash.planning.paths import Paths
from dflash.planning.records import GenerateRecord
from dflash.runtime.job import RankResult
from dflash.runtime.rank import Rank
from dflash.system.files import read_json, write_text
from dflash.tokens.excerpts import Excerpt, Span, excerpt_spans
from dflash.tokens.shards import Document, Shard, shard_path

if TYPE_CHECKING:
    from dflash.target.storing import Capturing

log = logging.getLogger(__name__)

SHARD_BYTES = 400 * 2**20
MOST_EXCERPTS = 256
PLACE = np.array([2**32, 1])  # makes one number of a document and a position
PLAN_VERSION = 3


class Plan(BaseModel):
    version: int = PLAN_VERSION
    digest: str  # of the corpus
    excerpts: list[tuple[int, int]]  # each one's document and start, in order
    homes: list[tuple[int, int]]  # for each: its shard, and its index there


class States:
    """The corpus's excerpts, with their states."""

    def __init__(self, paths: Paths) -> None:
        self.folder, generated = paths.folder("capture"), GenerateRecord.read(paths)
        plan = _read_plan(self.folder, generated.conversations)
        if not plan or plan.digest != generated.digest:
            raise Damaged(self.folder / "plan.json", "it is missing or cut short")
        self.locations, self._starts = np.array(plan.homes), np.array(plan.excerpts) @ PLACE
        self._open = lru_cache(4096)(Shard)

    def __getitem__(self, span: Span) -> Document:
        """A span's text and states, from the stored excerpt that holds them."""
        holder = self._starts.searchsorted(PLACE @ span[:2], "right") - 1
        shard, index = self.locations[holder].tolist()
        return self._open(shard_path(self.folder, shard))[index].part(*span[1:])

    def members(self, shard: int) -> list[int]:
        """The excerpts of a shard that is still to be captured, in order."""
        return np.flatnonzero(self.locations[:, 0] == shard).tolist()


def plan_states(experiment: Experiment, thorough: bool = False) -> dict[int, int]:
    """Plan the capture, and return the token count of each missing shard, by its number.

    With `thorough`, every byte of the stored shards is checked.
    """
    paths, folder = experiment.paths, experiment.paths.folder("capture")
    own = {int(p.stem[-6:]): p for p in sorted(folder.glob("shard-*.arrow")) if _kept(p, thorough)}
    with suppress(Damaged):
        if own.keys() >= set(States(paths).locations[:, 0].tolist()):
            return {}
    (folder / "plan.json").unlink(missing_ok=True)  # first: the numbers may change their meaning

    corpus = open_corpus(paths, in_order=True)
    spans = list(map(Span._make, excerpt_spans(corpus, experiment.stored_window).tolist()))
    texts = [text for path in corpus.paths for text, _, _ in Shard(path).places()]
    unassigned = defaultdict[str, list[int]](list)
    for number, span in enumerate(spans):
        unassigned[texts[span.document]].append(number)
    locations: dict[int, tuple[int, int]] = {}

    def claim_shard(number: int) -> bool:
        """Assign a shard's states to the excerpts that lie in them, or remove it if none does."""
        path, before = shard_path(folder, number), len(locations)
        for index, (text, start, end) in enumerate(Shard(path).places()):
            wanted = unassigned.pop(text, [])
            held = {n for n in wanted if start <= spans[n].start and spans[n].end <= end}
            locations.update(dict.fromkeys(held, (number, index)))
            unassigned[text] = [n for n in wanted if n not in held]
        if len(locations) == before:
            path.unlink()
        return len(locations) > before

    taken = {number for number in own if claim_shard(number)}
    free, had = (number for number in itertools.count() if number not in taken), len(locations)
    number = next(free)
    for path in (
        p for other in reusable_caches(experiment, "capture") for p in other.glob("shard-*.arrow")
    ):
        with suppress(OSError):  # it is on another disk, or this one has no hard links
            if len(locations) < len(spans) and _damage(path, thorough) is None:
                shard_path(folder, number).hardlink_to(path)
                number = next(free) if claim_shard(number) else number
    if len(locations) > had:
        log.info(
            "The states of %d documents were captured before, and are reused.",
            len({spans[index].document for index in [*locations][had:]}),
        )

    left, missing = {n: span for n, span in enumerate(spans) if n not in locations}, {}
    groups = _divide(left, experiment.token_bytes)
    for group, shard in zip(groups, itertools.chain([number], free), strict=False):
        locations |= {excerpt: (shard, index) for index, excerpt in enumerate(group)}
        missing[shard] = sum(spans[n].end - spans[n].start for n in group)
    plan = Plan(
        digest=GenerateRecord.read(paths).digest,
        excerpts=[span[:2] for span in spans],
        homes=[locations[n] for n in range(len(spans))],
    )
    write_text(folder / "plan.json", plan.model_dump_json())
    return missing


def capture_share(rank: Rank, capturer: "Capturing") -> RankResult:
    """Write this rank's share of the shards that the plan lacks."""
    experiment = rank.job.experiment
    corpus, states = open_corpus(experiment.paths, in_order=True), States(experiment.paths)
    spans = excerpt_spans(corpus, experiment.stored_window)

    def excerpts(shard: int) -> list[Excerpt]:
        return [Excerpt.at(corpus, Span(*own)) for own in spans[states.members(shard)].tolist()]

    shards = ((shard_path(states.folder, number), excerpts(number)) for number in rank.shards)
    start, tokens = time.perf_counter(), 0
    for count in capturer.write(shards):
        rank.report(tokens := tokens + count)
    return RankResult(tokens=tokens, seconds=time.perf_counter() - start)


def _divide(spans: dict[int, Span], token_bytes: int) -> Iterator[list[int]]:
    """Divide spans among shards. Those of a document stay together, so that it is read once."""
    group: list[int] = []
    size = 0
    for _, own in itertools.groupby(spans, lambda number: spans[number].document):
        for number in own:
            group.append(number)
            size += (spans[number].end - spans[number].start) * token_bytes
        if size >= SHARD_BYTES or len(group) >= MOST_EXCERPTS:
            yield group
            group, size = [], 0
    if group:
        yield group


def _read_plan(folder: Path, documents: int) -> Plan | None:
    try:
        stored = read_json(folder / "plan.json")
        check_version(folder / "plan.json", stored["version"], PLAN_VERSION)
        return Plan.model_validate(migrate.capture_plan(stored, documents))
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return None


def _kept(path: Path, thorough: bool) -> bool:
    if error := _damage(path, thorough):
        log.warning("%s It will be captured again.", error)
        path.unlink()
    return error is None


def _damage(path: Path, thorough: bool) -> Damaged | None:
    try:
        shard = Shard(path)
        if thorough:
            list(shard)
    except Damaged as error:
        return error
    return None
