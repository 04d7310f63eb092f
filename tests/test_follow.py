"""dflash-workflow follow, as a user runs it: on a log that grows, and killed at every step."""

import json
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import pytest
import tiny
import torch
import yaml
from folders import wait_until

from dflash.formats.weights import load_drafter
from dflash.tokens.shards import Shard

OTHER = "{0} is a number, and so is {0}, or not?"
FOLLOW = [sys.executable, "-m", "dflash", "follow", "--cores", "1"]


class Live:
    """A working folder with a log."""

    def __init__(self, folder):
        self.folder, self.home, self.count = folder, folder.home, 0
        folder.configure(
            data={"sources": ["log*"], "self_prompts": 0},
            train={"steps": 40, "validate_every": 100},
            evaluate={"timed_prompts": 0},
            follow={
                "min_calls": 100,
                "epochs": 6,
                "on_promote": "echo >> promoted",
                "poll_seconds": 1,
            },
        )

    def log(self, count, prompt="Count to {}.", **more):
        with (self.folder.path / "log.jsonl").open("a") as file:
            for number in range(self.count, self.count + count):
                print(json.dumps({"prompt": prompt.format(number), **more}), file=file)
        self.count += count

    def start(self, *words):
        self.folder.screen = self.folder.path / f"screen-{time.monotonic_ns()}.txt"
        with self.folder.screen.open("w") as screen:
            where = {"cwd": self.folder.path, "env": self.folder.env}
            return subprocess.Popen([*FOLLOW, *words], stdout=screen, stderr=screen, **where)

    def once(self, fails=False):
        assert bool(self.start("--once").wait(900)) == fails, self.folder.screen.read_text()
        return self.folder.screen.read_text()

    def kill_at(self, pattern):
        self.folder.trap(pattern)
        self.folder.wait_for_trap(run := self.start("--once"))
        for process in self.folder.processes():
            process.kill()
        run.wait()
        self.folder.release()

    @property
    def rounds(self):
        return self.folder.read("rounds.json")["rounds"]

    @property
    def in_service(self):
        return int((self.home / "drafter").resolve().parent.name)

    def caches(self):
        return {path.name.partition("-")[0] for path in self.folder.path.glob("results/cache/*-*")}


@pytest.fixture
def live(fresh):
    yield Live(fresh)
    for process in fresh.processes():  # only after a failure
        process.kill()


@contextmanager
def reading(drafter):
    """Loads the drafter over and over."""
    done, loads = threading.Event(), []

    def read():
        while not done.wait(0.2):
            loads.append(False)
            load_drafter(drafter, torch.device("cpu"), torch.float32)
            loads[-1] = (drafter.parent / "serve.yaml").exists()

    (reader := threading.Thread(target=read)).start()
    try:
        yield
    finally:
        done.set()
        reader.join()
    assert len(loads) > 9 and all(loads)


def test_a_first_round_waits_for_enough_calls_and_is_promoted(live, command):
    live.log(60)
    assert "There are 60 new calls, and a round needs 100" in live.once()
    live.log(100)
    run = live.start()
    wait_until(lambda: "Round 1 begins" in live.folder.screen.read_text(), 60)
    with pytest.raises(SystemExit, match="Another `follow` is alive"):
        command(live.folder.path, "follow", "--once")
    wait_until(lambda: run.poll() or "There are 0 new" in live.folder.screen.read_text(), 600)
    run.terminate()
    assert run.wait(30) == 130, live.folder.screen.read_text()

    (first,) = live.rounds
    assert (first["calls"], first["before"], first["promoted"]) == (160, None, True)
    assert first["after"] > 1 and first["seconds"] > 0 and first["replies"] == "generate"
    options = yaml.safe_load((live.home / "serve.yaml").read_text())
    assert options["speculative-config"]["model"] == str(live.home / "drafter")
    assert "next-round" not in (live.home / "drafter/README.md").read_text()
    assert (live.folder.path / "promoted").read_text() == "\n" and live.caches() == {"warmup"}
    assert "round 1 is in service" in (live.home / "report.html").read_text()
    assert "echo >>" not in (live.home / "summary.json").read_text()
    assert "is followed" in live.folder.run(fails=True)
    live.folder.assert_tidy()


@pytest.mark.full
def test_a_first_drafter_that_drafts_nothing_is_not_promoted(live):
    live.folder.configure(train={"recipe": "paper", "lr": 1e-9, "steps": 2})
    live.log(160)
    live.once()
    (first,) = live.rounds
    assert not first["promoted"] and first["reason"].startswith("It is not clearly better")
    assert not (live.home / "drafter").exists() and not (live.folder.path / "promoted").exists()


@pytest.mark.full
def test_rounds_learn_what_is_new_and_promote_no_harm(live, command):
    live.log(160)
    live.folder.run()  # follow goes on from this drafter
    live.folder.configure(train={"lr": 1e4})
    live.log(160)
    live.once()
    assert live.in_service == 0 and not live.rounds[0]["promoted"]

    live.folder.configure(train={"lr": "auto"}, follow={"on_promote": "exit 3"})
    live.log(160, OTHER)
    assert "exit status 3. The earlier drafter is back" in live.once(fails=True)
    assert live.in_service == 0 and live.rounds[1]["after"] > live.rounds[1]["before"]

    assert (live.home / "rounds/2/drafter/model.safetensors").exists()
    live.folder.configure(follow={"on_promote": ""})
    live.log(160, OTHER)
    assert "rule warmup" not in live.once()
    last = live.rounds[-1]
    assert live.in_service == 3 and last["first"] == last["before"] and last["older_after"]
    assert (
        live.home.joinpath("data.json").exists()
        and "acceptance"
        in command(live.folder.path, "generate", "Count to 3.", "--max-new-tokens", "9").err
    )
    command(live.folder.path, "rollback", "tiny")
    assert live.in_service == 0

    live.folder.configure(target={"template_variables": {"new": 1}})
    assert "with 0 new calls, since the target has changed" in live.once()
    assert live.rounds[-1]["after"] and "There are 0 new calls" in live.once()
    live.folder.configure(data={"since": "2999-01-01"})
    live.once()
    assert not [*live.folder.path.glob("results/**/*.arrow")]


@pytest.mark.full
def test_a_kill_in_each_step_loses_nothing_and_leaves_a_whole_drafter(live):
    live.folder.configure(train={"steps": 8})
    live.log(160)
    live.once()
    live.log(320, OTHER)
    steps = [
        "tiny/rounds.json",
        "prepare-.*/shard-.*",
        "text/2/judged-.*",
        "text/2/older-.*",
        "generate-.*/shard-000000.*",
        "capture-.*/shard-.*",
        "train-.*/step-000000012.*",
        "text/2/shard-.*",
        "text/2/judged-.*",
        "next-round/summary.json",
        "rounds/2.partial/replaced.json",
        "tiny/current",
    ]
    with reading(live.home / "drafter"):
        for pattern in steps:
            live.kill_at(pattern)
            assert live.in_service == 1
            if "text/2/shard" in pattern:
                assert "step 8" in live.folder.screen.read_text()

        live.folder.configure(follow={"on_promote": "kill -9 $PPID"})
        live.once(fails=True)
        assert live.in_service == 2 and len(live.rounds) == 1
        live.folder.configure(follow={"on_promote": "echo >> promoted"})
        assert "rule " not in live.once()
    assert [(one["calls"], one["promoted"]) for one in live.rounds] == [(160, True), (320, True)]
    assert (live.folder.path / "promoted").read_text() == "\n\n" and live.caches() == {"warmup"}
    assert sum(len(Shard(path)) for path in live.home.glob("text/2/*.arrow")) == 320 - 40
    live.folder.assert_tidy()


@pytest.mark.full
def test_replies_that_are_likely_under_their_sampling_are_kept(live):
    live.folder.configure(data={"temperature": 100}, train={"steps": 4})  # any text is likely
    live.log(160, response="Logged.")
    live.kill_at("text/1/shard-.*")
    assert "so they are kept" in live.once() and live.rounds[0]["replies"] == "keep"
    documents = Shard(live.home / "text/1/shard-000000.arrow")
    assert {tiny.tokenizer().decode(one.tokens[one.supervised][:-1]) for one in documents} == {
        "Logged."
    }
    judged = live.folder.read("text/1/held_out.json")["datasets"]["new"]
    assert {tiny.tokenizer().decode(reply[:-1]) for _, reply, *_ in judged} == {"Logged."}

    live.log(160, OTHER, response="Another reply, at more length.")
    assert "Reading 20 logged replies" in live.once() and live.in_service == 2
    summary = live.folder.read("summary.json")
    assert summary["datasets"]["held_out"]["acceptance_length"] == live.rounds[1]["after"]
    assert summary["lossless"] is None and "Not lossless" not in summary["warnings"]
    assert "20 calls were scored on their logged" in (live.home / "current/report.html").read_text()
