"""A drafter over time: more data, more steps, a new target, sweeps, and held-out conversations."""

import json
import os
import shutil
import sqlite3
import sys
import time
from pathlib import Path

import numpy as np
import plans
import pytest
import tiny
import torch
from chats import INPUTS, chat, jsonl

from dflash import sweep
from dflash.corpus.openers import choose_opener
from dflash.corpus.replies import Writer
from dflash.corpus.states import States
from dflash.engines.interface import Reply, Request
from dflash.errors import UserError
from dflash.evaluate import evaluate
from dflash.generate import generate
from dflash.measure.breakdown import break_down
from dflash.measure.decoding import score_by_forcing
from dflash.measure.results import Groups, PromptResult
from dflash.measure.workload import to_request
from dflash.planning.engines import Engines
from dflash.planning.experiment import Experiment
from dflash.planning.origins import remember_origins
from dflash.planning.records import EvaluateRecord, Replies
from dflash.planning.sweep import plan_sweep
from dflash.prepare import prepare
from dflash.reporting.sweeps import _rank
from dflash.stage import lock_folder
from dflash.tokens.excerpts import Span
from dflash.tokens.prompts import Prompt
from dflash.tokens.sampling import Sampling
from dflash.tokens.shards import Corpus, Shard
from dflash.tokens.template import Template
from dflash.training import checkpoints

COUNTS = [f"Count to {n}." for n in range(300)]


def saved(folder, name="tiny"):
    return Experiment.model_validate_json(
        (folder.path / f"results/{name}/stages/experiment.json").read_bytes()
    )


def texts(documents):
    return [(one.tokens.tolist(), one.supervised.tolist(), one.validation) for one in documents]


@pytest.fixture
def write(in_a_folder, target_folder):
    """Generates in this process, with replies that follow from each request alone."""

    def write(conversations, template="", **data):
        Path("a.jsonl").write_text(jsonl({"messages": one} for one in conversations))
        data = {"max_new_tokens": 6, "max_length": 128, "openers": ["O"]} | data
        experiment = plans.experiment(
            target={"model": str(target_folder), "chat_template": template}, data=data
        )
        asked, paths = [], plans.as_if_validated(experiment, target_folder).paths
        remember_origins(experiment)
        experiment.save()
        prepared = prepare(experiment)
        prepared.write(paths.record("prepare"))

        def complete(requests):
            asked.extend(requests)
            draws = (
                np.random.default_rng(r.seed if r.sampling.temperature else r.prompt)
                for r in requests
            )
            return [Reply([*rng.integers(40, 60, 3).tolist(), tiny.STOP]) for rng in draws]

        writer = Writer(experiment, Template.load(target_folder, experiment.config.target))
        count = prepared.shards + -(-data.get("self_prompts", 0) // 256)
        for batch in writer.batches(list(range(count)), 1):
            writer.write(batch, complete)
        write.record = generate(experiment)  # which finds every shard written
        write.record.write(paths.record("generate"))
        return texts(Corpus(paths.folder("generate"), count)), len(asked)

    return write


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_only_new_conversations_are_written_and_a_cold_run_gives_the_same(temperature, write):
    old = [chat(f"Q{n % 290}", "A", *["R", "B"] * (n % 7 == 0)) for n in range(300)]
    new = [chat(f"N{n}", "A") for n in range(60)]
    write(old, temperature=temperature, self_prompts=260)
    changes = {"temperature": temperature, "self_prompts": 270, "validation_fraction": 0.3}
    grown = [*old[:100], *new, *old[100:]]
    warm, asked = write(grown, **changes)
    assert asked == 60 + 2 * 10
    shutil.rmtree("results")
    cold, asked = write(grown, **changes)
    assert warm == cold and asked > 360 + 2 * 270
    assert len({str(text) for text in cold[:360]}) > 350 or not temperature


def test_replies_are_not_reused_across_sampling_settings_or_from_kept_ones(write):
    conversations = [chat(f"Q{n}", "A") for n in range(5)]
    write(conversations, temperature=0.5)
    assert write(conversations, temperature=0.5, seed=1)[1] == write(conversations)[1] == 5
    assert write(conversations, max_new_tokens=9)[1] == 0


def test_a_default_temperature_gives_that_temperatures_text_and_none_of_the_greedy(write):
    conversations = [chat(f"Q{n}", "A") for n in range(5)]
    greedy = write(conversations, self_prompts=3)[0]
    sampled = write(conversations, self_prompts=3, default_temperature=0.7)[0]
    assert write(conversations, self_prompts=3, max_new_tokens=9) == (greedy, 0)
    shutil.rmtree("results")
    assert greedy != sampled == write(conversations, self_prompts=3, temperature=0.7)[0]
    overruled = ({"temperature": 0.7, "default_temperature": default} for default in (0, 1))
    assert len({plans.experiment(data=data).keys["generate"] for data in overruled}) == 1


@pytest.mark.parametrize("edited", ["", "Be kind.", "Be brief. Be kind."])
def test_own_prompts_are_written_again_when_the_template_is_edited_in_place(edited, write):
    def written(system):
        Path("mine.jinja").write_text(system + tiny.TEMPLATE)
        return write([chat("Q", "A")], "mine.jinja", self_prompts=5)

    written("Be brief.")
    warm = written(edited)
    shutil.rmtree("results")
    assert warm == written(edited)


@pytest.mark.parametrize(("count", "warns"), [(700, False), (5000, True)])
def test_repeats_among_the_targets_own_prompts_are_counted(count, warns, write, caplog):
    """It can write 8,000 prompts. The user's repeats are not among them."""
    corpus, _ = write([chat("Q", "A")] * 3, self_prompts=count, join_calls=False)
    distinct = {tuple(tokens[: supervised.index(True)]) for tokens, supervised, _ in corpus[3:]}
    assert write.record.repeated_own_prompts == count - len(distinct) > 0
    assert ("repeats its prompts" in caplog.text) == warns


# It writes a reply otherwise once a turn follows, so each later turn is a document of its own.
FORGETFUL = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: (thinks) {% endif %}"
)


@pytest.mark.parametrize("template", ["", FORGETFUL])
def test_bundled_openers_give_later_turns_and_no_repeat_however_the_run_grew(template, write):
    data = {"openers": ["bundled", "O"], "max_length": 400, "validation_fraction": 0.3}
    _, first = write([chat("Q", "A")], template, self_prompts=500, **data)
    warm, more = write([chat("Q", "A")], template, self_prompts=900, **data)
    shutil.rmtree("results")
    cold, asked = write([chat("Q", "A")], template, self_prompts=900, **data)
    assert warm == cold and more <= asked - first

    prompts = [tuple(tokens[: supervised.index(True)]) for tokens, supervised, _ in cold]
    repeats = write.record.left_out["repeats among the target's own prompts"]
    assert len(set(prompts)) == len(prompts) and repeats > 0
    later = write.record.prompts + repeats - 1 - 900
    assert later == pytest.approx(900 / 4, rel=0.15) and asked == 1 + 2 * 900 + later
    assert (len(cold) > 901) == bool(template)


def test_the_bundled_openers_are_many_and_all_text():
    drawn = [choose_opener(["bundled"], index) for index in range(20_000)]
    assert len({one.text for one in drawn}) > 2800
    assert not any("{" in one.text or not isinstance(one.later, str) for one in drawn)


def test_evaluate_stops_if_it_cannot_leave_out_the_trained_prompts(finished, monkeypatch):
    monkeypatch.chdir(finished.path)
    (finished.cache("train") / "prompts.u64").write_bytes(b"")
    with pytest.raises(UserError, match="snakemake generate"):
        evaluate(saved(finished))


def test_the_targets_logged_replies_score_as_decoding_them_does(finished, monkeypatch):
    monkeypatch.chdir(finished.path)
    experiment = saved(finished)
    template = Template.load(experiment.target_folder, experiment.config.target)
    workload = Replies.model_validate_json(experiment.paths.replies.read_bytes())
    results = []
    for index, call in enumerate(workload.datasets["held"]):
        request, logged = (
            to_request(call, frozenset(workload.stop_tokens)),
            call.reply * bool(index),
        )
        prompt = Prompt(call.prompt, "", request.sampling, call.max_new_tokens, None, False, logged)
        results.append(PromptResult("held", prompt, request))
    forced = score_by_forcing(experiment, template, Groups(held=results))
    decoded = EvaluateRecord.read(experiment.paths)
    assert (forced.logged, forced.lossless) == (len(results) - 1, None)
    assert forced.slot_acceptance == decoded.slot_acceptance and forced.acceptance_length > 1
    assert forced.breakdown == decoded.breakdown


@pytest.mark.full
def test_more_data_links_the_old_states_and_outlives_their_cache(finished, monkeypatch):
    old, generated = finished.cache("capture"), finished.cache("generate")
    finished.write_prompts("train.jsonl", [*COUNTS[:150], "New.", "Newer.", *COUNTS[150:]])
    screen = finished.run("capture")
    assert "99% of the text was written before" in screen and "states of 320 documents" in screen
    monkeypatch.chdir(finished.path)
    paths = saved(finished).paths
    shards = sorted(paths.folder("capture").glob("*.arrow"))
    assert [(p.stat().st_nlink, len(Shard(p))) for p in shards if p.stat().st_nlink == 1] == [
        (1, 2)
    ]
    for folder in (old, generated):
        shutil.rmtree(folder)
    corpus, states = Corpus(paths.folder("generate"), 3), States(paths)
    assert texts(states[Span(n, 0, 0, end)] for n, end in enumerate(corpus.lengths)) == texts(
        corpus
    )


@pytest.mark.full
def test_more_steps_go_on_from_before_the_decay_and_the_export_before_is_kept(finished, unbroken):
    before = (finished.home / "drafter/model.safetensors").read_bytes()
    (finished.home / "drafter/NOTICE").write_text("mine")
    finished.configure(train={"steps": 48})
    finished.trap("drafter.next/model.safetensors")
    run = finished.start("export")
    finished.wait_for_trap(run)
    assert (finished.home / "drafter/model.safetensors").read_bytes() == before
    finished.release()
    assert run.wait(300) == 0
    screen = finished.screen.read_text()
    assert "Resuming after step 12" in screen and "drafter has been replaced" in screen
    assert finished.metrics()[:12] == unbroken.metrics()[:12] and len(finished.metrics()) == 48
    assert (finished.home / "drafter.previous/model.safetensors").read_bytes() == before
    assert (finished.home / "drafter/model.safetensors").read_bytes() != before
    assert (finished.home / "drafter/NOTICE").exists()
    finished.run()
    earlier = unbroken.read("summary.json")["acceptance_length"]
    said = f"On the same prompts, that had an acceptance length of {earlier:.2f}"
    assert said in (finished.home / "report.html").read_text()


@pytest.mark.full
@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b[:-1] + b"?"])
def test_more_steps_start_afresh_if_that_checkpoint_is_damaged(damage, finished):
    path = finished.cache("train") / "before-decay.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    finished.configure(train={"steps": 26})
    assert "Resuming" not in finished.run("train")
    assert [line["step"] for line in finished.metrics()] == [*range(1, 27)]


@pytest.mark.full
def test_the_best_checkpoint_is_exported_if_the_last_is_clearly_worse(finished):
    folder = finished.cache("train")
    best = checkpoints.load(folder / "step-000000020.safetensors")
    best.progress["val_acceptance_length"] = 9.0
    checkpoints.write(folder / "best.safetensors", best)
    for name in ("record.json", "done.json"):
        (folder / name).unlink()
    finished.run("train")
    assert "Exporting step 20" in finished.run("export", "-R", "export")
    assert "of which this is step 20" in (finished.home / "drafter/README.md").read_text()


@pytest.mark.full
def test_a_refresh_says_what_changed_and_whether_training_helped(
    command, finished, target_folder, tmp_path
):
    finished.write_prompts("held.jsonl", [f"Count to {n}." for n in range(400, 440)])
    finished.run()
    own = finished.read("summary.json")["acceptance_length"]
    tuned, model = shutil.copytree(target_folder, tmp_path / "tuned"), tiny.language_model()
    for weight in model.parameters():
        weight.data += 0.02 * torch.randn_like(weight)
    model.save_pretrained(tuned)
    finished.configure(
        name="again", target={"model": str(tuned)}, drafter={"init": "results/tiny/drafter"}
    )
    finished.run()
    summary = finished.read("../again/summary.json")
    refresh = summary["refresh"]
    assert refresh["target_changed"] and refresh["began_at"] < own == refresh["own_score"]
    assert f"down from {own:.2f}, and ends at" in summary["decision"]["reasons"][0]
    card = (finished.path / "results/again/drafter/README.md").read_text()
    assert "| started from | tiny, at " in card and str(tmp_path) not in card
    assert "It cannot be compared" in (finished.path / "results/index.html").read_text()
    words = "--target", str(tuned), "--prompts", "held.jsonl", "--max-new-tokens", "4"
    said = command(finished.path, "compare", "tiny", "again", *words).err
    assert "tiny was trained for other weights" in said and "again was" not in said
    finished.run("--config", "name=look", "train={steps: 0}")
    said = f"has changed; it scores {refresh['began_at']:.2f}, down from {own:.2f}."
    assert finished.read("../look/summary.json")["decision"]["reasons"][0].endswith(said)

    finished.run("--configfile", "config/refresh.yaml", "--config", "name=cheap")
    whole, part = (finished.read(f"../{name}/data.json") for name in ("again", "cheap"))
    assert part["conversations"] - part["rows_kept"] == 2  # of the target's own 20
    assert 0.05 < part["rows_kept"] / whole["rows_kept"] < 0.15 and part["passes"] == 3
    assert finished.read("../cheap/summary.json")["resolved"]["train.lr"] == 2.5e-3

    foreign = ({"prompt": f"Count to {n}.", "response": "z" * 40} for n in range(300))
    (finished.path / "train.jsonl").write_text(jsonl(foreign))
    data = {"replies": "keep", "self_prompts": 0}
    finished.configure(target={"model": str(target_folder)}, data=data, train={"lr": 0.02})
    finished.run()
    summary = finished.read("../again/summary.json")
    assert summary["refresh"]["began_at"] == pytest.approx(own)
    assert summary["decision"]["headline"].startswith("Training made it worse")


@pytest.mark.full
def test_held_out_conversations_lead_the_report(finished):
    finished.configure(evaluate={"held_out": 12})
    finished.run()
    summary, data = finished.read("summary.json"), finished.read("data.json")
    finished.configure(evaluate={"sources": []})
    finished.run()
    alone = finished.read("summary.json")
    assert list(alone["datasets"]) == ["held_out"]
    assert alone["acceptance_length"] == summary["datasets"]["held_out"]["acceptance_length"]
    own = summary["datasets"]["held_out"]
    assert (own["prompts"], own["dropped"], data["rows_kept"], data["held_out"]) == (
        12,
        {},
        288,
        12,
    )
    assert "On 12 held-out conversations" in str(summary["decision"]["reasons"])
    assert summary["breakdown"]["part"]["answer"]["acceptance_length"] == pytest.approx(
        own["acceptance_length"]
    )


def test_acceptance_is_broken_down_by_context_and_by_part(tmp_path):
    tiny.tokenizer(
        (INPUTS / "templates/call_thought_hidden_later.jinja").read_text()
    ).save_pretrained(tmp_path)
    template = Template(tmp_path, True)
    pieces = [
        f"{template.thought.opening}abcd{template.thought.end}",
        "Answer",
        f"{template.call_opening}f(x)",
    ]
    thought, answer, call = map(template.encode, pieces)
    commits = [len(thought) - 1, 2, 4, len(call) - 4, 1, 3]
    found = break_down(
        template,
        [
            (
                Request([9] * (256 - len(thought)), 99, Sampling()),
                Reply([*thought, *answer, *call], commits),
            )
        ],
    )
    assert {name: share.checks for name, share in found.part.items()} == {
        "reasoning": 1,
        "answer": 3,
        "tool call": 2,
    }
    assert found.part["tool call"].acceptance_length == 2
    assert {name: share.checks for name, share in found.context.items()} == {
        "under 256": 1,
        "under 1,024": 5,
    }


@pytest.mark.full
def test_a_sweep_shares_one_capture_names_a_winner_and_outlasts_a_divergence(command, finished):
    finished.configure(name="rates", sweep={"train.lr": ["auto", 1e-5, 1000]})
    screen = finished.run(fails=True)
    assert "rates-lr-1000 failed" in screen and finished.cache("capture")
    finished.configure(sweep={"train.lr": ["auto", 1e-5]})
    assert "[train]" not in finished.run() and "Nothing to be done" in finished.run()
    result = finished.read("../rates/sweep.json")
    assert result["winner"] == "rates-lr-auto" and "train.lr: 0.005 (auto)" in result["verdict"]
    assert result["verdict"] in (finished.path / "results/index.html").read_text()
    assert len(list(finished.path.glob("results/cache/train-*"))) == 3  # auto's was there
    said = command(finished.path, "status", "--name", "rates").out
    assert "2 of 2 experiments are finished" in said and result["verdict"] in said


def test_a_sweep_goes_by_the_held_out_conversations():
    def summary(name, overall, own):
        figures = {"acceptance_length": overall, "acceptance_interval": None}
        return figures | {
            "name": name,
            "evaluation": "alike",
            "sweep": {"values": {"seed": name}, "automatic": []},
            "datasets": {"held_out": figures | {"acceptance_length": own}} if own else {},
        }

    assert _rank([summary("a", 3, None), summary("b", 2, None)]).winner == "a"
    assert _rank([summary("a", 3, 2), summary("b", 2, 3)]).winner == "b"


@pytest.mark.full
def test_lanes_train_side_by_side_as_they_would_alone(untrained, unbroken, monkeypatch):
    monkeypatch.chdir(untrained.path)
    monkeypatch.setattr(os, "environ", untrained.env)
    config = saved(untrained).config.model_copy(update={"sweep": {"seed": [0, 1]}})
    points = plan_sweep(config)
    for point in points:
        point.save()
    monkeypatch.setattr(sweep, "divide_gpus", lambda *_: [[], []])  # two lanes on the CPU
    with lock_folder() as lock:
        (run := sweep.Sweep(points, lock)).run([])
    logs = [point.paths.log("train").read_text().splitlines() for point in points]
    assert not run.failed and max(log[0] for log in logs) < min(log[-1] for log in logs)
    untrained.home = untrained.path / "results/tiny-seed-0"
    untrained.assert_trained_like(unbroken)


def test_points_that_train_in_one_folder_take_turns(in_a_folder, monkeypatch):
    axes = {"seed": [0, 1], "evaluate.max_new_tokens": [8, 9]}
    points, training, most = plan_sweep(plans.config(sweep=axes)), [], []

    def stages(self, point, names, *_):
        if "train" in names:
            training.append(key := point.keys["train"])
            time.sleep(0.1)
            most.append(training.count(key))
            training.remove(key)
        return True

    for point in points:
        vars(point)["engines"] = Engines()
    monkeypatch.setattr(sweep.Sweep, "_stages", stages)
    sweep.Sweep(points, None).run([*"0123"])
    assert most == [1] * 4


@pytest.mark.parametrize(
    ("topology", "count", "lanes"),
    [
        ({}, 3, ["01", "23", "45"]),
        ({}, 9, [*"01234567"]),
        ({"drafters": 3}, 4, ["0123", "4567"]),
        ({"mode": "streaming"}, 4, ["01234567"]),
    ],
)
def test_the_gpus_of_each_lane(topology, count, lanes, in_a_folder):
    points = plan_sweep(
        plans.config(topology=topology | {"gpus": 8}, sweep={"seed": [*range(count)]})
    )
    assert list(map("".join, sweep.divide_gpus(points, [*"01234567"]))) == lanes
    assert points[0].streams == ("mode" in topology)


@pytest.mark.parametrize(
    ("listed", "cause"),
    [
        ({"train": {"rate": [1]}}, "train.rate is no setting"),
        ({"train.lr": 1}, "a list of values"),
        ({"train.lr": ["quick"]}, "train.lr: should be"),
        ({"seed": [*range(20)], "train.steps": [*range(1, 21)]}, "400 combinations"),
    ],
)
def test_a_bad_sweep_is_named(listed, cause, in_a_folder):
    with pytest.raises(UserError, match=cause):
        plan_sweep(plans.config(sweep=listed))


@pytest.mark.full
@pytest.mark.parametrize("tracker", ["wandb", "mlflow", "broken"])
def test_a_tracker_gets_every_step_and_its_failure_stops_nothing(tracker, untrained, unbroken):
    untrained.env["PYTHONPATH"] += f"{os.pathsep}{Path(sys.prefix, 'trackers')}"
    store = "nonsense://" if tracker == "broken" else f"sqlite:///{untrained.path}/runs.db"
    untrained.env |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    untrained.env |= {"MLFLOW_TRACKING_URI": store, "MLFLOW_DISABLE_TELEMETRY": "true"}
    untrained.configure(train={"tracker": tracker.replace("broken", "mlflow")})
    assert ("Training goes on without it" in untrained.run("train")) == (tracker == "broken")
    untrained.assert_trained_like(unbroken)
    losses = [line["loss"] for line in untrained.metrics()]
    if tracker == "mlflow":
        rows = sqlite3.connect(untrained.path / "runs.db").execute(
            "SELECT value FROM metrics WHERE key = 'loss' ORDER BY step"
        )
        assert [value for (value,) in rows] == losses
    elif tracker == "wandb":
        (stored,) = untrained.home.glob("wandb/offline-run-*/*.wandb")
        assert sum(json.dumps(loss).encode() in stored.read_bytes() for loss in losses) >= 23
