"""The rule bench: its load, its figures, its verdict, and servers that fail."""

import json
import shlex
import signal
import sys
import threading
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import plans
import pytest
import tiny
from fake_vllm import FakeVllm
from folders import ROOT, wait_until
from mocks import serving

from dflash import bench
from dflash.config import BenchConfig
from dflash.engines import install, process
from dflash.engines.address import private_socket
from dflash.engines.deployment import Deployment
from dflash.engines.interface import Counters, Request
from dflash.engines.lookup import find_bench_engine
from dflash.engines.vllm import VllmServer
from dflash.errors import UserError
from dflash.measure.figures import summarise
from dflash.measure.load import Answered, Measurement, Timed, Timing, Workload, measure, steady_load
from dflash.planning.paths import Paths
from dflash.planning.records import Decoded, EvaluateRecord, ExportRecord, Probe, Served, ServedRun
from dflash.reporting.advice import ALARM
from dflash.reporting.card import serve_commands, write_card
from dflash.reporting.decision import decide, disagreement, within_its_training
from dflash.tokens.sampling import Sampling

FAKE = [sys.executable, str(ROOT / "tests/fake_vllm.py")]
WORKLOAD = Workload(
    {"a": [Decoded([1, n], [7] * 8, 8) for n in range(9)], "b": [Decoded([2], [5], 8)]},
    frozenset([tiny.STOP]),
    [1, 4],
    2,
)


def on_fake_vllm(folder, *args, **settings):
    folder.configure(
        engines={"vllm": {"command": FAKE, "args": list(args)}},
        bench={"engine": "vllm", "concurrency": [1, 3], "draft_lengths": [2], "prompts": 3}
        | settings,
    )


def fakes(folder):
    return [p for p in folder.processes() if {FAKE[1], "sleep"} & set(p.cmdline())]


@pytest.mark.parametrize("concurrency", [1, 5])
def test_the_concurrency_is_full_whenever_a_timed_request_runs(concurrency):
    asked = [Request([n], 4 + n % 5, Sampling()) for n in range(20)]
    spans, lock = [], threading.Lock()

    def send(request):
        start = time.perf_counter()
        time.sleep(request.max_new_tokens / 200)
        with lock:
            spans.append(span := (start, time.perf_counter()))
        return request, span

    answers = steady_load(send, asked, concurrency)
    assert [request for request, _ in answers] == asked
    for _, (start, end) in answers:
        busy = sum(max(0, min(end, b) - max(start, a)) for a, b in spans)
        assert 0.8 * concurrency < busy / (end - start) <= concurrency + 1e-9


def measurement(seconds, counters=(10, 30, 15)):
    requests = [Timed(name, 100, own) for name, own in zip("abab", seconds, strict=True)]
    timing, counters = Timing(requests=requests, counters=counters), Counters(*counters)
    answered = {"a": [[7] * 8] * 8 + [[6]], "b": [[5]]}
    return Measurement(
        timings={1: timing, 4: timing},
        datasets={name: Answered(replies=own, counters=counters) for name, own in answered.items()},
        kv_cache_tokens=None,
    )


def test_the_figures_of_known_timings():
    drafted = {3: measurement([1, 1, 1, 1]), 7: measurement([1, 3, 1, 3], (10, 70, 20))}
    served = summarise("e", "1", "d", WORKLOAD, measurement([2, 4, 2, 4]), drafted)
    assert (served.acceptance_length, served.prompts, served.identical) == (3.0, 10, 9)
    assert [(run.concurrency, run.draft_length) for run in served.best] == [(1, 3), (4, 3)]
    run = served.best[1]
    assert (run.tokens_per_s, run.ms_per_token, run.acceptance_length) == (400, 10, 2.5)
    assert (run.plain_tokens_per_s, run.speedup) == pytest.approx((400 / 3, 3))
    assert run.dataset_speedups == {"a": 2, "b": 4}
    assert run.speedup_interval[0] < 3 < run.speedup_interval[1]


def test_drafts_accepted_past_a_replys_end_are_left_out_of_the_comparison():
    drafted = {7: measurement([1, 1, 1, 1], (10, 70, 20))}  # 56 tokens came of its 20 steps
    served = summarise("e", "1", "d", WORKLOAD, None, drafted)
    assert (served.acceptance_length, served.delivered_length) == (3.0, 2.8)
    ours = EvaluateRecord.model_construct(acceptance_length=2.8, slot_acceptance=[0.0] * 7)
    assert disagreement(ours, served) is None
    ours.acceptance_length, ours.acceptance_interval = 3.0, [2.8, 3.2]
    assert disagreement(ours, served) == pytest.approx(2.8 / 3 - 1)
    ours.sampled = 1  # then so much is chance
    assert disagreement(ours, served) is None


def verdict(speedups, acceptance=3.0):
    runs = [
        ServedRun.model_construct(
            concurrency=load,
            draft_length=length,
            speedup=speedup,
            tokens_per_s=load * speedup,
            speedup_interval=[speedup - 0.1, speedup + 0.1],
        )
        for length, own in speedups.items()
        for load, speedup in zip((1, 8, 32), own, strict=True)
    ]
    best = [max(runs[load::3], key=lambda run: run.speedup) for load in range(3)]
    served = Served.model_construct(
        engine="e", version="1", device="d", draft_length=7, acceptance_length=acceptance,
        runs=runs, best=best, commands={3: "three", 7: "seven"}, kv_cache_tokens=None,
    )  # fmt: skip
    scores = SimpleNamespace(
        engine="builtin",
        lossless=True,
        acceptance_length=3.0,
        slot_acceptance=[0.3] * 7,
        sampled=0,
        unenforced_schemas=0,
        datasets={},
    )
    return decide(scores, served, tiny.spec(), 2**20)


@pytest.mark.parametrize(
    ("interval", "verb"), [([1.1, 1.5], "gains"), ([0.9, 1.8], "seems"), (None, "seems")]
)
def test_without_a_server_a_gain_is_stated_only_if_it_is_clear(interval, verb):
    scores = SimpleNamespace(
        best_speedup=1.3,
        best_speedup_interval=interval,
        best_draft_length=2,
        device="d",
        lossless=True,
        datasets={},
    )
    decision = decide(scores, None, tiny.spec(), 2**20)
    assert decision.headline.split()[1] == verb
    assert ("evaluate.timed_prompts" in decision.reasons[0]) == (verb == "seems")


def test_the_verdict_names_the_drafts_the_load_and_the_memory():
    decision = verdict({3: [1.9, 1.8, 1.0], 7: [2.0, 1.2, 0.6]})
    assert decision.deploy and decision.command == "three"
    assert decision.headline == "Deploy it with 3 drafts, up to a concurrency of 8"
    assert "2.00 times at 1, with 7 drafts" in decision.reasons[0]
    assert "ends between 8 and 32" in decision.reasons[1]
    assert "1.0 MiB of weights, and 0.2 KiB of KV cache" in decision.reasons[2]
    assert verdict({7: [2.0, 1.8, 1.5]}).headline == "Deploy it with 7 drafts"
    assert verdict({7: [1.08, 0.9, 0.5]}).deploy is False  # within its interval of 1
    assert verdict({7: [2.0, 1.8, 1.5]}, acceptance=2.92).deploy
    assert "accepts less" in verdict({7: [2.0, 1.8, 1.5]}, acceptance=2.9).headline


def test_a_run_with_a_server_reports_it_and_measures_only_what_changed(finished):
    on_fake_vllm(finished, "--own-flag")
    assert finished.rules() == {"validate", "bench", "report"}
    summary = finished.read("summary.json")
    served, page = summary["served"], (finished.home / "report.html").read_text()
    assert (served["engine"], served["version"], served["acceptance_length"]) == (
        "vllm",
        "0.26.0",
        2,
    )
    assert [(run["concurrency"], run["draft_length"]) for run in served["runs"]] == [(1, 2), (3, 2)]
    assert all(run["speedup"] > 1 for run in served["best"])
    assert summary["decision"]["command"].endswith("--own-flag")
    assert '"num_speculative_tokens": 2' in (finished.home / "drafter/README.md").read_text()
    assert ALARM in summary["warnings"] and page.index("warning alarm") < page.index("<h2>")
    finished.assert_tidy()

    assert "Nothing to be done" in finished.run()
    config = finished.home / "drafter/config.json"
    config.write_text(config.read_text() + "\n")
    screen = finished.run()
    assert "Serving with 2 drafts" in screen and "Serving with no drafts" not in screen


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("start", r"(?s)ended as it started \(exit status 1\).*No available memory.*REMEDY"),
        ("die", r"(?s)died \(exit status 3\).*the engine core died.*REMEDY"),
    ],
)
def test_a_server_that_dies_is_explained_and_leaves_no_child(fault, said, fresh, monkeypatch):
    monkeypatch.chdir(fresh.path)
    with (
        pytest.raises(UserError, match=said),
        private_socket() as address,
        process.serving(
            "vllm", [*FAKE, "--fault", fault], address, Path("log"), "REMEDY", fresh.env
        ),
    ):
        measure(VllmServer(address.url), WORKLOAD, timed=True, scored=True)
    wait_until(lambda: not fresh.processes(), 5)


@pytest.mark.parametrize("victim", ["snakemake", "dflash.bench"])
def test_no_server_outlives_a_sigkill(victim, finished):
    on_fake_vllm(finished, "--fault", "hang")
    run = finished.start("bench")
    log = finished.home / "logs/bench.log"
    wait_until(lambda: log.exists() and "was ready" in log.read_text(), 120)
    assert len(fakes(finished)) == 3  # the guard, the server and its child
    next(p for p in finished.processes() if victim in p.cmdline()).send_signal(signal.SIGKILL)
    wait_until(lambda: not finished.processes(), 20)
    assert run.wait() != 0


def test_servers_that_the_user_started(monkeypatch):
    monkeypatch.setenv("DFLASH_API_KEY", "secret")
    keys, fake = set(), FakeVllm(3)

    def noting(path, headers, body):
        keys.add(headers["Authorization"])
        return fake(path, headers, body)

    with serving(noting) as url, serving(FakeVllm(0)) as plain, serving(FakeVllm(1)) as other:
        served = bench._users_servers(BenchConfig(url=f"{url}/v1", plain_url=plain), WORKLOAD)
        assert (served.engine, served.draft_length, served.acceptance_length) == ("vllm", 3, 2)
        assert served.best[0].speedup > 1 and keys == {"Bearer secret"}
        assert bench._users_servers(BenchConfig(url=url), WORKLOAD).best[0].speedup is None
        with pytest.raises(UserError, match="counts no drafts"):
            bench._users_servers(BenchConfig(url=plain, plain_url=url), WORKLOAD)
        with pytest.raises(UserError, match="drafts too"):
            bench._users_servers(BenchConfig(url=url, plain_url=other), WORKLOAD)
    with pytest.raises(UserError, match=r"ConnectError.*are up"):
        bench._users_servers(BenchConfig(url=url), WORKLOAD)


@pytest.mark.parametrize(
    ("engine", "command", "changes", "remedy"),
    [
        ("vllm", FAKE, {"version": "0.25.1"}, "0.25.1 cannot serve DFlash, which needs 0.26"),
        ("vllm", FAKE, {"spec": tiny.DFLASH2}, "cannot serve DFlash 2, which needs 0.28"),
        ("vllm", FAKE, {"family": "gpt2"}, "not known to tap a gpt2 model"),
        ("vllm", ["/no/such/vllm"], {}, "(?s)Cannot run /no/such/vllm.*engines.vllm.command"),
        ("vllm", ["true"], {}, "prints no version"),
        ("vllm", [], {}, "needs a GPU.*engine: llama.cpp"),
        ("vllm", [], {"gpus": 1}, r"(?s)Installing vllm failed.*engines: {vllm: {command:"),
        ("llama.cpp", FAKE, {}, "is not a llama-server with DFlash"),
        ("llama.cpp", FAKE, {"spec": {"attention_bias": True}}, "attention has biases"),
        ("llama.cpp", [], {}, "needs no-compiler.*engines.llama.cpp.command"),
    ],
)
def test_an_engine_that_cannot_be_had_or_cannot_serve(
    engine, command, changes, remedy, in_a_folder, monkeypatch
):
    offline = {"PIP_NO_INDEX": "1", "CXX": "no-compiler", "XDG_CACHE_HOME": str(Path.cwd())}
    for name, value in (offline | {"FAKE_VERSION": changes.get("version", "0.26.0")}).items():
        monkeypatch.setenv(name, value)
    config = plans.config(bench={"engine": engine}, engines={engine: {"command": command}})
    target = SimpleNamespace(model_type=changes.get("family", "llama"))
    with pytest.raises(UserError, match=remedy):
        find_bench_engine(
            config,
            changes.get("gpus", 0),
            target,
            tiny.spec(**changes.get("spec", {})),
            Path("logs"),
        )


def test_auto_goes_on_without_an_engine(finished):
    finished.configure(bench={"engine": "auto"})
    assert "No server will be measured" in finished.run()
    summary = finished.read("summary.json")
    assert (
        summary["served"] is None
        and "needs a GPU" in summary["warnings"]["Not measured on a server"]
    )


def test_an_installation_is_done_once_and_one_cut_short_again(tmp_path):
    def broken(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        install.once(tmp_path / "engine", broken)
    filled = []
    for _ in range(2):
        install.once(tmp_path / "engine", lambda folder: filled.append(list(folder.iterdir())))
    assert filled == [[]]


def test_the_cards_commands_pin_the_revision_and_a_context_that_fits(in_a_folder):
    config = plans.config(target={"model": "us/big", "trust_remote_code": True})
    deployment = Deployment.of(config, "abc", tiny.spec(max_positions=2**18), Paths("x", {}, False))
    commands = serve_commands(replace(deployment, draft_length=3), tiny.spec(), has_gguf=True)
    (vllm,), (sglang,), (download, _, llama) = commands.values()
    assert all("us/big --revision abc" in line for line in (vllm, sglang, download))
    assert "--trust-remote-code" in vllm and "--max-model-len auto" in vllm
    assert json.loads(shlex.split(vllm)[-1])["num_speculative_tokens"] == 3
    assert "--dtype bfloat16" in sglang and sglang.endswith("--speculative-num-draft-tokens 4")
    assert "-md results/x/drafter.gguf" in llama and llama.endswith("--spec-draft-n-max 3")
    assert "llama" not in str(serve_commands(deployment, tiny.spec(), has_gguf=False))


@pytest.mark.parametrize(
    ("kind", "line"), [({}, "SGLang:"), (tiny.DSPARK, "SGLang, 0.5.19 or later:")]
)
def test_the_card_names_the_first_sglang_that_reads_our_dspark(kind, line, in_a_folder):
    config, spec = plans.config(), tiny.spec(**kind)
    deployment = Deployment.of(config, "abc", spec, Paths("x", {}, False))
    write_card(
        Path(), config, deployment, ExportRecord(parameters=1, target=config.target, spec=spec)
    )
    assert line in Path("README.md").read_text().splitlines()


@pytest.mark.parametrize("drafts", [1, 9, 15, 127])
@pytest.mark.parametrize("load", [None, 128])
def test_vllms_token_budget_holds_every_request_and_some_prompts(drafts, load, in_a_folder):
    """vLLM 0.26 takes (drafts - 1) a request from it. Its defaults are those of an A100."""
    deployment = Deployment.of(plans.config(), "abc", tiny.spec(), Paths("x", {}, False))
    own = replace(deployment, draft_length=drafts, concurrency=load)
    flags = dict(
        pairwise(shlex.split(serve_commands(own, tiny.spec(), False)["vLLM, 0.26 or later"][0]))
    )
    requests = int(flags.get("--max-num-seqs", 256))
    left = int(flags.get("--max-num-batched-tokens", 2048)) - (drafts - 1) * requests
    assert left >= requests * (drafts + 1) + 2048


def test_every_servers_command_has_the_template_and_its_variables(in_a_folder):
    config = plans.config(target={"chat_template": "{{ 1 }}", "thinking": True})
    deployment = Deployment.of(config, "abc", tiny.spec(), Paths("x", {}, False))
    for *_, line in serve_commands(deployment, tiny.spec(), has_gguf=True).values():
        assert "results/x/drafter/chat_template.jinja" in line and "512" not in line
        assert """-template-kwargs '{"enable_thinking": true}'""" in line


@pytest.mark.parametrize(
    ("family", "adapter", "said", "unsaid"),
    [
        ("gemma4_text", "", "this drafter scaled embeddings", "sglang.launch_server"),
        ("qwen3_5_text", "model", "vLLM, 0.36 or later", "0.26"),
    ],
)
def test_the_card_names_no_server_that_would_fail(family, adapter, said, unsaid, in_a_folder):
    config, spec = plans.config(target={"adapter": adapter}), tiny.spec(**tiny.DSPARK)
    paths, shape = Paths("x", {"merged": "0"}, False), SimpleNamespace(model_type=family)
    record = ExportRecord(parameters=1, target=config.target, spec=spec)
    write_card(Path(), config, Deployment.of(config, "abc", spec, paths, shape), record)
    assert said in Path("README.md").read_text() and unsaid not in Path("README.md").read_text()


def test_the_kv_cache_is_read_as_vllm_counts_it():
    labels = 'block_size="16",kv_cache_size_tokens="700",num_gpu_blocks="100"'
    with serving(lambda *_: (200, f"vllm:cache_config_info{{{labels}}} 1\n".encode(), {})) as url:
        assert VllmServer(url).kv_cache_tokens() == 700


def test_a_server_that_fails_costs_no_report_and_is_tried_again(finished):
    on_fake_vllm(finished, "--fault", "start")
    assert "No available memory" in finished.run(fails=True)
    assert (
        "A server failed" in finished.read("summary.json")["warnings"]["Not measured on a server"]
    )
    assert "Serving with 7 drafts" in finished.run(fails=True)


@pytest.mark.parametrize(
    ("shape", "limited"),
    [
        ({}, True),
        ({"sliding_layers": [0], "sliding_window": 64}, True),
        ({"sliding_layers": [0, 1], "sliding_window": 256}, True),
        ({"sliding_layers": [0, 1], "sliding_window": 64}, False),
    ],
)
def test_a_drafter_that_attends_further_than_it_was_trained_gets_a_limit(shape, limited):
    def headline(after):
        probe = Probe(setting=2048, prompts=9, acceptance_length=after, without=3)
        scores = SimpleNamespace(probes={"context": probe})
        return within_its_training(
            verdict({7: [2, 2, 2]}), tiny.spec(**shape), 200, scores
        ).headline

    assert headline(2.7).endswith("only for contexts within 200 tokens") == limited
    assert "only for contexts" in headline(1.5)
