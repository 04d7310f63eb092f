"""The parts of contest.py that run in other environments: speculators' pipeline, and a vLLM hook.

Text, data, states and training steps are speculators 0.9.0's own commands and code, in one process
for each head, so that compiles are paid once. States are cached. A run is charged its median step,
and so never for a compile, a stall, a validation or a checkpoint. Smaller budgets get the draft
vocabulary of the whole text. Its Triton losses run outside the graph, as in peer_step.py.
"""

import fcntl
import gc
import json
import os
import resource
import shutil
import statistics
import sys
import time
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

HOME = Path("results/contest").absolute()
PEER, QUIET = HOME / "peer", HOME / "quiet.lock"  # start-ups share it, and timed work does not
COMMON = {"epochs": 5, "max-anchors": 3072, "draft-vocab-size": 32000, "log-freq": 100}
COMMON["mask-token-id"] = 16  # one that SmolLM2 never uses; its own choice would be the stop token
HEADS = {  # the settings of its two examples. Widths follow the target's.
    "dflash": {"num-layers": 5, "block-size": 16, "total-seq-len": 8192}
    | {"loss-fn": "ce", "per-position-loss-weight": "dpace"},
    "dspark": {"num-layers": 3, "block-size": 8, "total-seq-len": 4096}
    | {"loss-fn": '{"ce": 0.1, "tv": 0.9}', "markov-rank": 256},
}
HELD_OUT = 0.02  # of all prompts, as in ours
RATE_FACTOR, RATES = 3, 3  # between the rates that are tried; and how many, to each side at most


class Job(NamedTuple):
    target: str
    taps: list[int]
    temperature: float
    reply_tokens: int
    concurrency: int
    shares: list[float]
    tuning_share: float
    rate: float  # the first to try
    args: list[str]  # more for its trainer
    text_url: str = ""
    states_url: str = ""


class Swapping:
    """An extension of vLLM's worker, so that one server serves all drafters of one shape."""

    def swap_drafter(self: Any, folder: str) -> None:
        from safetensors.torch import load_file
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator

        runner, config = self.model_runner, self.vllm_config
        weights = load_file(Path(folder, "model.safetensors")).items()
        own = config.speculative_config.draft_model_config
        with runner.draft_context(), set_current_vllm_config(config):
            drafter = runner.get_draft_model()
            reload_weights_from_iterator(config, drafter, weights, True, model_config=own)


def store(name: str, value: dict[str, Any]) -> None:
    (path := HOME / f"{name}.json").parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".partial").write_text(json.dumps(value))
    path.with_suffix(".partial").replace(path)


def load(name: str) -> dict[str, Any]:
    """What an earlier step stored, or nothing."""
    return json.loads(path.read_text()) if (path := HOME / f"{name}.json").exists() else {}


def flags(settings: dict[str, Any]) -> list[str]:
    return [f"--{name}={value}" for name, value in settings.items()]


def command(name: str, settings: dict[str, Any], *switches: str) -> float:
    """Run one of its commands, and give the seconds."""
    from speculators.cli import app

    start = time.perf_counter()
    app([name, *flags(settings), *switches], standalone_mode=False)
    return time.perf_counter() - start


def make_data(job: Job) -> None:
    """Each timed command follows a short one, which warms its server up."""
    text, data, states = PEER / "text.jsonl", PEER / "data", PEER / "states"
    rows = len((HOME / "prompts.jsonl").read_bytes().splitlines())
    few, sockets = -(-rows // 32), resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (sockets, sockets))
    if not load("peer/text-made"):
        settings = {"endpoint": f"{job.text_url}/v1/chat/completions", "model": job.target}
        settings |= {"dataset": HOME / "prompts.jsonl", "concurrency": job.concurrency}
        settings |= {"max-tokens": job.reply_tokens, "outfile": text}
        settings["sampling-params"] = json.dumps({"temperature": job.temperature})
        for limit in few, rows:
            text.unlink(missing_ok=True)
            seconds = command("regenerate-responses", settings | {"limit": limit})
        if (written := len(text.read_bytes().splitlines())) < 0.99 * rows:
            raise SystemExit(f"Only {written} of {rows} replies were written. See {PEER}.")
        store("peer/text-made", {"seconds": seconds})
    if not load("peer/states-made"):
        shutil.rmtree(data, ignore_errors=True)
        settings = {"model": job.target, "data": text, "output": data}
        seconds = command("prepare-data", settings, "--no-skip-token-freq")
        store("start-ups/peer-prepare", {"seconds": seconds})
        settings = {"endpoint": f"{job.states_url}/v1", "preprocessed-data": data, "output": states}
        settings["concurrency"] = -(-job.concurrency // 16)  # its client has one thread
        for limit in few, rows:
            shutil.rmtree(states, ignore_errors=True)
            own = settings | {"max-samples": limit}
            seconds = command("generate-offline-data", own, "--fail-on-error")
        store("peer/states-made", {"seconds": seconds})
    for head in HEADS:  # untrained, for the servers to start on
        train(job, head, 1, job.rate, PEER / f"{head}-blank", "--dry-run")
    store("peer/data-made", {"rows": rows})


@cache
def outside_the_graph(loss: Any) -> Any:
    """Its Triton losses do not trace under torch 2.11."""
    import torch

    return torch.compiler.disable(loss)


def train(
    job: Job, head: str, share: float, rate: float, folder: Path, *more: str
) -> dict[str, Any]:
    """Train on a share of the text, and give the run's figures. The drafter is in `folder`."""
    import torch
    from datasets import load_from_disk
    from speculators.train import cli, dataloader
    from speculators.train.config import TrainConfig

    gpu, figures = torch.cuda.is_available(), dict[str, Any]()

    class Timed(cli.Trainer):
        def setup_model(self) -> None:
            if not gpu:
                self.local_rank = self.device_type = "cpu"
            super().setup_model()

        def run_training(self) -> None:
            own, ends = self.config.train_call_kwargs, [time.perf_counter()]
            losses = own["loss_config"].items()
            own["loss_config"] = {k: (outside_the_graph(f), weight) for k, (f, weight) in losses}
            if "tv_loss_fn" in own:
                own["tv_loss_fn"] = outside_the_graph(own["tv_loss_fn"])
            for epoch in range(self.config.num_epochs):  # each step waits for the one before it
                self.train_epoch(epoch, step_callback=lambda: ends.append(time.perf_counter()))
            steps = [end - start for start, end in pairwise(ends)]
            figures.update(steps=len(steps), train=len(steps) * statistics.median(steps))
            figures.update(train_with_stalls=sum(steps), validation=self.validation())
            self.checkpointer.save_checkpoint(self.model, [], "drafter")

        def validation(self) -> float:
            """The greedy acceptance length, by training's graphs: its own would compile more."""
            accepted = blocks = 0.0
            for batch in self.val_loader:
                row = {
                    k: v.to(self.local_rank) if torch.is_tensor(v) else v for k, v in batch.items()
                }
                with torch.autocast(self.device_type, self.config.hidden_states_dtype):
                    metrics = self.model(**row, **self.config.train_call_kwargs)[2]
                accepted += metrics["eal_sum"].item()
                blocks += metrics["eal_total"].item()
            return accepted / max(blocks, 1)

    def forked(*args: Any, **options: Any) -> Any:
        """Spawned workers would import for longer than a small run trains."""
        context = options["multiprocessing_context"] and "fork"
        options |= {"multiprocessing_context": context, "worker_init_fn": None}
        return torch.utils.data.DataLoader(*args, **options)

    whole, data = load_from_disk(PEER / "data"), folder / "data"
    held_out = max(1, round(HELD_OUT * len(whole)))
    rows = round(share * (len(whole) - held_out))
    shutil.rmtree(folder, ignore_errors=True)
    whole.select(range(rows + held_out)).save_to_disk(data)  # a row's states go by its number
    settings = COMMON | HEADS[head] | {"speculator-type": head, "lr": rate, "save-path": folder}
    settings |= {"verifier-name-or-path": job.target, "on-missing": "raise", "data-path": data}
    settings |= {"hidden-states-path": PEER / "states", "log-dir": folder / "logs"}
    settings["token-freq-path"] = PEER / "data/token_freq.pt"
    settings["train-data-ratio"] = (rows + 0.5) / (rows + held_out)
    if not gpu:
        settings |= {"draft-attn-impl": "sdpa", "loss-implementation": "eager"}
    words = [*flags(settings), "--target-layer-ids", *map(str, job.taps), *job.args, *more]
    torch._dynamo.config.recompile_limit = 256  # or a later run might go on uncompiled
    with (
        patch.object(cli, "Trainer", Timed),
        patch.object(dataloader, "DataLoader", forked),
        patch("torch.accelerator.synchronize", torch.cuda.synchronize if gpu else lambda: None),
    ):
        cli.main(TrainConfig.resolve(words))
    return figures | {"rate": rate, "drafter": str(folder / "drafter")}


def trained(job: Job, head: str, share: float, rate: float) -> dict[str, Any]:
    if not load(name := f"peer/{head}-{share:g}-{rate:.2g}"):
        store(name, train(job, head, share, rate, HOME / name))
    return load(name)


def enter(job: Job, head: str) -> None:
    """Raise or lower the rate until neither helps, and then train each budget at that rate."""
    best, scores = 0, dict[int, float]()
    while powers := [n for n in (best - 1, best, best + 1) if n not in scores and abs(n) <= RATES]:
        for power in powers:
            run = trained(job, head, job.tuning_share, job.rate * RATE_FACTOR**power)
            scores[power] = run["validation"]
        best = max(scores, key=lambda power: (scores[power], -abs(power)))
    tried = {f"{job.rate * RATE_FACTOR**power:.2g}": scores[power] for power in sorted(scores)}
    for share in job.shares:
        entry = {"arm": f"speculators-{head}", "share": share, "validation_by_rate": tried}
        entry["text"] = share * load("peer/text-made")["seconds"]
        entry["capture"] = share * load("peer/states-made")["seconds"]
        entry |= trained(job, head, share, job.rate * RATE_FACTOR**best)
        store(f"entries/speculators-{head}-{share:g}", entry)


def train_head(job: Job, head: str) -> None:
    """Compile beside the other start-ups, and then train with the GPU to itself."""
    os.register_at_fork(after_in_child=gc.freeze)  # a loader's worker must free nothing of CUDA's
    with QUIET.open("a+") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        start, few = time.perf_counter(), ["--epochs=1", "--max-steps=3"]
        train(job, head, job.tuning_share, job.rate, PEER / f"{head}-rehearsal", *few)
        store(f"start-ups/peer-compile-{head}", {"seconds": time.perf_counter() - start})
        fcntl.flock(lock, fcntl.LOCK_EX)
        enter(job, head)


if __name__ == "__main__":
    part, given = sys.argv[1], Job(**json.loads(sys.argv[2]))
    make_data(given) if part == "data" else train_head(given, part)
