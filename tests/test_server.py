"""Replies from a server: a mock that answers as vLLM and SGLang do, and fails as servers do."""

import json
import re
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from email.utils import formatdate
from pathlib import Path

import plans
import pytest
import tiny
from chats import chat
from mocks import serving

from dflash.config import ServerConfig
from dflash.corpus.replies import Writer
from dflash.corpus.writing import write_shards
from dflash.engines import remote as client
from dflash.engines.http import KEY_VARIABLE
from dflash.engines.interface import Reply, Request
from dflash.errors import UserError
from dflash.prepare import prepare
from dflash.tokens import preparation
from dflash.tokens.sampling import Sampling
from dflash.tokens.shards import Corpus, Shard, shard_path
from dflash.tokens.template import Template

KEY, GREEDY = "sk-not-a-real-key", Sampling.of([tiny.STOP])
ASKED = [Request([40, 41, n], 8, GREEDY) for n in range(60, 66)]


def completion(body, **changes):
    """Repeats the prompt's last token, and stops."""
    tokens = [body["prompt"][-1]] * 3 + [tiny.STOP]
    choice = {"text": "", "finish_reason": "stop", "token_ids": tokens} | changes
    return 200, {"choices": [choice], "usage": {"prompt_tokens": len(body["prompt"])}}, {}


def complete(server, asked):
    with ThreadPoolExecutor(server.concurrency) as threads:
        return [reply.tokens for (reply,) in threads.map(server.complete, zip(asked))]


def late(body):
    time.sleep(0.6)
    return completion(body, token_ids=[9, 9])


FAULTS = {
    "429": lambda body: (429, b"slow down", {"Retry-After": "0"}),
    "500": lambda body: (500, f"broken, for Bearer {KEY}".encode(), {}),
    "ReadTimeout": late,
    "an empty reply": lambda body: completion(body, token_ids=None),
    "not a completion": lambda body: (200, {"choices": []}, {}),
    "JSONDecodeError": lambda body: (200, b"", {}),
    "RemoteProtocolError": lambda body: (200, b'{"choi', {"Content-Length": 99}),
    "the token 264, which": lambda body: completion(body, token_ids=[9, tiny.VOCABULARY]),
    "the token -1, which": lambda body: completion(body, token_ids=[-1]),
    "ended with abort": lambda body: completion(body, finish_reason="abort"),
}


@pytest.fixture
def connect(target_folder, monkeypatch):
    monkeypatch.setattr(client, "FIRST_WAIT", 0.002)
    monkeypatch.setenv(KEY_VARIABLE, KEY)

    @contextmanager
    def connect(*answers, **settings):
        with ExitStack() as stack:
            urls = [f"{stack.enter_context(serving(answer))}/v1/" for answer in answers]
            config, template = ServerConfig(url=urls, **settings), Template(target_folder, False)
            with closing(client.ServerPool(config, "tiny", template, tiny.VOCABULARY)) as server:
                yield server

    return connect


def test_requests_run_side_by_side_and_keep_their_token_ids(connect):
    seen, together = [], threading.Barrier(3, timeout=20)

    def answer(path, headers, body):
        seen.append((path, headers["Authorization"], body["return_token_ids"], body["max_tokens"]))
        together.wait()
        return completion(body)

    with connect(answer, concurrency=3) as server:
        replies = complete(server, ASKED)
    assert replies == [[request.prompt[-1]] * 3 + [tiny.STOP] for request in ASKED]
    assert set(seen) == {("/v1/completions", f"Bearer {KEY}", True, 8)}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_passing_fault_is_tried_again_and_a_lasting_one_is_named(fault, connect):
    faults, patience = [FAULTS[fault]] * 2, 0.3 if fault == "ReadTimeout" else 20

    def answer(path, headers, body):
        return (faults.pop() if faults else completion)(body)

    with connect(answer, timeout_seconds=patience, retries=4) as server:
        assert complete(server, ASKED[:1]) == [[60, 60, 60, tiny.STOP]]
        faults += [FAULTS[fault]] * 5
        with pytest.raises(UserError, match=f"failed 5 times in a row.*{fault}") as caught:
            complete(server, ASKED[:1])
    assert KEY not in str(caught.value)


def test_waits_grow_and_follow_retry_after(connect, monkeypatch):
    afters, waits = iter(["", "soon", "", "7", formatdate(time.time() + 30, usegmt=True)]), []
    with connect(lambda *_: (503, b"", {"Retry-After": next(afters, "")}), retries=5) as server:
        monkeypatch.setattr(server._closed, "wait", waits.append)
        with pytest.raises(UserError):
            complete(server, ASKED[:1])
    assert waits[0] <= waits[1] <= waits[2] < 1 and waits[2] >= 2 * waits[0]
    assert waits[3:] == [7, pytest.approx(25, abs=5)]


def test_a_server_without_token_ids_gets_text(connect):
    def answer(path, headers, body):
        if not isinstance(body["prompt"], str):
            return 422, b"unexpected fields", {}
        reason = "stop" if body["max_tokens"] > 2 else "length"
        return 200, {"choices": [{"text": "ok", "finish_reason": reason}]}, {}

    with connect(answer) as server:
        server.probe()
        replies = complete(server, [ASKED[0], Request([40], 2, GREEDY)])
        assert list(map(server.template.decode_raw, replies)) == [
            "ok</s>",
            "ok",
        ]  # the second was cut


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ((401, KEY.encode(), {}), "export DFLASH_API_KEY"),
        ((404, f"no such model, {KEY}".encode(), {}), "no such model.*server.model"),
        ((307, b"", {"Location": "/elsewhere"}), "307.*server.url"),
        (completion({"prompt": [1]}), "runs another model"),
    ],
)
def test_a_refusal_is_not_tried_again(response, message, connect):
    calls = []
    with (
        connect(lambda *_: calls.append(1) or response) as server,
        pytest.raises(UserError, match=message) as caught,
    ):
        server.probe()
    assert len(calls) == 1 and KEY not in str(caught.value)


def test_each_replica_is_kept_full(connect):
    together, seen = threading.Barrier(6, timeout=20), Counter()

    def answer(path, headers, body):
        seen[headers["Host"]] += 1
        together.wait()
        return completion(body)

    with connect(answer, answer, concurrency=3) as server:
        complete(server, ASKED)
    assert list(seen.values()) == [3, 3]


def test_a_replica_that_fails_is_passed_over_until_it_has_rested(connect):
    calls, fault = [], [FAULTS["RemoteProtocolError"]]

    def frail(path, headers, body):
        calls.append(1)
        return (fault.pop() if fault else completion)(body)

    with connect(frail, lambda *asked: completion(asked[2]), concurrency=1, retries=0) as server:
        server._thread.own = 0  # this thread belongs to the frail one
        for _ in range(3):
            assert server.complete(ASKED[:1]) == [Reply([60, 60, 60, tiny.STOP])]
        assert len(calls) == 1
        server.servers[0].rests_until -= client.REST
        server.complete(ASKED[:1])
        assert len(calls) == 2


def test_a_replica_with_another_model_is_named(connect):
    answers = (lambda *asked: completion(asked[2])), (lambda *_: completion({"prompt": [1]}))
    with connect(*answers) as server, pytest.raises(UserError, match=server.servers[1].url):
        server.probe()


@pytest.fixture
def writer(target_folder, tmp_path, monkeypatch):
    """For 20 conversations of two turns, in shards of four."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(preparation, "SHARD_DOCUMENTS", 4)
    rows = [json.dumps({"messages": chat(f"Q{n}", "A", "More", "B")}) for n in range(20)]
    Path("chats.jsonl").write_text("\n".join(rows))
    data = {"sources": ["chats.jsonl"], "self_prompts": 0, "max_new_tokens": 6, "max_length": 128}
    experiment = plans.experiment(target={"model": str(target_folder)}, data=data)
    plans.as_if_validated(experiment, target_folder)
    experiment.paths.folder("generate").mkdir(parents=True)
    prepare(experiment).write(experiment.paths.record("prepare"))
    return Writer(experiment, Template(target_folder, False))


def write(server, writer):
    folder = writer.paths.folder("generate")
    missing = [number for number in range(5) if not shard_path(folder, number).exists()]
    write_shards(server, writer, missing, lambda _: None)
    return [document.tokens.tolist() for document in Corpus(folder, 5)]


def test_long_replies_hold_up_no_other_turn_and_no_later_shard(connect, writer):
    others, all_others_came = [], threading.Event()

    def answer(path, headers, body):
        if re.search(r"Q(0|4|8)\D", writer.template.decode_raw(body["prompt"])):
            assert all_others_came.wait(30)
        else:
            others.append(1)
            if len(others) == 2 * 17:
                all_others_came.set()
        return completion(body)

    with connect(answer, concurrency=4, retries=0) as server:
        served = write(server, writer)
    writer.write(list(range(5)), lambda asked: [Reply([198, 198, 198, tiny.STOP]) for _ in asked])
    assert served == [d.tokens.tolist() for d in Corpus(writer.paths.folder("generate"), 5)]


def test_no_reply_is_asked_for_again_after_a_stop_but_one_cut_short(connect, writer):
    folder, answered = writer.paths.folder("generate"), []

    def answer(path, headers, body):
        answered.append(body["prompt"])
        return completion(body)

    def break_after_five(*request):  # for good: a request may still reach it after the stop
        return answer(*request) if len(answered) < 5 else (500, b"", {})

    with connect(break_after_five, concurrency=1, retries=0) as server, pytest.raises(UserError):
        write(server, writer)
    journal = min(folder.iterdir())
    journal.write_bytes(journal.read_bytes()[:-3])
    with connect(answer) as server:
        assert len(write(server, writer)) == 20
    assert len(answered) == 2 * 20 + 1
    assert {path.suffix for path in folder.iterdir()} == {".arrow"}


def test_a_schema_that_is_refused_or_passed_over_costs_only_that_schema(connect):
    def answer(path, headers, body):
        schema = body.get("response_format", {}).get("json_schema", {}).get("schema")
        if schema == {"type": "odd"}:
            return 400, b"unsupported", {}
        text = "{}" if schema == {"type": "object"} else "Sure."
        return completion(body, token_ids=[*server.template.encode(text), tiny.STOP])

    schemas = '{"type": "object"}', '{"type": "odd"}', '{"type": "array"}', ""
    with connect(answer) as server:
        replies = server.complete([Request([1], 9, replace(GREEDY, schema=s)) for s in schemas])
    assert [reply.ignored_schema for reply in replies] == [False, True, True, False]


@pytest.mark.full
def test_replies_are_reused_only_for_the_same_sampling_and_schemas_are_counted(finished):
    def generate(*settings):
        rows = [{"prompt": f"Count to {n}.", **own} for n, own in enumerate(settings)]
        (finished.path / "train.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows))
        bodies.clear()
        return finished.run("generate"), [one for one in bodies if one["max_tokens"] == 32]

    bodies, held = [], {"response_format": {"type": "json_object"}}
    finished.configure(data={"self_prompts": 0})
    assert "1 requests have a schema" in generate(held, {})[0]
    with serving(repeating(90, bodies)) as url:  # it writes braces
        finished.configure(server={"url": url})
        said, asked = generate(held, {}, {"temperature": 0.5, "top_k": 4})
        assert "have a schema" not in said
        assert {("response_format" in one, one["top_k"]) for one in asked} == {
            (True, -1),
            (False, -1),
            (False, 4),
        }
        asked = generate(held, {"temperature": 1}, {"temperature": 0.5, "top_k": 4})[1]
        assert [one["temperature"] for one in asked] == [1]


@pytest.mark.full
def test_generation_by_a_server_resumes_and_stores_no_key(finished):
    first, bodies, broken = finished.cache("generate"), [], [True]

    def shards():
        return sorted(
            set(finished.path.glob("results/cache/generate-*/*.arrow")) - {*first.iterdir()}
        )

    def answer(path, headers, body):
        bodies.append(body)
        if broken and body["temperature"]:  # the target's own prompts, which are the last shard
            while broken and len(shards()) < 2:
                time.sleep(0.05)
            return 500, str(headers).encode(), {}
        return completion(body)

    with serving(answer) as url:
        finished.configure(server={"url": url, "retries": 0, "concurrency": 32})
        finished.env[KEY_VARIABLE] = KEY
        assert "Finished replies are kept" in finished.run("generate", fails=True)
        broken.clear()
        bodies.clear()
        finished.run("generate")
    assert (
        len(bodies) == 2 + 24 + 2 * 20
    )  # two probes, the prompts that identify it, the last shard
    documents = [document for path in shards() for document in Shard(path)]
    assert len(documents) == 320
    assert {tuple(d.tokens[d.supervised]) for d in documents} == {(198, 198, 198, tiny.STOP)}
    files = [path for path in finished.path.rglob("*") if path.is_file()]
    assert not [path for path in files if KEY.encode() in path.read_bytes()]


def repeating(token, asked):
    """A server whose model always writes that token."""

    def answer(path, headers, body):
        asked.append(body)
        return completion(body, token_ids=[token, token, tiny.STOP])

    return answer


def reply_tokens(folder):
    """The first of each reply, in the latest run's text."""
    key = folder.read("stages/experiment.json")["keys"]["generate"]
    shards = folder.path.glob(f"results/cache/generate-{key}/*.arrow")
    return {int(one.tokens[one.supervised][0]) for path in shards for one in Shard(path)}


@pytest.mark.full
def test_replies_follow_the_servers_model_and_not_its_address(finished):
    asked = []
    with (
        serving(repeating(50, [])) as wrong,
        serving(repeating(60, [])) as right,
        serving(repeating(60, asked)) as moved,
    ):
        finished.configure(server={"url": wrong}, data={"self_prompts": 0})
        assert "runs another model. Correct server.url" in finished.run("capture", fails=True)
        finished.configure(server={"url": right})
        finished.run("generate")
        assert reply_tokens(finished) == {60}
        finished.configure(server={"url": moved})
        assert "generate" not in finished.rules("generate") and len(asked) == 1 + 24
        finished.write_prompts("train.jsonl", [f"Count to {n}." for n in range(310)])
        finished.run("generate")
        assert reply_tokens(finished) == {60} and len(asked) == 2 * 25 + 1 + 10
        finished.configure(server={"url": [moved, wrong]}, data={"max_new_tokens": 9})
        assert "they run different models" in finished.run("generate", fails=True)


@pytest.mark.full
@pytest.mark.parametrize("is_plain_to_see", [True, False])
def test_replies_that_were_written_again_never_come_back(is_plain_to_see, finished):
    """A server may be wrong only for the user's prompts, so that nothing but `-R` tells."""
    token = [50]

    def answer(path, headers, body):
        is_own = body["max_tokens"] == 32 or is_plain_to_see
        return repeating(token[0] if is_own else 60, [])(path, headers, body)

    def generate(count, *words):
        finished.write_prompts("train.jsonl", [f"Count to {n}." for n in range(count)])
        finished.run("generate", *words)
        return reply_tokens(finished)

    with serving(answer) as url:
        finished.configure(server={"url": url}, data={"self_prompts": 0})
        assert generate(20) == generate(10) == {50}
        token[0] = 60
        assert generate(10, "-R", "generate") == generate(30) == {60}
