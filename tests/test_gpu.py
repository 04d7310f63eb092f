"""The paths that only a GPU takes."""

import numpy as np
import pytest
import tiny
import torch
import torch.distributed as dist
from folders import Folder

from dflash.drafter.model import Probe, init_from_head
from dflash.drafter.recipe import FAST, PAPER, Phase
from dflash.engines.decoder import Proposer, SpeculativeDecoder
from dflash.engines.interface import Request
from dflash.system.device import open_device
from dflash.target.model import Target
from dflash.tokens.sampling import Sampling
from dflash.training.step import CudaGraphTrainer, Trainer
from dflash.training.validation import acceptance_length

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    ("kind", "recompute"),
    [({}, False), (tiny.DFLASH2 | {"sliding_layers": [0], "sliding_window": 200}, True)],
)
def test_compiled_flex_attention_equals_dense_in_outputs_and_gradients(kind, recompute):
    results = []
    for device in (open_device(True, 1), tiny.CPU):
        drafter, on_gpu = tiny.drafter(**kind).to(device), device.type == "cuda"
        for layer in drafter.layers:
            layer.recompute = recompute and on_gpu
        trainer = Trainer(drafter, tiny.tables(device=device), FAST, compiled=on_gpu)
        batch = tiny.collator(1024, 512, device=device).batch(
            tiny.documents([700, 40, 250]), Phase(8), (0,)
        )
        hidden = trainer.forward(drafter, batch.states, batch.blocks).hidden
        trainer.accumulate(batch)
        results.append({"out": hidden} | {name: w.grad for name, w in drafter.named_parameters()})
    flex, dense = results
    errors = {name: ((flex[name].cpu() - x).norm() / x.norm()).item() for name, x in dense.items()}
    print("relative error of outputs:", errors["out"], "and the largest:", max(errors.values()))
    assert max(errors.values()) < 1e-3, errors


@pytest.mark.parametrize("recipe", [PAPER, FAST])
def test_replayed_steps_equal_launched_ones_across_a_resume(recipe, caplog):
    caplog.set_level("INFO", "dflash")
    device = open_device(True, 1)
    collator, shapes = tiny.collator(256, 128, device=device), [Phase(4, True), Phase(8)]

    def build(kind):
        drafter, tables = tiny.drafter().to(device), tiny.tables(device=device)
        init_from_head(drafter, tables.head)
        drafter.probe = Probe(64).to(device)
        trainer = kind(drafter, tables, recipe, compiled=True)
        if kind is CudaGraphTrainer:
            trainer.capture_cuda_graphs(collator.batch([], shape, (0,)) for shape in shapes)
        return trainer

    def train(trainer, steps):
        for step in steps:
            for row in range(2):
                documents = tiny.documents([100 + step, 40], seed=2 * step + row)
                trainer.accumulate(collator.batch(documents, shapes[step > 1], (step,)))
            assert trainer.update(lr=1e-3 * (step + 1)).applied

    launched, first, second = map(build, (Trainer, CudaGraphTrainer, CudaGraphTrainer))
    train(launched, range(5))
    train(first, range(3))
    second.drafter.load_state_dict(first.drafter.state_dict())
    second.optimizer.load(first.optimizer.state())
    train(second, range(3, 5))
    weights = (trainer.drafter.state_dict() for trainer in (second, launched))
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)
    assert "without CUDA graphs" not in caplog.text


def test_steps_over_nccl_equal_those_without_a_process_group(tmp_path):
    """One rank is all that one card allows. It still makes every call that several would."""
    device = open_device(True, 1)
    collator = tiny.collator(256, 128, device=device)

    def trained(peers):
        drafter = tiny.drafter().to(device)
        trainer = Trainer(drafter, tiny.tables(device=device), FAST, True, node_peers=peers)
        assert bool(trainer.ddp) == bool(peers)
        for step in range(3):
            rows = [
                collator.batch(tiny.documents([100, 40], seed=2 * step + row), Phase(8), (step,))
                for row in range(2)
            ]
            for batch in rows:
                trainer.accumulate(batch, last=batch is rows[-1])
            assert trainer.update(lr=1e-3).applied
        return drafter.state_dict(), acceptance_length(trainer, rows, collator)

    alone = trained(None)
    dist.init_process_group("nccl", world_size=1, rank=0, store=dist.FileStore(f"{tmp_path}/s", 1))
    try:
        torch.testing.assert_close(trained(dist.group.WORLD), alone, atol=1e-4, rtol=0)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "gemma4"])
def test_recorded_decoding_equals_decoding_on_the_cpu(family):
    rng = np.random.default_rng(0)
    asked = [
        Request(rng.integers(256, size=3 + i).tolist(), 2 + 3 * i, Sampling.of([5]))
        for i in range(12)
    ]
    expected = SpeculativeDecoder(Target(tiny.language_model(family))).decode(asked)
    device = open_device(True, 1)
    target = Target(tiny.language_model(family).to(device), [1, 3])
    for proposer in (None, Proposer(tiny.drafter().to(device), target)):
        engine = SpeculativeDecoder(target, proposer)
        assert engine.uses_cuda_graphs
        assert [r.tokens for r in engine.decode(asked)] == [r.tokens for r in expected]


def test_training_compiles_nothing_after_warmup(tmp_path):
    tiny.language_model(head_dim=64).save_pretrained(tmp_path / "target")
    tiny.tokenizer().save_pretrained(tmp_path / "target")
    folder = Folder.create(tmp_path / "work", tmp_path / "target")
    folder.configure(dtype="bfloat16", topology={"gpus": 1})
    folder.run("train")
    for stage in ("capture", "train"):
        counts = folder.record(stage)["compile"]
        assert (counts["cache_misses"], counts["recompiles"]) == (0, 0)
    assert counts["cache_hits"] > 0
