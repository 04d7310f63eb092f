"""Earlier rounds' documents, of which each round trains on some again, so as not to forget them."""

import bisect
import itertools
import logging
import random
from pathlib import Path

from dflash.corpus.store import open_corpus
from dflash.errors import Damaged
from dflash.follow.state import Home, State
from dflash.planning.paths import Paths
from dflash.tokens.shards import SHARD_DOCUMENTS, Document, Shard, shard_path, write_shard

log = logging.getLogger("dflash")


def sample_older(home: Home, state: State, target: str, calls: float, path: Path) -> None:
    """Write as many of this target's earlier documents as came of so many calls.

    Half are the latest, which are most like the new traffic. The rest are drawn evenly.
    """
    texts = {n: one for n, one in state.texts.items() if one.documents and one.target == target}
    starts = [0, *itertools.accumulate(text.documents for text in texts.values())]
    earlier = sum(one.calls for one in state.rounds if one.number in texts)
    if not (count := round(starts[-1] * min(1, calls / max(1, earlier)))):
        return

    def place(index: int) -> tuple[Path, int]:
        at = bisect.bisect_right(starts, index) - 1
        shard, within = divmod(index - starts[at], SHARD_DOCUMENTS)
        return shard_path(home.text([*texts][at]), shard), within

    latest = range(starts[-1] - count // 2, starts[-1])
    evenly = random.Random(state.next_number).sample(range(latest.start), count - len(latest))
    drawn = [*sorted(evenly), *latest]
    documents: list[Document] = []
    for shard_file, places in itertools.groupby(map(place, drawn), lambda pair: pair[0]):
        try:
            shard = Shard(shard_file)
            documents += [shard[within] for _, within in places]
        except Damaged as error:
            log.warning("%s Its text is passed over.", error)
    if documents:
        write_shard(path, documents)


def keep_documents(paths: Paths, older: Path, folder: Path) -> int:
    """Copy a round's own documents from its corpus to `folder`, and give their number."""
    replayed = {one.text_hash() for one in Shard(older)} if older.exists() else set()
    own = (one for one in open_corpus(paths, in_order=True) if one.text_hash() not in replayed)
    count = 0
    while documents := list(itertools.islice(own, SHARD_DOCUMENTS)):
        write_shard(shard_path(folder, count // SHARD_DOCUMENTS), documents)
        count += len(documents)
    return count
