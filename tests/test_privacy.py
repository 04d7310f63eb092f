"""Users' prompts and keys: where they may be stored, and who can reach the servers."""

import json
import os
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

import pandas as pd
import plans
import pytest
import tiny
from chats import jsonl
from folders import ROOT
from mocks import serving

from dflash.engines.http import Connection
from dflash.engines.lookup import load_engine
from dflash.planning.overlays import parse_config
from dflash.reporting.pages import write_index
from dflash.tokens.shards import Shard

MARKER, KEY = "zebracorn", "sk-planted-0123456789"
FAKE = [sys.executable, str(ROOT / "tests/fake_vllm.py")]
FLAGS = (
    f"--api-key {KEY}a {KEY}b --hf-token={KEY}c --otlp-traces-endpoint http://me:{KEY}d@localhost"
)


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())


def holds_marker(path):
    """As text, or as tokens in a shard or in JSON."""
    tokens = tiny.tokenizer().encode(MARKER)
    if path.suffix == ".arrow":
        return any(str(tokens)[1:-1] in str(one.tokens.tolist()) for one in Shard(path))
    if path.suffix == ".parquet":
        return MARKER in pd.read_parquet(path).to_csv()
    content = path.read_bytes().replace(b" ", b"")
    return MARKER.encode() in content or ",".join(map(str, tokens)).encode() in content


def is_open(path):
    return bool(path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO))


def test_no_key_is_in_any_file_and_prompts_are_only_in_private_ones(command, fresh, hub):
    rows = [{"prompt": f"{MARKER} {n}"} for n in range(40)]
    rows.append({"messages": [{"role": MARKER, "content": "It is quoted in the log."}]})
    for name, content in ("train.jsonl", rows), ("acme.jsonl", [{"prompt": f"Is {MARKER} so?"}]):
        (fresh.path / name).write_text(jsonl(content))
        (fresh.path / name).chmod(0o600)
    (fresh.path / "mine.jinja").write_text(f"Be brief.{tiny.TEMPLATE}")
    fresh.configure(
        target={"chat_template": "mine.jinja", "template_variables": {"effort": "high"}},
        train={"steps": 2},
        evaluate={"sources": ["acme.jsonl"], "held_out": 4, "timed_prompts": 0},
        bench={"engine": "vllm", "concurrency": [1], "draft_lengths": [7], "prompts": 1},
    )
    settings = fresh.path.with_name("keys.yaml")
    settings.write_text(json.dumps({"engines": {"vllm": {"command": FAKE, "args": FLAGS}}}))
    screen = fresh.run("--configfile", str(settings))
    command(fresh.path, "push", "tiny", "us/drafter")

    files = [path for path in fresh.path.rglob("*") if path.is_file() and path != fresh.screen]
    assert KEY not in screen and not [path for path in files if KEY.encode() in path.read_bytes()]
    holders = [path for path in files if holds_marker(path)]
    assert not list(filter(is_open, holders))
    places = {path.parent.name.partition("-")[0] for path in holders}
    assert places == {"fresh", "prepare", "generate", "capture", "evaluate", "logs"}
    for content in hub["files"].values():
        assert not any(word.encode() in content for word in (MARKER, KEY, "acme"))
    assert all(map(is_open, [fresh.home / "report.html", *fresh.home.glob("drafter*/**/*")]))
    assert len(set(pd.read_parquet(fresh.home / "tables/samples.parquet")["dataset"])) == 3

    # The server got all but the API key, on a socket that no other user could reach.
    said = (fresh.home / "logs/vllm-plain.log").read_text()
    assert "--api-key" not in said and "'--uds'" in said and "Private: True" in said
    assert "@localhost" in said and "] ${" in said

    # What is printed serves the target as it was trained, and is published with its template.
    (line,) = (
        one for one in hub["files"]["README.md"].decode().splitlines() if "vllm serve" in one
    )
    words = shlex.split(line)
    flags = dict(pairwise(words))
    assert hub["files"][flags["--chat-template"]] == (fresh.path / "mine.jinja").read_bytes()
    variables = json.loads(flags["--default-chat-template-kwargs"])
    assert variables == {"enable_thinking": False, "effort": "high"}


def test_a_report_with_the_users_own_prompts_is_as_private_as_they_are(unbroken):
    """pytest's folders are closed to other users, and so are the sources in them."""
    shown = [unbroken.home / "report.html", unbroken.home / "tables/samples.parquet"]
    assert "Count to 555" in shown[0].read_text() and not any(map(is_open, shown))


@pytest.mark.full
def test_what_is_stored_follows_its_source_when_that_is_closed(unbroken):
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        Path(scratch).chmod(0o755)
        folder = unbroken.copy(Path(scratch, "work"))
        shutil.rmtree(folder.path / "results")
        folder.run("generate")
        shards = list(folder.path.glob("results/cache/*/*.arrow"))
        assert len(shards) == 5 and all(map(is_open, shards))
        (folder.path / "train.jsonl").chmod(0o640)
        folder.write_prompts("train.jsonl", ["It has changed, and so have the keys."])
        folder.run("prepare")
        assert not any(map(is_open, shards))


@pytest.mark.parametrize(
    "settings",
    [
        {"engines": {"vllm": {"args": ["--api-key", f"-{KEY}", "--seed", "1"]}}},
        {"engines": {"llama.cpp": {"args": f"-hft '{KEY} 2' -t 4"}}},
        {"engines": {"vllm": {"command": f"env HF_TOKEN={KEY} vllm"}}},
        {"engines": {"vllm": {"args": ["--config-x", json.dumps({"password": KEY, "n": 1})]}}},
        {"engines": {"vllm": {"args": [f"--url=https://host/a?sig={KEY}&b=1"]}}},
        {"engines": {"vllm": {"model": f"s3://me:{KEY}@bucket/model"}}},
        {"topology": {"node_command": f"login --token {KEY} -- gpu{{node}}"}},
        {"sweep": {"engines.vllm.args": [f"--hf_token {KEY}", ["--api-key", KEY]]}},
    ],
)
def test_a_secret_leaves_the_config(settings):
    assert KEY not in plans.config(**settings).model_dump_json()


def test_a_command_gets_its_secrets_back_and_other_settings_are_untouched():
    from dflash.system.secrets import reveal, shell_line

    words = ["--max-num-batched-tokens", "9", "--tokenizer", "t", "--ssl-keyfile", "k"]
    secret = ["--admin-api-key", f"{KEY} 'x", "-t", "4", f"--url=http://a:{KEY}@b/?c=d"]
    variables = {"command": "don't", "tool_args": [1], "bos_token": "<s>"}
    config = plans.config(
        engines={"vllm": {"args": words + secret}}, target={"template_variables": variables}
    )
    hidden = config.engines.vllm.args
    assert hidden[:6] == words and config.target.template_variables == variables
    assert list(map(reveal, hidden)) == words + secret
    assert parse_config(config.model_dump()) == config
    line = shell_line(["printf", "%s\\n", *hidden])
    echoed = subprocess.run(line, shell=True, capture_output=True, text=True, env=os.environ)
    assert echoed.stdout.splitlines() == words + secret


def test_the_index_shows_no_key_that_an_earlier_release_stored(finished):
    summary = finished.read("summary.json")
    summary["config"]["engines"]["vllm"]["args"] = ["--api-key", KEY]
    old = shutil.copytree(finished.home, finished.home.with_name("old"))
    (old / "summary.json").write_text(json.dumps(summary))
    write_index(old.parent)
    assert KEY not in (old.parent / "index.html").read_text()


def test_llama_cpp_gets_a_random_key_and_a_stranger_on_its_port_is_not_taken_for_it(in_a_folder):
    launcher = load_engine("llama.cpp", plans.experiment())
    with launcher.address() as ours, launcher.address() as other:
        assert ours.env == {"LLAMA_API_KEY": ours.key} != other.env and len(ours.key) >= 32
        assert ours.flags[:2] == ["--host", "127.0.0.1"] and ours.key not in ours.flags

    def answer(path, headers, body):
        is_known = path == "/health" or headers["Authorization"] == f"Bearer {other.key}"
        return 200 if is_known else 401, {}, {}

    with serving(answer) as url:
        assert (
            Connection(url, other.key).is_healthy() and not Connection(url, ours.key).is_healthy()
        )
