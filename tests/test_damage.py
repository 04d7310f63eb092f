"""Files under results/ that are deleted or cut short, inputs that change, and runs that diverge."""

import json
import re
import resource
import subprocess
import sys

import pytest
from safetensors import safe_open

from dflash.errors import UserError
from dflash.planning.experiment import Experiment
from dflash.repair import repair
from dflash.tokens.shards import Shard, write_shard

DAMAGES = {
    "deleted": lambda path: path.unlink(),
    "cut": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2 - 1]),
}
REMEDY = "Run the same command again"
# Only when a stage needs them, as in an interrupted run, or in a longer one.
READ_ON_DEMAND = r"\.(log|lock|arrow)$|(plan|done|runs)\.json$|stages/prepare|before-decay"
READ_ON_DEMAND += r"|calls\.parquet|trained\.safetensors|ledger/"


def kinds(folder, pattern):
    """The last file of each kind: of its stage, and of its name without numbers."""
    results = folder.path / "results"
    paths = sorted(path for path in results.glob(pattern) if path.is_file())
    named = {re.sub(r"-[0-9a-f]{12}|\d{6,}", "", str(p.relative_to(results))): p for p in paths}
    return {kind: path.relative_to(folder.path) for kind, path in named.items()}


def costly(folder):
    paths = [
        *folder.path.glob("results/cache/*/shard-*"),
        *folder.path.glob("results/cache/*/step-*"),
    ]
    return {path.relative_to(folder.path): path.stat().st_mtime_ns for path in paths}


def run_on(folder, *words):
    """Gives what was printed. A run may fail once, if it says to run again."""
    screen = ""
    for _ in range(2):
        failed, screen = folder.start(*words).wait(600), screen + folder.screen.read_text()
        assert "Traceback" not in screen and (not failed or REMEDY in screen), screen
        if not failed:
            return screen
    pytest.fail(screen)


@pytest.mark.full
@pytest.mark.parametrize("damage", DAMAGES)
def test_every_file_of_a_finished_run(damage, unbroken, tmp_path):
    found, unnoticed = kinds(unbroken, "**/*"), []
    assert len(found) > 40
    for number, (kind, name) in enumerate(found.items()):
        folder = unbroken.copy(tmp_path / str(number))
        before, path = costly(folder), folder.path / name
        size = path.stat().st_size
        DAMAGES[damage](path)
        screen = run_on(folder)
        assert costly(folder).items() >= {n: t for n, t in before.items() if n != name}.items(), (
            kind
        )
        whole = path.exists() and path.stat().st_size > 0.9 * size
        named = path.resolve().relative_to(folder.path)  # a link goes by its file
        if not (whole or str(named) in screen or re.search(READ_ON_DEMAND, kind)):
            unnoticed.append(kind)
        assert folder.read("summary.json")["lossless"]
        assert [line["loss"] for line in folder.metrics()] == pytest.approx(
            [line["loss"] for line in unbroken.metrics()]
        ), kind
    assert not unnoticed


@pytest.mark.full
@pytest.mark.parametrize("damage", DAMAGES)
def test_every_cached_file_of_an_interrupted_run(damage, unbroken, tmp_path):
    interrupted = unbroken.copy(tmp_path / "interrupted")
    interrupted.forget("evaluate")
    for name in ("record.json", "done.json", "step-000000024.safetensors"):
        (interrupted.cache("train") / name).unlink()
    for number, (kind, name) in enumerate(kinds(interrupted, "cache/*/*").items()):
        folder = interrupted.copy(tmp_path / str(number))
        before = costly(folder)
        DAMAGES[damage](folder.path / name)
        if damage == "cut" and name.name == "sessions.safetensors":  # nothing can give it again
            assert "delete it to choose them anew" in folder.run("train", fails=True)
            (folder.path / name).unlink()
        run_on(folder, "train")
        assert costly(folder).keys() >= {n for n in before if n != name}, kind
        states = {n: t for n, t in before.items() if n != name and "capture" in str(n)}
        assert costly(folder).items() >= states.items(), kind
        assert folder.metrics()[-1]["loss"] == pytest.approx(unbroken.metrics()[-1]["loss"]), kind


@pytest.mark.parametrize("damage", DAMAGES)
def test_what_can_be_derived_is_written_again_at_once(damage, finished, monkeypatch):
    monkeypatch.chdir(finished.path)
    experiment = Experiment.model_validate(finished.read("stages/experiment.json"))
    paths = [
        *finished.path.glob("results/cache/*/record.json"),
        *finished.path.glob("results/cache/*/*.u64"),
    ]
    before, metrics = [path.read_bytes() for path in paths], finished.metrics()
    for path in [*paths, finished.cache("train") / "metrics.jsonl"]:
        DAMAGES[damage](path)
    repair(experiment)
    assert len(paths) == 6 and [path.read_bytes() for path in paths] == before
    for key in ("step", "loss", "val_acceptance_length"):
        assert [line.get(key) for line in finished.metrics()] == pytest.approx(
            [m.get(key) for m in metrics]
        )
    (finished.cache("train") / "record.json").write_text('{"version": 2}')
    with pytest.raises(UserError, match="Upgrade"):
        repair(experiment)


def test_a_bad_final_checkpoint_plan_and_export_take_one_run(finished, unbroken):
    states = {name: time for name, time in costly(finished).items() if "capture" in str(name)}
    final = finished.cache("train") / "step-000000024.safetensors"
    final.write_bytes(final.read_bytes()[:-1] + b"?")
    for path in (
        finished.cache("capture") / "plan.json",
        finished.home / "drafter/model.safetensors",
    ):
        DAMAGES["cut"](path)
    assert "Resuming after step 20" in finished.run("export")
    assert costly(finished).items() >= states.items()
    weights = (folder.home / "drafter/model.safetensors" for folder in (finished, unbroken))
    assert len({path.read_bytes() for path in weights}) == 1


def rewrite_first_document(folder, change):
    path = folder.cache("generate") / "shard-000000.arrow"
    documents = list(Shard(path))
    tokens = documents[0].tokens.copy()
    tokens[-2] = change(tokens[-2])
    write_shard(path, [type(documents[0])(tokens, documents[0].supervised), *documents[1:]])
    for stage in ("generate", "train"):
        for name in ("record.json", "done.json"):
            (folder.cache(stage) / name).unlink()


@pytest.mark.full
def test_a_resume_on_other_text_is_refused_and_loses_nothing(finished):
    rewrite_first_document(finished, lambda token: token ^ 1)
    before = {name: time for name, time in costly(finished).items() if "step-" in name.name}
    assert "was trained on other text" in finished.run("train", fails=True)
    assert costly(finished).items() >= before.items()
    assert "starts afresh" in finished.run("train", "-R", "train")


@pytest.mark.full
def test_a_stored_token_outside_the_vocabulary_is_written_again(finished):
    rewrite_first_document(finished, lambda token: 10**6)
    assert "outside the target's vocabulary" in run_on(finished, "generate")


def test_a_file_edited_after_planning_is_not_cached_under_its_old_key(finished):
    finished.forget("validate", "prepare")
    finished.trap("validate-.*/done.json")
    run = finished.start("prepare")
    finished.wait_for_trap(run)
    finished.write_prompts("train.jsonl", ["Something else."])
    finished.release()
    assert run.wait() and "train.jsonl has changed since" in finished.screen.read_text()
    assert not list(finished.path.glob("results/cache/prepare-*/*"))


def test_a_limit_on_file_size_is_explained(finished):
    finished.forget("prepare")
    stage = subprocess.run(
        [sys.executable, "-B", "-m", "dflash.prepare"],
        cwd=finished.path,
        env=finished.env | {"PYTHONPATH": finished.env["PYTHONPATH"].split(":")[0]},
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)),
    )
    assert stage.returncode and "ulimit -f" in stage.stderr and "Traceback" not in stage.stderr


@pytest.mark.full
def test_a_run_that_diverges_stops_and_keeps_its_last_good_checkpoint(untrained):
    untrained.configure(train={"lr": 1000, "checkpoint_every": 1})
    screen = untrained.run(fails=True)
    assert re.search(
        "Training diverged: the loss went from .* Lower train.lr, which is 1000", screen
    )
    with safe_open(max(untrained.cache("train").glob("step-*")), "np") as file:
        step = json.loads(file.metadata()["progress"])["step"]
    losses = [line["loss"] for line in untrained.metrics()]
    assert losses[step - 1] < 12 < min(losses[step:])
