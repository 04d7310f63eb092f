"""Files that released versions wrote must open for good. Never write those in released/ again."""

import json
from pathlib import Path

import pytest
import tiny
import torch

from dflash.corpus.states import _read_plan
from dflash.drafter.model import Drafter
from dflash.drafter.recipe import FAST
from dflash.drafter.spec import DrafterSpec
from dflash.formats.weights import load_drafter
from dflash.planning import records
from dflash.planning.train_state import TrainState
from dflash.tokens.shards import Shard
from dflash.tokens.states import decode_states
from dflash.training import checkpoints
from dflash.training.optimizer import Optimizer

V1, V2 = (Path(__file__).parent / "released" / name for name in ("v1", "v2"))  # 12a62e6, 2a50516


@pytest.mark.parametrize("kind", ["text", "bfloat16", "float8"])
def test_shards(kind):
    (document,) = Shard(V1 / f"{kind}.arrow")
    assert document.tokens.tolist() == [5, 6, 7]
    assert document.supervised.tolist() == [False, True, True] and document.validation
    if kind != "text":
        states = decode_states(torch.tensor(document.states), 2, kind == "float8", torch.bfloat16)
        assert states.tolist() == [[1, 2, 4, -8]] * 3


@pytest.mark.parametrize("name", ["prepare", "generate", "capture", "train"])
def test_records(name):
    stored = json.loads((V2 / f"{name}.json").read_text())
    record = getattr(records, f"{name.title()}Record").load(V2 / f"{name}.json")
    scalars = {key: value for key, value in stored.items() if not isinstance(value, dict | list)}
    assert record.model_dump().items() >= scalars.items()


def test_the_capture_plan():
    plan = _read_plan(V2, 320)
    assert plan.homes == [divmod(document, 256) for document in range(320)]


@pytest.mark.parametrize(
    ("folder", "architecture"),
    [(V1, "dflash"), (V2 / "dflash2", "dflash2"), (V2 / "dspark", "dspark")],
)
def test_a_checkpoint_and_its_export(folder, architecture):
    checkpoint = checkpoints.latest(folder)
    drafter = Drafter(DrafterSpec(**TrainState(**checkpoint.progress).spec))
    drafter.load_state_dict(checkpoint.weights)
    optimizer = Optimizer(drafter, muon=FAST.muon, dtype=torch.float32)
    optimizer.load(checkpoint.moments)
    torch.testing.assert_close(optimizer.state(), checkpoint.moments)
    exported = load_drafter(folder / "drafter", tiny.CPU, torch.float32)
    assert exported.spec == drafter.spec and drafter.spec.architecture == architecture
    torch.testing.assert_close(exported.state_dict(), drafter.state_dict())
