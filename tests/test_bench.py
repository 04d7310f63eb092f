"""The rule bench: its load, its commands, and servers that fail."""

import json
import random
import shlex
import signal
import sys
import threading
import time
from dataclasses import replace
from itertools import cycle, islice, pairwise
from pathlib import Path
from types import SimpleNamespace

import plans
import pytest
import tiny
import yaml
from fake_vllm import FakeVllm
from folders import ROOT, wait_until
from mocks import serving

from dflash import bench
from dflash.catalog.families import family
from dflash.config import BenchConfig, EngineConfig
from dflash.engines import install, process
from dflash.engines.address import private_socket
from dflash.engines.deployment import Deployment
from dflash.engines.interface import Request
from dflash.engines.lookup import find_bench_engine
from dflash.engines.vllm import Vllm, VllmServer
from dflash.errors import UserError
from dflash.measure.load import measure, steady_load
from dflash.measure.ngram import ngram_acceptance
from dflash.measure.workload import CHOOSING, CONFIRMING, Session, Workload
from dflash.planning.paths import Paths
from dflash.planning.records import Decoded, ExportRecord, Replies
from dflash.reporting.advice import ALARM
from dflash.reporting.card import serve_commands, write_card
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
def test_the_concurrency_is_full_whenever_a_timed_call_runs(concurrency):
    calls = [Request([n], 4 + n % 5, Sampling()) for n in range(20)]
    timed = [Session("a", calls[n : n + 2]) for n in range(0, 20, 2)]
    spans, lock = [], threading.Lock()

    def send(request):
        start = time.perf_counter()
        time.sleep(request.max_new_tokens / 200)
        with lock:
            spans.append(span := (start, time.perf_counter()))
        return request, span

    sessions = steady_load(send, timed, cycle(timed), concurrency)
    assert all(first[1][1] <= second[1][0] for first, second in sessions)
    answers = [answer for session in sessions for answer in session]
    assert [request for request, _ in answers] == calls
    for _, (start, end) in answers:
        busy = sum(max(0, min(end, b) - max(start, a)) for a, b in spans)
        assert 0.8 * concurrency < busy / (end - start) <= concurrency + 1e-9


@pytest.mark.parametrize("sessions", [3, 300])
def test_sessions_are_replayed_with_a_cache_that_never_holds_the_same_prompt(sessions):
    asked = {"temperature": 0.7, "top_p": 0.9, "top_k": 0, "schema": '{"type": "object"}'}
    calls = [
        Decoded([9, n, *range(turn)], [], 40, asked if turn else None, follows=bool(turn))
        for n in range(sessions)
        for turn in range(2)
    ]
    workload, bodies, fake = Workload({"a": calls}, frozenset(), [1, 2], 2), [], FakeVllm(3)

    def noting(path, headers, body):
        bodies.extend([body] if body else [])
        return fake(path, headers, body)

    with serving(noting) as url:
        measured = measure(VllmServer(url), workload, [CHOOSING, CONFIRMING])
    seen = [(tuple(body["prompt"]), body["cache_salt"]) for body in bodies]
    assert len(set(seen)) == len(seen)
    assert (len({salt for _, salt in seen}) == 1) == (sessions == 300)
    for at, (body, (prompt, salt)) in enumerate(zip(bodies, seen, strict=True)):
        is_later = len(prompt) == 3
        assert (body["temperature"], "response_format" in body) == (0.7 * is_later, is_later)
        assert not is_later or (prompt[:2], salt) in seen[:at]
    choosing, confirming = (
        {one.calls[0].prompt[1] for own in workload.timed(half).values() for one in own}
        for half in (CHOOSING, CONFIRMING)
    )
    assert choosing and confirming and choosing.isdisjoint(confirming)
    assert all(0 < one.first_seconds <= one.seconds for one in measured.timings[1][2].calls)


def test_a_timed_reply_is_asked_for_in_two_events_so_that_the_client_keeps_up():
    bodies, fake = [], FakeVllm(0)
    with serving(lambda *asked: bodies.append(asked[2]) or fake(*asked)) as url:
        assert VllmServer(url).time(Request([1], 500, Sampling())).tokens == 500
    assert [(body["stream"], body["stream_interval"]) for body in bodies] == [(True, 500)]


def test_a_stream_that_breaks_off_is_a_failure():
    events = b'data: {"choices": [{"text": "a"}]}\n\ndata: {"error": "oh"}\n\ndata: [DONE]\n\n'
    with serving(lambda *_: (200, events, {})) as url, pytest.raises(UserError, match="no usable"):
        VllmServer(url).time(Request([1], 4, Sampling()))


@pytest.mark.parametrize("seed", range(5))
def test_ngram_acceptance_is_that_of_a_search_token_by_token(seed):
    draws = random.Random(seed)
    tokens = [draws.choice([0, 1, 55_296, 200_000]) for _ in range(200)]
    end, steps = 41, 0
    while end < len(tokens):
        matches = [
            (length, at)
            for length in range(2, 9)
            for at in range(length, end)
            if tokens[at - length : at] == tokens[end - length : end]
        ]
        drafts = tokens[max(matches)[1] : end][:3] if matches else []
        while drafts and tokens[end : end + 1] == drafts[:1]:
            end, drafts = end + 1, drafts[1:]
        end, steps = end + 1, steps + 1
    assert ngram_acceptance([(tokens[:40], tokens[40:])], 3) == 159 / steps


def test_a_run_with_a_server_reports_it_and_measures_only_what_changed(finished):
    on_fake_vllm(finished, "--own-flag", "--fault", "mtp", "--x-secret", "hunter22")
    assert finished.rules() == {"validate", "bench", "report"}
    summary = finished.read("summary.json")
    served, page = summary["served"], (finished.home / "report.html").read_text()
    assert (served["engine"], served["version"]) == ("vllm", "0.26.0")
    assert served["acceptance_length"] == 2 and summary["ngram_acceptance_length"] >= 1
    assert [(run["concurrency"], run["draft_length"]) for run in served["runs"]] == [(1, 2), (3, 2)]
    assert all(run["speedup"] > 1 for run in served["best"])
    assert {one["method"]: len(one["runs"]) for one in served["baselines"]} == {
        "plain": 2,
        "ngram": 2,
    }
    assert '"num_speculative_tokens": 2' in (finished.home / "drafter/README.md").read_text()
    assert ALARM in summary["warnings"] and page.index("warning alarm") < page.index("<h2>")

    text = (finished.home / "serve.yaml").read_text()
    options = yaml.safe_load(text)
    assert options["own-flag"] is True and options["max-num-seqs"] == 3 and "hunter22" not in text
    assert options["speculative-config"]["model"] == str(finished.home / "drafter")
    assert summary["decision"]["command"].startswith(
        "vllm serve --config results/tiny/serve.yaml --x-secret "
    )
    finished.assert_tidy()

    assert "Nothing to be done" in finished.run()
    config = finished.home / "drafter/config.json"
    config.write_text(config.read_text() + "\n")
    screen = finished.run()
    assert ": 2 drafts." in screen and ": plain." not in screen and ": ngram." not in screen


@pytest.mark.full
def test_a_baseline_that_fails_costs_only_its_own_figures(finished):
    named = {"method": "eagle3", "model": str(finished.path), "num_speculative_tokens": 2}
    on_fake_vllm(finished, "--fault", "eagle3", baselines=[named, "ngram"], concurrency=[1])
    assert "has its report" in finished.run(fails=True)
    summary = finished.read("summary.json")
    assert {one["method"] for one in summary["served"]["baselines"]} == {"plain", "ngram"}
    assert "eagle3" in summary["warnings"]["Some servers failed"]
    assert str(finished.path) not in (finished.home / "drafter/README.md").read_text()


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
        measure(VllmServer(address.url), WORKLOAD, [CONFIRMING], scored=True)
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
    name = changes.get("family", "llama")
    target = SimpleNamespace(model_type=name, tapped_by=family(name).tapped_by)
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
    ("kind", "adapter", "said", "unsaid"),
    [
        ("gemma4_text", "", "this drafter scaled embeddings", "sglang.launch_server"),
        ("qwen3_5_text", "model", "vLLM, 0.36 or later", "0.26"),
    ],
)
def test_the_card_names_no_server_that_would_fail(kind, adapter, said, unsaid, in_a_folder):
    config, spec = plans.config(target={"adapter": adapter}), tiny.spec(**tiny.DSPARK)
    paths, shape = (
        Paths("x", {"merged": "0"}, False),
        SimpleNamespace(model_type=kind, model_impl="", recurrent_layers=0),
    )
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
    assert ": 7 drafts." in finished.run(fails=True)


@pytest.mark.parametrize(("gpus", "threads"), [(1, None), (0, 16)])
def test_a_server_on_a_gpu_does_not_get_snakemakes_threads(gpus, threads, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "16")
    engine, log = Vllm("vllm", EngineConfig(command=FAKE), gpus, tmp_path), tmp_path / "log"
    with engine.serve(engine.find(None), Deployment("m", None, False, tmp_path, tmp_path, 0), log):
        assert f"Threads: {threads}" in log.read_text()


@pytest.mark.parametrize(("version", "sampler"), [("0.26.0", "0"), ("0.36.0", None)])
def test_a_users_own_vllm_keeps_its_sampler_if_it_can_do_without_nvcc(version, sampler, tmp_path):
    program = Vllm("vllm", EngineConfig(command=FAKE), 1, tmp_path).program(version)
    assert program.env.get("VLLM_USE_FLASHINFER_SAMPLER") == sampler


@pytest.mark.parametrize(
    ("sources", "datasets", "timed"),
    [
        (["bundled"], "code chat", "code chat"),
        (["bundled", "mine.jsonl"], "held_out code chat mine", "held_out mine"),
        (["code.jsonl"], "held_out code", "held_out code"),
    ],
)
def test_bundled_prompts_are_timed_only_for_want_of_the_users_own(sources, datasets, timed):
    asked = {name: [Decoded([1, 2], [7], 8)] for name in datasets.split()}
    config = plans.config(evaluate={"sources": sources})
    workload = Workload.of(config, Replies(stop_tokens=[0], datasets=asked), 1)
    loads = workload.timed(CONFIRMING).values()
    assert {session.dataset for own in loads for session in own} == {*timed.split()}
    assert {one.dataset for one in islice(workload.untimed(), 9)} == {*timed.split()}
    assert [*workload.datasets] == datasets.split()
