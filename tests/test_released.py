"""Files that released versions wrote must open for good. Never write those in released/ again."""

from pathlib import Path

import pytest
import tiny
import torch

from dflash.drafter.model import Drafter
from dflash.drafter.recipe import FAST
from dflash.drafter.spec import DrafterSpec
from dflash.formats.weights import load_drafter
from dflash.planning.train_state import TrainState
from dflash.tokens.shards import Shard
from dflash.tokens.states import decode_states
from dflash.training import checkpoints
from dflash.training.optimizer import Optimizer

V1 = Path(__file__).parent / "released" / "v1"


@pytest.mark.parametrize("kind", ["text", "bfloat16", "float8"])
def test_shards(kind):
    (document,) = Shard(V1 / f"{kind}.arrow")
    assert document.tokens.tolist() == [5, 6, 7]
    assert document.supervised.tolist() == [False, True, True] and document.validation
    if kind != "text":
        states = decode_states(torch.tensor(document.states), 2, kind == "float8", torch.bfloat16)
        assert states.tolist() == [[1, 2, 4, -8]] * 3


def test_a_checkpoint_and_its_export():
    checkpoint = checkpoints.latest(V1)
    drafter = Drafter(DrafterSpec(**TrainState(**checkpoint.progress).spec))
    drafter.load_state_dict(checkpoint.weights)
    optimizer = Optimizer(drafter, muon=FAST.muon, dtype=torch.float32)
    optimizer.load(checkpoint.moments)
    torch.testing.assert_close(optimizer.state(), checkpoint.moments)
    exported = load_drafter(V1 / "drafter", tiny.CPU, torch.float32)
    assert exported.spec == drafter.spec
    torch.testing.assert_close(exported.state_dict(), drafter.state_dict())
