"""Replies from a server: a mock that answers as vLLM and SGLang do, and fails as servers do."""

import threading
import time
from contextlib import closing, contextmanager
from email.utils import formatdate

import pytest
import tiny
from mocks import serving

from dflash.config import ServerConfig
from dflash.data.shards import Shard
from dflash.data.template import Template
from dflash.engines import server as client
from dflash.engines.interface import Request
from dflash.errors import UserError

KEY = "sk-not-a-real-key"
ASKED = [Request([40, 41, n], 8) for n in range(60, 66)]


def completion(body, **changes):
    """Repeats the prompt's last token, and stops."""
    tokens = [body["prompt"][-1]] * 3 + [tiny.STOP]
    choice = {"text": "", "finish_reason": "stop", "token_ids": tokens} | changes
    return 200, {"choices": [choice], "usage": {"prompt_tokens": len(body["prompt"])}}, {}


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
    "ChunkedEncodingError": lambda body: (200, b'{"choi', {"Content-Length": 99}),
    "the token 264, which": lambda body: completion(body, token_ids=[9, tiny.VOCABULARY]),
    "the token -1, which": lambda body: completion(body, token_ids=[-1]),
    "ended with abort": lambda body: completion(body, finish_reason="abort"),
}


@pytest.fixture
def connect(target_folder, monkeypatch):
    monkeypatch.setattr(client, "FIRST_WAIT", 0.002)
    monkeypatch.setenv(client.KEY_VARIABLE, KEY)

    @contextmanager
    def connect(answer, **settings):
        with serving(answer) as url:
            config = ServerConfig(url=f"{url}/v1/", **settings)
            with closing(
                client.Server(config, "tiny", Template(target_folder, False), tiny.VOCABULARY)
            ) as server:
                yield server

    return connect


def test_requests_run_side_by_side_and_keep_their_token_ids(connect):
    seen, together = [], threading.Barrier(3, timeout=20)

    def answer(path, headers, body):
        seen.append((path, headers["Authorization"], body["return_token_ids"], body["max_tokens"]))
        together.wait()
        return completion(body)

    with connect(answer, concurrency=3) as server:
        replies = server.complete(ASKED, {tiny.STOP}, 0.0)
    assert replies == [[request.prompt[-1]] * 3 + [tiny.STOP] for request in ASKED]
    assert set(seen) == {("/v1/completions", f"Bearer {KEY}", True, 8)}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_passing_fault_is_tried_again_and_a_lasting_one_is_named(fault, connect):
    faults, patience = [FAULTS[fault]] * 2, 0.3 if fault == "ReadTimeout" else 20

    def answer(path, headers, body):
        return (faults.pop() if faults else completion)(body)

    with connect(answer, timeout_seconds=patience, retries=4) as server:
        assert server.complete(ASKED[:1], {tiny.STOP}, 0.0) == [[60, 60, 60, tiny.STOP]]
        faults += [FAULTS[fault]] * 5
        with pytest.raises(UserError, match=f"failed 5 times in a row.*{fault}") as caught:
            server.complete(ASKED[:1], {tiny.STOP}, 0.0)
    assert KEY not in str(caught.value)


def test_waits_grow_and_follow_retry_after(connect, monkeypatch):
    afters, waits = iter(["", "soon", "", "7", formatdate(time.time() + 30, usegmt=True)]), []
    with connect(lambda *_: (503, b"", {"Retry-After": next(afters, "")}), retries=5) as server:
        monkeypatch.setattr(server._closed, "wait", waits.append)
        with pytest.raises(UserError):
            server.complete(ASKED[:1], [], 0.0)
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
        replies = server.complete([ASKED[0], Request([40], 2)], {tiny.STOP}, 0.0)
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
        finished.env[client.KEY_VARIABLE] = KEY
        assert "Finished shards are kept" in finished.run("generate", fails=True)
        broken.clear()
        bodies.clear()
        finished.run("generate")
    assert len(bodies) == 1 + 2 * 20  # the probe, and the last shard
    documents = [document for path in shards() for document in Shard(path)]
    assert len(documents) == 320
    assert {tuple(d.tokens[d.supervised]) for d in documents} == {(198, 198, 198, tiny.STOP)}
    files = [path for path in finished.path.rglob("*") if path.is_file()]
    assert not [path for path in files if KEY.encode() in path.read_bytes()]
