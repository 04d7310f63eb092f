"""Served speed-up against GPU seconds, for speculators' pipeline and ours. Prints lines of JSON.

    python benchmarks/contest.py DATA_FOLDER [OVERLAY...] --peer ENV/bin/python --vllm ENV/bin/vllm

Both get the target of small-task.yaml and the OVERLAYs, GSM8K's training prompts and no
others, and replies at one temperature. A budget is a share of the prompts, with as many passes as
the largest. Each is charged for text, capture and training: ours as measured, and the peer its
share of one run over all prompts, and its steps (see peer_pipeline.py). Tuning its rate is free.
Start-ups are given apart. They overlap each other, which lengthens them, but never any timed work.

One vLLM 0.36 server for each shape of drafter takes each budget's weights in turn, and counts its
acceptance on equally many prompts of each test set. The times of a prefill and of a verify step do
not depend on the weights. So only the largest budget is timed, and each budget's time for a token
is that prefill's share, plus that step over its own acceptance length. A host's speed drifts, so
the servers take turns, and each time is the median of those.

All that is made is stored in results/contest/, with the plot, and a second run goes on from there,
and serves it all anew. So give other OVERLAYs another --name, and delete that folder for another
target or data.
"""

import argparse
import fcntl
import itertools
import json
import logging
import os
import shlex
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import in_process
import numpy as np
import runs
from contest_figures import CHARGES, THEIRS, entries, report
from peer_pipeline import HEADS, HOME, PEER, QUIET, Job, flags, load, store
from standard_task import TESTS

from dflash.config import EngineConfig
from dflash.data.reader import Tally
from dflash.engines import process
from dflash.engines.address import keyed_port, private_socket
from dflash.engines.deployment import Deployment
from dflash.engines.interface import Counters, Request
from dflash.engines.vllm import PINNED, Vllm, VllmServer
from dflash.errors import UserError
from dflash.formats.config import read_spec
from dflash.measure.load import measure
from dflash.measure.workload import CONFIRMING, Workload, to_decoded
from dflash.planning.experiment import Experiment
from dflash.planning.overlays import overlaid
from dflash.planning.served import PLAIN, Tuning
from dflash.system.files import read_json
from dflash.tokens.prompts import PromptReader
from dflash.tokens.sampling import Sampling
from dflash.tokens.template import Template

log = logging.getLogger("dflash")

HERE, PARTS = Path(__file__).parent, ["data", "ours", "peer", "serve"]
TEMPERATURES, CONTEXT, REHEARSED_STEPS = (0.0, 0.7), 2048, 25
# Each server's share of the GPU, and its KV cache, so that several fit: for data, and to be timed.
MEMORY = {True: (0.05, 7 * 10**9), False: (0.03, 2 * 10**9)}
OURS = {"drafter": {"architecture": "dflash2"}, "train": {"row_tokens": 10240, "steps": 1500}}
OURS["data"] = {"default_temperature": 0.7}
GRAPHS = Tuning(all_graphs=True, prefill_graphs=8192)  # as bench has them for so small a target


class Contest:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.env, self.failures = options, dict(os.environ), list[UserError]()
        rows = (options.data / "gsm8k_train.jsonl").read_bytes().splitlines()[: options.rows]
        chats = ([{"role": "user", "content": json.loads(row)["question"]}] for row in rows)
        data = {"sources": [str(HOME / "prompts.jsonl")], "self_prompts": 0}
        own = {"data": data, "evaluate": {"max_prompts": options.prompts}}
        store("overlay", overlaid(OURS, own | {"bench": {"engine": "none"}}))
        lines = (json.dumps({"messages": chat}) + "\n" for chat in chats)
        (HOME / "prompts.jsonl").write_text("".join(lines))
        self.overlays = [runs.SMALL_TASK, HOME / "overlay.json", *options.overlays]
        self.base = runs.run("contest-base", {}, self.overlays, "validate")
        self.engine = Vllm("vllm", EngineConfig(command=[options.vllm], args=options.args), 1, HOME)
        self.program = self.engine.program(PINNED)  # before our stages change the environment
        files = str(self.base.target_folder), None, False, HOME, HOME
        most = max(options.prompts, *options.loads)
        self.plain = Deployment(*files, 0, CONTEXT, most, tuning=GRAPHS)
        self.template = Template.load(self.base.target_folder, self.base.config.target)
        layers, rules = self.base.target_shape.layers, self.template.rules(self.base.config.data)
        self.job = Job(
            *(self.plain.model, [2, layers // 2, layers - 3]),
            *(rules.sampling({}).temperature, rules.limit({}), options.concurrency),
            *(sorted(options.shares), options.tuning_share),
            *(options.peer_rate, options.peer_args),
        )

    @contextmanager
    def server(self, name: str, deployment: Deployment, *more: str) -> Iterator[str]:
        """Gives its URL. The peer's clients need a port."""
        share, cache = MEMORY[for_data := name in ("text", "states")]
        memory = {"gpu-memory-utilization": share, "kv-cache-memory-bytes": cache}
        command = self.engine.command(self.program, deployment)
        command += [*flags(memory) * bool(self.base.gpus), "--disable-uvicorn-access-log", *more]
        env = {**self.program.env, "VLLM_CACHE_ROOT": str(HOME / "compiled" / name)}
        if deployment.draft_length:
            command.append("--worker-extension-cls=peer_pipeline.Swapping")
            path = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(HERE.absolute())]))
            env |= {"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": path}
        start, log_file = time.perf_counter(), HOME / f"logs/{name}.log"
        with (
            keyed_port("") if for_data else private_socket() as address,
            process.serving(name, command, replace(address, key=""), log_file, "", env),
        ):
            store(f"start-ups/vllm-{name}", {"seconds": time.perf_counter() - start})
            yield address.url

    def run_peer(self, part: str, job: Job) -> None:
        command = [self.options.peer, HERE / "peer_pipeline.py", part, json.dumps(job._asdict())]
        env = self.env | {"no_proxy": "127.0.0.1", "HF_DATASETS_CACHE": str(PEER / "cache")}
        process.run(f"speculators' {part}", command, HOME / f"logs/peer-{part}.log", "", env)

    def run_ours(self, share: float, steps: int, drafter: dict[str, Any]) -> Experiment:
        settings = {"data": {"share": share}, "train": {"steps": steps}, "drafter": drafter}
        name = f"contest-{self.options.name}-{share:g}-{steps}"
        return runs.run(name, settings, self.overlays, "export", afresh=True)

    def make(self) -> None:
        """The peer's text and states, and our drafters. We compile while its two servers start."""
        name, parts = self.options.name, self.options.parts
        shares = [s for s in sorted(self.options.our_shares) if not load(f"entries/{name}-{s:g}")]
        shares *= "ours" in parts
        needs_data = "data" in parts and not load("peer/data-made")
        with ExitStack() as servers, ThreadPoolExecutor() as pool:
            wanted = self._data_servers().items() if needs_data else []
            urls = {k: pool.submit(servers.enter_context, server) for k, server in wanted}
            if shares:
                start = time.perf_counter()
                self.run_ours(shares[0], min(REHEARSED_STEPS, self.base.config.train.steps), {})
                store(f"start-ups/{name}-compile", {"seconds": time.perf_counter() - start})
            if needs_data:
                self.run_peer("data", self.job._replace(**{k: v.result() for k, v in urls.items()}))
        for share in reversed(shares):
            shape = {}  # that of the largest, since `auto` goes by the text
            if earlier := entries().get(name):
                spec = read_spec(Path(earlier[-1]["drafter"]))[0]
                shape = {"sliding_window": spec.sliding_window or 0}
                shape["mask_token_id"] = spec.mask_token_id
            start, steps = time.perf_counter(), max(1, round(share * self.base.config.train.steps))
            drafter = self.run_ours(share, steps, shape).paths.drafter.absolute()
            charged = {charge: in_process.WORKED.pop(stage) for charge, stage in CHARGES.items()}
            rest = time.perf_counter() - start - sum(charged.values())
            store(f"start-ups/{name}-{share:g}-other-stages", {"seconds": rest})
            about = {"arm": name, "share": share, "steps": steps, "drafter": str(drafter)}
            store(f"entries/{name}-{share:g}", about | charged)

    def _data_servers(self) -> dict[str, Any]:
        layers = [*self.job.taps, self.base.target_shape.layers]  # the last gives its labels
        extraction = {"method": "extract_hidden_states", "num_speculative_tokens": 1}
        extraction["draft_model_config"] = {
            "hf_config": {"eagle_aux_hidden_state_layer_ids": layers}
        }
        connector = {"kv_connector": "ExampleHiddenStatesConnector", "kv_role": "kv_producer"}
        connector["kv_connector_extra_config"] = {"shared_storage_path": str(PEER / "spool")}
        states = {"speculative-config": extraction, "kv-transfer-config": connector}
        own = {"text": flags({"api-server-count": self.options.front_ends})}
        own["states"] = [*flags({k: json.dumps(v) for k, v in states.items()}), "--enforce-eager"]
        wide = replace(self.plain, concurrency=self.job.concurrency)
        deployed = {"text": wide, "states": replace(wide, tuning=Tuning())}
        due = [name for name in own if not load(f"peer/{name}-made")]
        return {f"{name}_url": self.server(name, deployed[name], *own[name]) for name in due}

    def train_and_serve(self) -> None:
        """The peer compiles while the servers start. They then idle until it has trained."""
        job, parts = self.job, self.options.parts
        names = {h: [f"entries/{THEIRS}{h}-{s:g}" for s in job.shares] for h in self.options.heads}
        heads = [head for head in names if not all(map(load, names[head]))] * ("peer" in parts)
        firsts = {arm: Path(own[0]["drafter"]) for arm, own in entries().items()}
        firsts |= {THEIRS + head: PEER / f"{head}-blank" for head in heads}
        wanted = {PLAIN: self.plain} | {arm: self._deployed(arm, firsts[arm]) for arm in firsts}
        with ExitStack() as servers, ThreadPoolExecutor(len(wanted) + len(HEADS)) as pool:
            with QUIET.open("a+") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH)
                peers = [pool.submit(self.run_peer, head, job) for head in heads]
                urls = {
                    arm: pool.submit(servers.enter_context, self.server(arm, deployment))
                    for arm, deployment in (wanted.items() if "serve" in parts else [])
                }
                urls = {arm: url.result() for arm, url in urls.items() if self._succeeds(url)}
            for peer in peers:
                self._succeeds(peer)
            loads = self._workloads() if urls else {}
            scored = {arm: pool.submit(score, arm, url, loads) for arm, url in urls.items()}
            made = {PLAIN, *entries()}
            urls = {arm: urls[arm] for arm in scored if self._succeeds(scored[arm]) and arm in made}
            self._succeeds(pool.submit(time_in_turns, urls, loads, self.options.turns))

    def _succeeds(self, work: Future) -> bool:
        """Wait for it. A failure is kept for the end, so that it wastes no other start-up."""
        try:
            work.result()
        except UserError as failure:
            log.error("%s", failure)
            self.failures.append(failure)
        return not work.exception()

    def _deployed(self, arm: str, folder: Path) -> Deployment:
        if arm.startswith(THEIRS):
            own = read_json(folder / "config.json")["speculators_config"]
            method, drafts = own["algorithm"], own["proposal_methods"][0]["speculative_tokens"]
        else:
            spec = read_spec(folder)[0]
            method, drafts = spec.kind.method, spec.block_size - 1
        tuning = GRAPHS.but(sampled_drafts=not self.options.greedy_drafts)
        return replace(
            self.plain, method=method, draft_length=drafts, drafter=folder, tuning=tuning
        )

    def _workloads(self) -> dict[str, Workload]:
        options, stops = self.options, frozenset(self.template.stop_tokens)
        reader = PromptReader(self.base.config, self.template, CONTEXT)
        read = {n: reader.of_files([(options.data / f"{n}.jsonl", None)], Tally()) for n in TESTS}
        count, found = min(map(len, read.values())), {}
        for temperature in TEMPERATURES:
            sampling = Sampling.of(stops, temperature)
            sets = {
                name: [Request(one.tokens, one.max_new_tokens, sampling) for one in own[:count]]
                for name, own in read.items()
            }
            decoded = {name: [to_decoded(one, []) for one in own] for name, own in sets.items()}
            found[str(temperature)] = Workload(decoded, stops, options.loads, options.timed)
        return found


def swapped(url: str, entry: dict[str, Any]) -> VllmServer:
    """A new client salts the prefix cache anew, which holds the last drafter's keys."""
    server = VllmServer(url)
    server.ask("/collective_rpc", bool, {"method": "swap_drafter", "args": [entry["drafter"]]})
    return server


def score(arm: str, url: str, workloads: dict[str, Workload]) -> None:
    """Score every budget. The server is left with the weights of the largest."""
    for entry in entries().get(arm, []):
        server, lengths = swapped(url, entry), {}
        for temperature, workload in workloads.items():
            at_once = replace(workload, concurrency=[len(workload.datasets[TESTS[0]])])
            counted = {
                n: one.counters for n, one in measure(server, at_once, (), True).datasets.items()
            }
            counted["acceptance_length"] = Counters.total(counted.values())
            lengths[temperature] = {n: one.acceptance_length or 1 for n, one in counted.items()}
        store(f"entries/{arm}-{entry['share']:g}", entry | {"acceptance": lengths})


def time_in_turns(urls: dict[str, str], workloads: dict[str, Workload], turns: int) -> None:
    """Store the ms of prefill for each token of a reply, and those of a step, in every turn."""
    found = {arm: {temperature: defaultdict(list) for temperature in workloads} for arm in urls}
    for _, (temperature, workload), arm in itertools.product(range(turns), workloads.items(), urls):
        timings = measure(VllmServer(urls[arm]), workload, [CONFIRMING]).timings[CONFIRMING]
        for n, timing in timings.items():
            tokens, seconds, first = np.sum(timing.calls, 0)
            step = (seconds - first) / tokens * (timing.counters.acceptance_length or 1)
            turn = {"prefill_ms": 1e3 * first / tokens, "step_ms": 1e3 * step}
            found[arm][temperature][n].append(turn)
    for arm, times in found.items():
        store(f"timed/{arm}", times)


def main() -> None:
    parser = argparse.ArgumentParser(description="Race speculators from prompts to served speed.")
    add, files = parser.add_argument, ", ".join(f"{n}.jsonl" for n in ("gsm8k_train", *TESTS))
    add("data", type=Path, help=f"the folder of {files}")
    add("overlays", type=Path, nargs="*", help="laid over small-task.yaml")
    add("--peer", required=True, help="the Python that has speculators")
    add("--vllm", required=True, help="its program")
    add("--parts", nargs="*", choices=PARTS, default=PARTS, help="with none, it only reports")
    add("--name", default="ours", help="of our arm")
    add("--shares", type=float, nargs="+", default=[0.05, 0.25, 1], help="the peer's budgets")
    add("--our-shares", type=float, nargs="+", default=[0.02, 0.1, 0.4, 1], help="ours")
    add("--rows", type=int, help="of the training prompts, if not all")
    add("--heads", nargs="+", choices=HEADS, default=list(HEADS), help="the peer's")
    add("--peer-rate", type=float, default=3e-3, help="where tuning starts")
    add("--tuning-share", type=float, default=0.25, help="its budget")
    add("--peer-args", type=shlex.split, default=[], help="more for its trainer")
    add("--concurrency", type=int, default=1024, help="of its requests for text")
    add("--front-ends", type=int, default=4, help="the API processes of its text server")
    add("--prompts", type=int, default=80, help="to score, of each test set")
    add("--timed", type=int, default=2, help="prompts of each test set in a turn, at least")
    add("--turns", type=int, default=3, help="in which each server is timed")
    add("--loads", type=int, nargs="+", default=[1, 32], help="requests in flight, when timed")
    add("--greedy-drafts", action="store_true", help="on every server; by default they are sampled")
    add("--args", type=shlex.split, default=[], help="more for every `vllm serve`")
    options, failures = parser.parse_args(), []
    try:
        if options.parts:
            contest = Contest(options)
            failures = contest.failures
            contest.make()
            contest.train_and_serve()
    except UserError as failure:
        failures.append(failure)
    report()
    if failures:
        raise SystemExit("\n".join([*map(str, failures), f"The logs are in {HOME}/logs."]))


if __name__ == "__main__":
    main()
