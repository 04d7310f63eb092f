"""The parts of `follow` that need no training: intake, decisions, promotion and tidying."""

import contextlib
import gzip
import itertools
import json
import os
import random
import re
import sys
import time
from pathlib import Path

import numpy as np
import plans
import psutil
import pytest
import tiny
from fake_vllm import FakeVllm
from mocks import serving

from dflash.commands.live import check_server
from dflash.config import DataConfig
from dflash.engines.decoder import SpeculativeDecoder
from dflash.engines.interface import Request
from dflash.errors import UserError
from dflash.follow import service
from dflash.follow.intake import Intake
from dflash.follow.replay import sample_older
from dflash.follow.scores import OWN_SURPRISE, Change, compare, why_not_train
from dflash.follow.state import Home, Round, State, Text
from dflash.follow.tidy import tidy
from dflash.target.agreement import excess_surprise
from dflash.tokens.sampling import Sampling
from dflash.tokens.shards import Document, Shard, shard_path, write_shard

HOME = Home("live")


def line(number, **more):
    asked = {"messages": [{"role": "user", "content": f"Count to {number}."}]}
    return json.dumps({"request": asked, **more}).encode() + b"\n"


def taken(state, **settings):
    """Takes the new calls, and gives the numbers of all that wait."""
    Intake(HOME, state, DataConfig(**{"sources": ["log*"]} | settings)).take()
    lines = HOME.calls(state.next_number).read_text().splitlines()
    assert len(lines) == state.texts[state.next_number].calls
    return [int(one.partition("Count to ")[2].partition(".")[0]) for one in lines]


@pytest.mark.parametrize("seed", range(12))
def test_each_call_is_taken_once_however_the_log_is_written_and_rotated(seed, in_a_folder):
    draws, log, state = random.Random(seed), Path("log"), State()
    log.write_bytes(line(0))
    taken(state)
    for number in range(1, 60):
        cut = draws.randrange(len(own := line(number, padding="x" * draws.choice([0, 5000]))) + 1)
        for piece in (own[:cut], own[cut:]):
            with log.open("ab") as file:
                file.write(piece)
            if draws.random() < 0.3:  # and it may be killed before it notes that
                taken(state if draws.random() < 0.7 else state.model_copy(deep=True))
        if (draw := draws.random()) < 0.1:
            log.rename(f"log.{number}")
        elif draw < 0.2:
            Path(f"log.{number}.gz").write_bytes(gzip.compress(log.read_bytes()))
            log.write_bytes(b"")
    assert sorted(taken(state)) == list(range(60))


def test_only_the_new_lines_of_a_log_are_read(in_a_folder):
    Path("log").write_bytes(old := b"".join(line(n, padding="x" * 9999) for n in range(999)))
    taken(state := State())
    state.rounds.append(Round(number=1, calls=999))
    Path("log").write_bytes(old + line(999))
    before = psutil.Process().io_counters().read_chars
    assert taken(state) == [999]
    assert psutil.Process().io_counters().read_chars - before < len(old) / 20


@pytest.mark.parametrize("name", ["log.csv", "log.json", "log.utf16", "log.bom"])
def test_logs_of_other_forms_grow_too(name, in_a_folder):
    state = State()
    for count in (3, 3, 7):
        rows = [{"prompt": f"Count to {n}."} for n in range(count)]
        lines = "".join(json.dumps(row) + "\r\n" for row in rows)
        saved = {
            "log.csv": "\n".join(["prompt", *(row["prompt"] for row in rows)]).encode(),
            "log.json": json.dumps(rows, indent=count % 2 or None).encode(),
            "log.utf16": lines.encode("utf-16"),
            "log.bom": lines.encode("utf-8-sig"),
        }
        Path(name).write_bytes(saved[name])
        assert taken(state) == list(range(count))


def test_junk_and_old_calls_are_passed_over_and_wrong_columns_lose_nothing(in_a_folder):
    Path("log").write_bytes(b'{"ask": "Count to 1."}\n')
    with pytest.raises(UserError, match="no known column"):
        taken(state := State())
    assert taken(state, columns={"prompt": "ask"}) == [1]
    Path("log.2").write_bytes(b'{"ask": "Count to 2."}\n')
    Path("log.3").write_bytes(line(3, time="2020-01-01") + b"junk\n" + line(4, time=time.time()))
    assert taken(state, since="14d") == [1, 4]
    with Path("log.3").open("a") as file:
        file.write("Count to 5.\n")
    assert taken(state, columns={"prompt": "ask"}) == [1, 4, 2]


def test_the_copy_of_a_private_log_is_private(in_a_folder):
    Path("log").write_bytes(line(1))
    Path("log").chmod(0o600)
    taken(State())
    assert not HOME.calls(1).stat().st_mode & 0o077


@pytest.mark.parametrize("temperature", [0.0, 0.7])
def test_a_reply_is_the_targets_only_if_it_wrote_it_under_that_sampling(temperature, target):
    def surprise(written_at, change=lambda tokens: tokens):
        prompts = [[3 + n, 5, 9] for n in range(32)]
        asked = [Request(one, 48, Sampling(written_at), (n,)) for n, one in enumerate(prompts)]
        sums = np.zeros(2)
        for prompt, reply in zip(prompts, SpeculativeDecoder(target).decode(asked), strict=True):
            tokens = np.array(prompt + change(reply.tokens), np.int32)
            document = Document(tokens, np.arange(len(tokens)) >= len(prompt))
            sums += excess_surprise(target, document, Sampling(temperature))
        return sums[0] / sums[1]

    assert abs(surprise(temperature)) < OWN_SURPRISE / 2
    assert surprise(temperature + 1) > OWN_SURPRISE
    assert surprise(temperature, lambda tokens: tokens[::-1]) > OWN_SURPRISE


def scores(length, noise=0.02, seed=0):
    return [(100 * random.Random(99 * seed + n).gauss(length, noise), 100) for n in range(30)]


@pytest.mark.parametrize(
    ("new", "older", "said"),
    [
        (3.3, 3.0, "It gains +10"),
        (3.3, 2.95, "It gains +10"),
        (3.3, 2.8, "clearly worse on older"),
        (3.0, 3.3, "not clearly better"),
        (2.0, 3.0, "clearly worse on the new"),
    ],
)
def test_only_a_clear_gain_without_a_clear_loss_is_promoted(new, older, said):
    promoted, reason = compare(
        *(Change.between(scores(3), scores(n, seed=1)) for n in (new, older))
    )
    assert said in reason and promoted == said.startswith("It gains")


def test_one_lucky_session_is_no_gain_and_a_first_drafter_must_draft():
    assert not Change.between(scores(3), [*scores(3)[1:], (2000, 100)]).is_better
    assert Change.between(None, scores(1.2)).is_better
    assert not Change.between(None, scores(1, 0)).is_better
    assert not Change.between([(3, 1)], [(9, 1)]).is_better


@pytest.mark.parametrize(("calls", "count"), [(0, 0), (20, 20), (101, 101), (900, 120)])
def test_half_of_the_replayed_text_is_the_latest_of_this_target(calls, count, in_a_folder):
    state, path = State(), Path("older.arrow")
    for number, target in enumerate(["ours", "ours", "ours", "another"], 1):
        lengths = range(40 * number, 40 * number + 40)  # which tell the documents apart
        write_shard(shard_path(HOME.text(number), 0), tiny.documents(lengths))
        state.rounds.append(Round(number=number, calls=40))
        state.texts[number] = Text(documents=40, target=target)
    sample_older(HOME, state, "ours", calls, path)
    drawn = [len(one.tokens) for one in Shard(path)] if path.exists() else []
    assert len(set(drawn)) == len(drawn) == count
    assert {*range(160 - count // 2, 160)} <= {*drawn} <= {*range(40, 160)}
    assert not count or min(drawn) < 80


def test_training_is_spared_only_after_a_round_that_made_no_difference():
    def is_spared(before=3.0, waiting=100, last=None, **changes):
        flat = Round(number=2, calls=100, before=3, replies="keep", is_flat=True)
        rounds = [
            Round(number=1, calls=900),
            flat.model_copy(update=last),
            Round(number=3, calls=9),
        ]
        now = Round(number=4, calls=100, before=before, **changes)
        return bool(why_not_train(rounds, now, scores(before), waiting))

    assert is_spared() and is_spared(2.95)
    assert not any([is_spared(2.5), is_spared(3.5), is_spared(waiting=500)])
    assert not any(
        [is_spared(last={"is_flat": False}), is_spared(training="x"), is_spared(target="x")]
    )


def results(folder, number, size=0):
    (folder / "drafter").mkdir(parents=True, exist_ok=True)
    for name in ("drafter/config.json", "drafter/model.safetensors", "serve.yaml"):
        (folder / name).write_text(f"{number}{' ' * size}")
    return folder


KILLED = """
import os, sys
from pathlib import Path
from dflash.follow import service
from dflash.follow.state import Home
left = iter(range(int(sys.argv[1])))
def count(event, _):
    changes = event.startswith(("os.", "shutil.", "ctypes.dlsym", "subprocess."))
    if changes and next(left, None) is None:
        os._exit(9)
sys.addaudithook(count)
home = Home("live")
service.adopt(home)
for number, command in ((1, "true"), (2, "false")):
    if not home.round(number).exists():
        service.store(home, number, Path(str(number)), number - 1)
    try:
        service.put_in_service(home, number, number - 1, command)
    except service.UserError:
        break
"""


def test_a_kill_before_any_change_to_a_file_leaves_one_whole_drafter_in_service(tmp_path):
    def killed_after(changes):
        if not (child := os.fork()):
            sys.argv[1:] = [changes]
            try:
                exec(KILLED, {})
            finally:
                os._exit(bool(sys.exception()))
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    def served():
        names = "drafter/config.json", "drafter/model.safetensors", "serve.yaml"
        (number,) = {(HOME.path / name).read_text() for name in names}
        return number

    seen = set()
    for changes in itertools.count():
        (tmp_path / str(changes)).mkdir()
        with contextlib.chdir(tmp_path / str(changes)):
            for number, folder in enumerate([HOME.path, Path("1"), Path("2")]):
                results(folder, number)
            status = killed_after(changes)
            seen.add(served())
            assert killed_after(10**6) == 0 and served() == "1"
        if status != 9:
            break
    assert status == 0 and seen == {"0", "1", "2"}


def test_rollback_goes_back_one_and_runs_the_command(in_a_folder, command):
    Path("config").mkdir()
    hook = 'cat "$DFLASH_DRAFTER/config.json" >> ran && test ! -e broken'
    settings = {"name": "live", "target": {"model": "model"}, "data": {"sources": "a.jsonl"}}
    Path("config/config.yaml").write_text(json.dumps(settings | {"follow": {"on_promote": hook}}))
    for number, replaced in ((1, None), (2, 1), (5, 2)):
        (results(Path(str(number)), number) / "stages").mkdir()
        service.store(HOME, number, Path(str(number)), replaced)
        service.put_in_service(HOME, number, replaced, "")
    HOME.write(State())
    assert "round 2 is in service" in command(".", "rollback", "live").out
    Path("broken").touch()
    with pytest.raises(SystemExit, match="on_promote failed"):
        command(".", "rollback", "live")
    assert (HOME.path / "serve.yaml").read_text() == "2"
    Path("broken").unlink()
    command(".", "rollback", "live")
    with pytest.raises(SystemExit, match="none to go back to"):
        command(".", "rollback", "live")
    assert Path("ran").read_text() == "211" and "Round 1 is in" in command(".", "status").out
    command(".", "rollback", "live", "--to", "5")
    assert (HOME.path / "serve.yaml").read_text() == "5"


def test_room_is_made_by_drafters_and_then_text_but_never_by_the_three_that_stay(in_a_folder):
    state, mib = State(), 2**20
    for number in range(1, 7):
        service.store(
            HOME, number, results(Path(str(number)), number, mib // 3), number - 1 or None
        )
        HOME.text(number).mkdir(parents=True)
        HOME.calls(number).write_text(" " * mib)
        state.rounds.append(Round(number=number, calls=1, promoted=True))
        state.texts[number] = Text(calls=1, oldest=time.time() - (7 - number) * 86400)
    service.put_in_service(HOME, 4, None, "")

    def left(mebibytes, since=""):
        tidy(
            HOME, state, plans.config(follow={"keep_gib": mebibytes / 1024}, data={"since": since})
        )
        assert [*state.texts] == sorted(int(path.name) for path in HOME.path.glob("text/*"))
        return HOME.stored_rounds(), [*state.texts]

    assert left(99, "110h") == ([1, 2, 3, 4, 5, 6], [3, 4, 5, 6])
    assert left(8.5) == ([1, 3, 4, 6], [3, 4, 5, 6])
    assert left(5.5) == ([1, 3, 4], [5, 6])
    assert left(1) == ([1, 3, 4], [])


@pytest.mark.parametrize(
    ("slots", "steps", "said"),
    [([0.6, 0.4, 0.1, 0.9], 5000, "promised 2.10.*as promised"), ([0.9] * 4, 9, "too few")],
)
def test_a_live_server_is_held_to_the_report_at_its_own_draft_length(slots, steps, said, tmp_path):
    def report(own):
        summary = {"slot_acceptance": [0.0], "datasets": {"held_out": {"slot_acceptance": own}}}
        (tmp_path / "summary.json").write_text(json.dumps(summary))

    with serving(fake := FakeVllm(3)) as url:
        report(slots)
        with pytest.raises(UserError, match="counted no drafts"):
            check_server(tmp_path, url)
        fake.steps = steps
        assert re.search(said, check_server(tmp_path, url))
        report([0.9, 0.8, 0.7])
        fake.steps = 5000
        with pytest.raises(UserError, match="41% short"):
            check_server(tmp_path, url)
