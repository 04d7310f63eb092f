"""Nothing that was trained, stored or edited is lost, unless `clean` has listed it."""

import json
import shutil

import pytest
import torch

from dflash.drafter.spec import DrafterSpec
from dflash.export import export
from dflash.planning.experiment import Experiment
from dflash.planning.overlays import read_config
from dflash.planning.resolve import plan_experiment
from dflash.report import report
from dflash.training import checkpoints


@pytest.fixture
def saved(finished, monkeypatch):
    monkeypatch.chdir(finished.path)
    return Experiment.model_validate_json((finished.home / "stages/experiment.json").read_bytes())


def export_other_weights(experiment):
    """Gives the new export's weights."""
    checkpoint = checkpoints.latest(experiment.paths.folder("train"))
    checkpoint.weights["fc.weight"] += torch.rand(())
    checkpoints.save(experiment.paths.folder("train"), checkpoint, keep=2)
    (experiment.paths.folder("train") / "best.safetensors").unlink(missing_ok=True)
    record = export(experiment)
    record.seconds = 1.0
    record.write(experiment.paths.marker("export"))
    return (experiment.paths.drafter / "model.safetensors").read_bytes()


def exports(home):
    return {path.read_bytes(): path.parent for path in home.glob("drafter*/model.safetensors")}


def test_every_export_is_kept_with_what_the_user_added_until_clean_lists_it(
    command, finished, saved
):
    (first,), drafter = exports(finished.home), finished.home / "drafter"
    (drafter / "notes").mkdir()
    (drafter / "notes/README.md").write_text("mine")
    (drafter / "README.md").write_text("My card.\n")
    later = [export_other_weights(saved) for _ in range(3)]
    found = exports(finished.home)
    assert found.keys() == {first, *later} and found[later[1]].name == "drafter.previous"
    assert (found[first] / "README.md").read_text() == "My card.\n"
    assert all((one / "notes/README.md").read_text() == "mine" for one in found.values())

    listed = command(finished.path, "clean").out
    assert exports(finished.home) == found and "trained drafter" in listed
    assert all(found[weights].name in listed for weights in (first, later[0]))
    command(finished.path, "clean", "--yes")
    assert exports(finished.home).keys() == {*later[1:]}


def test_a_run_from_its_own_previous_drafter_leaves_that_where_it_is(finished, saved):
    from dflash.planning.experiment import InitDrafter

    (first,) = exports(finished.home)
    second, previous = export_other_weights(saved), "results/tiny/drafter.previous"
    spec = DrafterSpec(**checkpoints.latest(saved.paths.folder("train")).progress["spec"])
    start = InitDrafter(model=previous, revision="", spec=spec)
    third = export_other_weights(saved.model_copy(update={"start": start}))
    found = exports(finished.home)
    assert found.keys() == {first, second, third} and found[first] == finished.path / previous


@pytest.mark.parametrize("stage", [export, report])
def test_an_edited_card_is_kept_when_the_card_is_written_again(stage, finished, saved):
    card = finished.home / "drafter/README.md"
    stage(saved)
    assert not list(finished.home.glob("*.md"))
    card.write_text(edited := card.read_text().replace("is of no use alone", "is ours"))
    stage(saved)
    assert [path.read_text() for path in finished.home.glob("*.md")] == [edited]


@pytest.mark.parametrize(
    ("gain", "changes", "named"),
    [(1.2, {}, True), (1.01, {}, False), (1.2, {"prompts_digest": "other"}, False)],
)
def test_the_report_names_an_earlier_export_that_was_clearly_better(
    gain, changes, named, command, finished, saved
):
    scored = finished.read("drafter/provenance.json")
    scored |= {"acceptance_length": gain * scored["acceptance_length"]} | changes
    (finished.home / "drafter/provenance.json").write_text(json.dumps(scored))
    (first,) = exports(finished.home)
    for _ in range(2):
        export_other_weights(saved)
    report(saved)
    place = f"the drafter in results/tiny/{exports(finished.home)[first].name}/ had"
    assert (place in (finished.home / "report.html").read_text()) == named
    command(finished.path, "clean", "--yes")
    assert (first in exports(finished.home)) == named


@pytest.mark.parametrize("by_an_earlier_release", [False, True])
def test_starts_that_stored_nothing_cost_an_interrupted_run_none_of_its_work(
    by_an_earlier_release, command, finished, saved
):
    def start(**changes):
        finished.configure(**changes)
        experiment = plan_experiment(read_config([finished.path / "config/config.yaml"]))
        experiment.save()
        return experiment

    work = [finished.cache(stage) for stage in ("prepare", "generate", "capture", "train")]
    for name in ["summary.json", "metrics.jsonl", *["stages/runs.json"] * by_an_earlier_release]:
        (finished.home / name).unlink(missing_ok=True)
    start(train={"lr": 0.123})  # it shares the text, and has no steps
    latest = start(data={"max_length": 64})
    command(finished.path, "clean", "--yes")
    assert all(folder.exists() for folder in work)
    shutil.copytree(work[1], latest.paths.folder("generate"))  # now it has text of its own
    command(finished.path, "clean", "--yes")
    assert not any(folder.exists() for folder in work)
