"""The spool's limit, and the supervisor's judgement of its ranks."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny

from dflash.errors import UserError
from dflash.planning.experiment import Experiment
from dflash.planning.overlays import parse_config
from dflash.planning.topology import Layout
from dflash.runtime.job import Job, ShardTask, Status
from dflash.runtime.spool import Spool, row_bytes, spool_capacity
from dflash.runtime.supervisor import RankFailure, Watch
from dflash.system import device
from dflash.system.files import try_lock
from dflash.tokens.shards import write_shard


def config(**topology):
    settings = {"data": {"self_prompts": 1, "max_length": 128}, "train": {"row_tokens": 128}}
    return parse_config({"name": "x", "target": {"model": "x"}, "topology": topology} | settings)


@pytest.mark.parametrize("slots", [1, 2, 7])
def test_the_spool_passes_every_row_and_never_holds_too_many(slots, tmp_path):
    spool, held = Spool(tmp_path, slots), set()

    def write(first):
        for number in range(first, 60, 5):
            path = spool.reserve(number)
            held.add(number)
            assert len(held) <= slots
            path.with_suffix(".new").write_text(str(number))
            path.with_suffix(".new").rename(path)

    def read(first):
        pauses, seen = random.Random(first), []
        for number in range(first, 60, 3):
            time.sleep(pauses.random() / 100)
            with spool.take(number) as path:
                seen.append(int(path.read_text()))
                held.remove(number)
        return seen

    with ThreadPoolExecutor(8) as pool:
        writers, readers = pool.map(write, range(5)), pool.map(read, range(3))
        assert list(writers) == [None] * 5
        assert list(readers) == [list(range(first, 60, 3)) for first in range(3)]


@pytest.mark.parametrize("lengths", [[128], [2] * 64])
def test_no_row_is_larger_than_its_place_in_the_spool(lengths, tmp_path):
    documents = tiny.documents(lengths)
    write_shard(tmp_path / "row", documents, np.concatenate([d.states for d in documents]))
    assert (tmp_path / "row").stat().st_size <= row_bytes(config(), 512)
    with pytest.raises(UserError, match="spool_gib"):
        spool_capacity(config(spool_gib=1e-6), 512)


class Ranks:
    """Three ranks' status files, and a watch on them with a clock of its own."""

    def __init__(self, folder):
        experiment = Experiment(
            config=config(stall_seconds=10), gpus=0, dtype="float32", revision=""
        )
        layout = Layout(0, 3, 0)
        job = Job(
            experiment=experiment,
            layout=layout,
            entry_points={},
            task=ShardTask(shards=[]),
            folder=folder,
            cores=1,
        )
        self.now = 0
        self.watch = Watch(job, lambda: self.now)
        self.locks = [try_lock(job.status_file(number)) for number in range(3)]
        self.statuses = [Status(role="drafter", name=f"rank {n}", ticks=1) for n in range(3)]
        self.live(1)

    def live(self, seconds, beating=(0, 1, 2), ticking=(0, 1, 2)):
        for _ in range(seconds):
            self.now += 1
            for number, (status, lock) in enumerate(zip(self.statuses, self.locks, strict=True)):
                status.beats += number in beating
                status.ticks += number in ticking
                descriptor = os.open(lock.name, os.O_WRONLY)
                status.write(descriptor)
                os.close(descriptor)
            self.watch.check()


@pytest.mark.parametrize("state", ["running", "finished"])
def test_a_killed_rank_is_named_and_not_the_peer_that_it_brought_down(state, tmp_path):
    ranks = Ranks(tmp_path)
    ranks.live(30)
    ranks.statuses[2].state = state
    ranks.locks[2].close()
    ranks.statuses[0].state = "failed"
    with pytest.raises(RankFailure, match=r"^rank 2 died"):
        ranks.live(1)


@pytest.mark.parametrize("beating", [(0, 2), (0, 1, 2)], ids=["stopped", "hung"])
def test_a_stalled_rank_is_named_and_not_those_that_wait_for_it(beating, tmp_path):
    ranks = Ranks(tmp_path)
    ranks.statuses[0].blocked = ranks.statuses[2].blocked = True
    ranks.live(9, beating, ticking=())
    with pytest.raises(RankFailure, match=r"^rank 1 stalled"):
        ranks.live(3, beating, ticking=())


def test_a_long_wait_is_a_stall_only_if_nobody_moves(tmp_path):
    ranks = Ranks(tmp_path)
    for status in ranks.statuses:
        status.blocked = True
    ranks.live(30, ticking=[0])
    with pytest.raises(RankFailure, match=r"^rank 0, rank 1, rank 2 stalled"):
        ranks.live(12, ticking=())


def test_a_rank_compiles_into_its_own_copy_of_the_warm_cache(tmp_path, monkeypatch):
    used, warm = [], tmp_path / "warm/compiled/inductor"
    monkeypatch.setattr(device, "use_compile_cache", used.append)
    warm.mkdir(parents=True)
    (warm / "graph").write_text("whole")
    device.use_compile_cache_copy(tmp_path / "warm", tmp_path / "rank")
    copy = used[0] / "compiled/inductor/graph"
    assert used == [tmp_path / "rank"] and copy.read_text() == "whole"
    copy.write_text("half")
    assert (warm / "graph").read_text() == "whole"
