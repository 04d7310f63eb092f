"""A growing log of calls as sessions: each reply is trained once, and none that is judged."""

import gzip
import json
import random
import re
import threading
import time
from collections import Counter
from pathlib import Path

import plans
import pytest
import tiny
from chats import chat, jsonl

from dflash.corpus.held_out import read_held_out
from dflash.corpus.ledger import note_export, note_training, trained_by, trained_in
from dflash.data.reader import Tally
from dflash.errors import UserError
from dflash.formats.weights import save_drafter
from dflash.planning.resume import plan_run
from dflash.planning.seals import sealed_files
from dflash.prepare import prepare
from dflash.tokens.prompts import PromptReader
from dflash.tokens.shards import Corpus, reply_bounds
from dflash.tokens.template import Template

pytestmark = pytest.mark.usefixtures("in_a_folder")


def call(messages, reply, **fields):
    choice = {"message": {"role": "assistant", "content": reply}, "finish_reason": "stop"}
    return {"request": {"messages": messages}, "response": {"choices": [choice]}, **fields}


def random_log(rng, count):
    """The calls of interleaved sessions, in order. A reply names its session, unless it greets."""
    calls = []
    for session in range(count):
        has_clock, keeps, padding = rng.random() < 0.3, rng.choice([2, 4, 99]), rng.choice([0, 40])
        history, moment = [], session + rng.random()
        for turn in range(rng.randint(1, 5)):
            asked = (
                "hello"
                if not turn and rng.random() < 0.6
                else rng.choice([f"q{session}.{turn}", *["go on"] * (turn > 1)])
            )
            for attempt in range(1 if asked == "hello" else rng.choice([1, 1, 1, 2])):
                moment += 3 * rng.random()
                system = [{"role": "system", "content": f"It is {moment:.3f}."}] * has_clock
                reply = f"r{session}.{turn}.{attempt}" + "!" * padding
                reply = rng.choice(["Hi.", f"Hi, {reply}"]) if asked == "hello" else reply
                made = call([*system, *chat(*history[-keeps:], asked)], reply, session=session)
                calls += [(moment, made)] * rng.choice([1, 1, 1, 1, 2])  # it may be logged twice
            history += [asked, reply]
    return [made for _, made in sorted(calls, key=lambda pair: pair[0])]


class Run:
    """A run as far as the data goes: prepared, as if trained and exported, and judged."""

    def __init__(self, target, name="x", **changes):
        data = {"replies": "keep", "columns": {"session": "none"}} | changes.pop("data", {})
        planned = plans.experiment(name=name, target={"model": str(target)}, data=data, **changes)
        self.experiment = experiment = plans.as_if_validated(planned, target)
        paths, self.template = experiment.paths, Template(target, False)
        self.record = prepare(experiment)
        self.record.write(paths.record("prepare"))
        self.documents = list(Corpus(paths.folder("prepare"), self.record.shards))
        note_training(experiment)
        weights = tiny.drafter().state_dict()
        weights["norm.weight"] += random.Random(name).random()
        spec = tiny.spec(sliding_layers=[0, 1], sliding_window=32)
        save_drafter(paths.drafter, spec, weights, "float32")
        note_export(experiment, paths.drafter)

    @property
    def replies(self):
        spans = (one.tokens[a:b] for one in self.documents for a, b in reply_bounds(one))
        return Counter(self.template.decode(span.tolist()) for span in spans)

    @property
    def held_out(self):
        return read_held_out(self.experiment, self.template)

    def judged(self):
        """The logged reply of each call that evaluate would judge."""
        reader = PromptReader(
            self.experiment.config, self.template, 512, trained_in(self.experiment).exchanges
        )
        for one in (one for session in self.held_out for one in session):
            for prompt in reader.of_session([one], Tally(quiet=True)):
                yield one.messages[len(prompt.asked.messages)]["content"]


def reply_of(row):
    return row["response"]["choices"][0]["message"]["content"]


def sessions_of(replies):
    return {int(found[1]) for reply in replies if (found := re.match(r"r(\d+)", reply))}


@pytest.mark.parametrize("seed", range(6))
def test_each_reply_is_trained_once_and_none_that_is_judged_in_a_chain_of_runs(seed, target_folder):
    rng, trained, judged_before, init = random.Random(seed), set(), set(), ""
    log = random_log(rng, 90)
    columns = {"session": "session" if seed % 3 == 2 else "none"}
    for number, share in enumerate((0.4, 0.7, 1.0)):
        rows = log[: int(share * len(log))]
        if seed % 2 and number:  # it was rotated, and the oldest calls are gone
            rows = rows[len(log) // 5 :]
        Path("a.jsonl").write_text(jsonl(rows))
        settings = {
            "data": {"seed": number, "columns": columns},
            "evaluate": {"held_out": 6 + 3 * number},
        }
        run = Run(target_folder, f"run{number}", drafter={"init": init}, **settings)
        replies, judged, init = run.replies, set(run.judged()), str(run.experiment.paths.drafter)
        logged = set(map(reply_of, rows))
        assert max(count for reply, count in replies.items() if reply != "Hi.") == 1
        assert replies["Hi."] <= 2  # with a clock, and without

        untrained = sessions_of(logged - replies.keys())
        assert not untrained & sessions_of({*replies, *trained}), "a session was split"
        assert len(untrained) <= run.record.held_out
        trained |= replies.keys()
        assert judged and not (judged | judged_before) & trained - {"Hi."}
        assert {reply for reply in logged if sessions_of([reply]) & sessions_of(judged)} <= judged
        assert sessions_of(judged) - sessions_of(judged_before), "no new session is judged"
        judged_before |= judged


def test_chats_that_open_alike_are_not_one_and_each_reply_is_written_once(target_folder):
    first = call(chat("hello"), "Hi.")
    later = [call(chat("hello", "Hi.", f"q{n}"), f"r{n}") for n in range(40)]
    Path("a.jsonl").write_text(jsonl([first] * 40 + later))
    run = Run(target_folder, evaluate={"held_out": 5}, data={"replies": "generate"})
    assert (run.record.held_out, run.record.documents, run.record.duplicates) == (5, 35, 0)
    assert sum(bool(one.conversation) for one in run.documents) <= 1  # the greeting's own turn


def test_held_out_sessions_stay_out_and_at_most_half_are(target_folder):
    def held_out(count, size):
        Path("a.jsonl").write_text(
            jsonl({"messages": chat(f"Q{n % count}", "A")} for n in range(2 * count))
        )
        run = Run(target_folder, evaluate={"held_out": size})
        trained = {run.template.decode(one.tokens.tolist()).split()[1] for one in run.documents}
        return {own[0].messages[0]["content"] for own in run.held_out}, trained

    assert len(held_out(9, 256)[0]) == 4
    (aside, trained), (later, more) = held_out(50, 10), held_out(100, 10)
    assert (len(aside), len(trained), len(later)) == (
        10,
        38,
        10,
    )  # a share of the new, and the first 4
    assert not trained & later and not more & (aside | later) and later != aside


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        (lambda q: call(chat(q), "a"), {}, 1),
        (lambda q: {"model": "m", "messages": chat(q, "a")}, {}, 1),
        (lambda q: {"messages": chat(q, "a"), "max_tokens": 9}, {}, 1),
        (lambda q: {"messages": chat(q, "a"), "temperature": 0}, {}, 0),
        (lambda q: {"messages": chat(q, "a")}, {}, 0),
        (lambda q: {"messages": chat(q, "a")}, {"default_temperature": 0.7}, 0.7),
        (lambda q: call(chat(q), "a"), {"default_temperature": 0}, 0),
    ],
)
def test_a_request_without_a_temperature_is_judged_as_vllm_samples_it(
    row, settings, expected, target_folder
):
    Path("a.jsonl").write_text(jsonl(row(f"q{number}") for number in range(12)))
    run = Run(target_folder, evaluate={"held_out": 4} | settings)
    reader, tally = PromptReader(run.experiment.config, run.template, 512), Tally(quiet=True)
    held_out = [one for session in run.held_out for one in reader.of_session(session, tally)]
    whole_file = reader.of_files([(Path("a.jsonl"), None)], tally)
    assert [one.sampling.temperature for one in held_out + whole_file] == [expected] * 16


def test_only_new_calls_are_tokenized_and_the_documents_are_those_of_a_cold_run(target_folder):
    log = random_log(random.Random(0), 60)
    Path("a.jsonl").write_text(jsonl(log[:-10]))
    Run(target_folder)
    Path("a.jsonl").write_text(jsonl(log))
    warm = Run(target_folder).record
    for path in Path("results/cache").glob("prepare-*/calls.parquet"):
        path.write_bytes(path.read_bytes()[:-9])
    cold = Run(target_folder).record
    assert warm.digest == cold.digest and 0 < warm.tokenized <= 15 < 100 < cold.tokenized


def test_a_strangers_drafter_has_no_record_and_ours_has_none_in_its_folder(target_folder):
    Path("a.jsonl").write_text(jsonl([call(chat("Q"), "A")]))
    drafter = Run(target_folder).experiment.paths.drafter
    assert {path.name for path in drafter.iterdir()} == {"config.json", "model.safetensors"}
    assert (
        trained_by(drafter.rename("elsewhere")).exchanges and trained_by(Path("elsewhere")).is_whole
    )
    save_drafter(Path("stranger"), tiny.spec(), tiny.drafter().state_dict(), "float32")
    assert not trained_in(Run(target_folder, "y", drafter={"init": "stranger"}).experiment).is_whole


def test_since_takes_a_date_or_an_age(target_folder):
    now, day = time.time(), 86400
    moments = {"old": "2020-01-05T10:00:00Z", "month": 1000 * (now - 30 * day), "today": now}
    rows = [call(chat(name), name, timestamp=moment) for name, moment in moments.items()]
    rows.append(call(chat("old", "old", "more"), "more", timestamp=str(int(now))))
    Path("a.jsonl").write_text(jsonl(rows))
    assert set(Run(target_folder, data={"since": "14d"}).replies) == {"today", "more"}
    run = Run(target_folder, data={"since": "2021-01-01"})
    assert (set(run.replies), run.record.dropped) == (
        {"month", "today", "more"},
        {"before data.since": 1},
    )
    with pytest.raises(UserError, match="no example has a time"):
        Run(target_folder, data={"since": "2w", "columns": {"time": "none"}})
    with pytest.raises(UserError, match="should be a date"):
        plans.config(data={"since": "lately"})


WHOLE = jsonl([{"prompt": "A"}, {"prompt": "B"}])


def sealed_text(experiment):
    with sealed_files(experiment.sources, Path()) as found:
        return "".join((copy or path).read_text() for own in found for path, copy in own)


def test_a_run_reads_the_sealed_part_wherever_a_rotation_puts_it():
    log = Path("a.jsonl")
    log.write_text(WHOLE.rstrip())
    assert sealed_text(plans.experiment()) == WHOLE.rstrip()
    log.write_text(WHOLE)
    keys = plans.experiment().keys
    log.write_text(WHOLE + '{"prompt": "half')
    Path("a.new.jsonl").touch()
    experiment = plans.experiment(data={"sources": ["a*.jsonl"]})
    assert experiment.keys["train"] == keys["train"]

    log.write_text(grown := WHOLE + jsonl([{"prompt": "half a line"}]))
    assert sealed_text(experiment) == WHOLE
    log.rename("a.jsonl.1")
    assert sealed_text(experiment) == WHOLE
    Path("a.jsonl.1").unlink()
    Path("a-20260301.jsonl.gz").write_bytes(gzip.compress(grown.encode()))
    assert sealed_text(experiment) == WHOLE

    Path("a-20260301.jsonl.gz").unlink()
    log.write_text(WHOLE.replace("B", "C"))
    with pytest.raises(UserError, match="has changed since"):
        sealed_text(experiment)
    assert not list(Path().glob("*.partial"))


def test_an_unfinished_run_keeps_its_data_unless_that_or_the_training_is_changed(capsys):
    def digest(**changes):
        return plan_run(plans.config(**changes)).sources[0].seal.digest

    Path("a.jsonl").write_text(WHOLE)
    (begun := plan_run(plans.config())).save()
    for path in begun.paths.record("prepare"), begun.paths.folder("generate") / "shard":
        path.parent.mkdir(parents=True)
        path.touch()
    sealed = digest()
    Path("a.jsonl").write_text(WHOLE + WHOLE)
    assert digest() == sealed != digest(train={"steps": 7})
    assert "There is more by now" in capsys.readouterr().err
    Path("a.jsonl").write_text(WHOLE.replace("A", "C"))
    assert digest() != sealed
    Path("a.jsonl").unlink()
    assert digest() == sealed
    Path("a.jsonl").write_text(WHOLE + WHOLE)
    begun.paths.record("report").touch()
    assert digest() != sealed


@pytest.mark.full
def test_a_run_on_a_log_that_is_written_and_rotated_ends_though_it_is_killed(fresh):
    log, done = fresh.path / "calls.jsonl", threading.Event()
    lines = [json.dumps(row) + "\n" for row in random_log(random.Random(1), 3000)]
    log.write_text("".join(lines[:120]))

    def write():
        for number, line in enumerate(lines[120:], 1):
            for half in line[:30], line[30:]:
                with log.open("a") as file:
                    file.write(half)
                if done.wait(0.05):
                    return
            if number % 50 == 0:
                log.rename(f"{log}.{number}")

    fresh.configure(
        data={
            "sources": ["calls.jsonl*"],
            "self_prompts": 0,
            "max_length": "auto",
            "max_new_tokens": 8,
        },
        train={"steps": 10},
        evaluate={"held_out": 4, "sources": [], "timed_prompts": 0},
    )
    (writer := threading.Thread(target=write)).start()
    try:
        fresh.kill_at("logging step 7")
        said = fresh.run()
    finally:
        done.set()
        writer.join()
    assert "Resuming after step 4" in said and "There is more by now" in said
    assert [line["step"] for line in fresh.metrics()] == list(range(1, 11))
    assert fresh.read("summary.json")["datasets"]["held_out"]["prompts"] > 4
    before = fresh.read("data.json")["rows_read"]
    assert "were tokenized before" in fresh.run("prepare")
    assert fresh.read("data.json")["rows_read"] > before + 100
