"""The pages in a browser, their warnings, the tables, and TensorBoard's events."""

import json
import shutil
from types import SimpleNamespace

import pandas as pd
import pytest
from folders import MARKUP
from playwright.sync_api import sync_playwright
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dflash.planning.records import CompileTotals, RankTimes
from dflash.reporting import advice
from dflash.reporting.data import agreement_warnings
from dflash.reporting.pages import write_index
from dflash.training import tensorboard

SIDES = {"drafter": RankTimes(ranks=1, busy_seconds=950, waiting_seconds=50)}
SOUND = {
    "validate": {"served": True},
    "export": {"step": 9},
    "train": {
        "steps": 9,
        "mode": "streaming",
        "sides": SIDES,
        "skipped_steps": 0,
        "slow": False,
        "compile": CompileTotals(),
    },
    "evaluate": {
        "engine": "builtin",
        "lossless": True,
        "best_speedup": 1.5,
        "acceptance_length": 3.0,
        "prompts": 9,
        "looping": 1,
        "acceptance_without_loops": 2.95,
    },
}


@pytest.mark.parametrize(
    ("stage", "changes", "curve", "heading"),
    [
        ("train", {}, [2.0, 3.0, 3.01], None),
        ("train", {}, [2.0, 2.8, 3.0], "Still improving"),
        ("train", {}, [3.3, 2.8, 3.0], "Overfitting"),
        (
            "train",
            {"sides": {"drafter": RankTimes(ranks=1, busy_seconds=70, waiting_seconds=30)}},
            [],
            "Starved drafters",
        ),
        ("train", {"skipped_steps": 2}, [], "Steps left out"),
        ("train", {"slow": True}, [], "Slow training"),
        ("train", {"compile": CompileTotals(recompiles=1)}, [], "Compiled after warmup"),
        ("evaluate", {"best_speedup": 0.9}, [], "Slower than plain decoding"),
        ("evaluate", {"lossless": False}, [], "Not lossless"),
        ("evaluate", {"acceptance_without_loops": 2.0}, [], "Inflated by looping replies"),
        ("evaluate", {"acceptance_without_loops": None}, [], "Inflated by looping replies"),
        ("evaluate", {"engine": "vllm", "lossless": None}, [], "Measured by vLLM alone"),
        ("validate", {"served": False}, [], "May not be servable"),
    ],
)
def test_a_warning_shows_only_where_it_applies(stage, changes, curve, heading):
    metrics = [{"step": step, "val_acceptance_length": score} for step, score in enumerate(curve)]
    fields = SOUND | {stage: SOUND[stage] | changes}
    records = SimpleNamespace(**{name: SimpleNamespace(**own) for name, own in fields.items()})
    records.bench = records.capture = records.generate = None
    vars(records.evaluate).update(probes={}, unenforced_schemas=0, unknown_training=False)
    records.prepare = SimpleNamespace(
        unread_columns={}, left_out={}, duplicates=0, dropped={}, rows_kept=9
    )
    found = advice.warnings(records, metrics)
    assert list(found) == ([heading] if heading else [])


def test_the_tables_hold_the_plots_figures_and_text_as_it_was(unbroken):
    tables = {path.stem: pd.read_parquet(path) for path in unbroken.home.glob("tables/*.parquet")}
    summary = unbroken.read("summary.json")
    assert tables["steps"]["loss"].tolist() == [line["loss"] for line in unbroken.metrics()]
    assert tables["slots"]["accepted"].tolist() == summary["slot_acceptance"]
    assert tables["datasets"].loc[0, ["low", "high"]].tolist() == summary["acceptance_interval"]
    assert tables["draft_lengths"]["acceptance_length"].max() == pytest.approx(
        summary["acceptance_length"]
    )
    assert tables["samples"]["prompt"][0] == MARKUP and len(tables["stages"]) == 8


def test_tensorboard_follows_a_run_and_a_resume(tmp_path):
    def shown():
        return [(event.step, event.value) for event in events.Reload().Scalars("loss")]

    tensorboard.restart(tmp_path, [{"step": 1, "loss": 4.0, "seconds": 0.5}])
    events = EventAccumulator(str(tmp_path))
    assert shown() == [(1, 4.0)]
    for step in (2, 3):
        tensorboard.append(tmp_path, {"step": step, "loss": 3.0, "val_acceptance_length": None})
    assert shown() == [(1, 4.0), (2, 3.0), (3, 3.0)]
    tensorboard.restart(tmp_path, [{"step": 1, "loss": 4.0, "seconds": 0.5}])
    tensorboard.append(tmp_path, {"step": 2, "loss": 2.0})
    assert shown() == [(1, 4.0), (2, 2.0)]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_pages_fetch_nothing_fit_a_phone_and_keep_markup_as_text(finished):
    results, summary = finished.home.parent, finished.read("summary.json")
    for name in ("other", "broken"):
        shutil.copytree(finished.home, results / name)
    summary["config"]["data"]["openers"] = [MARKUP]
    (results / "other/summary.json").write_text(json.dumps(summary))
    (results / "broken/summary.json").write_text("{")
    write_index(results)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for path, images in [(finished.home / "report.html", 5), (results / "index.html", 4)]:
            # Without the page's own policy, which would hide a mistake.
            page = browser.new_page(viewport={"width": 375, "height": 700}, bypass_csp=True)
            fetched = []
            page.on("request", lambda request, fetched=fetched: fetched.append(request.url))
            page.goto(path.as_uri())
            assert [url for url in fetched if not url.startswith("data:")] == [path.as_uri()]
            assert MARKUP in page.inner_text("body") and page.title() != "ran"
            assert page.locator("script").count() == 0
            drawn = page.evaluate("[...document.images].map(image => image.naturalWidth > 0)")
            assert drawn == [True] * images
            assert page.evaluate("document.documentElement.scrollWidth") == 375
        differing = page.locator("table").last.locator("tr")
        assert differing.all_inner_texts()[0].split() == ["Setting", "other", "tiny"]
        assert differing.count() == 2
        browser.close()


def test_the_report_names_the_precision_that_training_took(finished):
    assert finished.read("summary.json")["resolved"]["train.fp8"] is False
    record = finished.record("train") | {"fp8": True}
    (finished.cache("train") / "record.json").write_text(json.dumps(record))
    finished.run("-R", "report")
    assert finished.read("summary.json")["resolved"]["train.fp8"] is True
    assert "recipe in FP8." in (finished.home / "report.html").read_text()


def test_an_export_whose_layer_ids_were_shifted_raises_the_alarm(finished):
    config = finished.read("drafter/config.json")
    config["dflash_config"]["target_layer_ids"] = [2, 3, 4]
    (finished.home / "drafter/config.json").write_text(json.dumps(config))
    assert finished.rules() == {"report"}
    summary = finished.read("summary.json")
    assert "is [2, 3, 4], and was [1, 2, 3]" in summary["warnings"][advice.WRONG_EXPORT]
    assert summary["decision"]["deploy"] is False
    assert 'class="warning alarm"' in (finished.home / "report.html").read_text()


@pytest.mark.parametrize(
    ("agreement", "headings"),
    [
        (None, []),
        (0.98, []),
        (0.84, ["Perhaps not the target's text"]),  # as SmolLM2-135M scores 360M's replies
        (0.71, ["Not the target's text"]),
    ],
)
def test_a_related_models_text_is_warned_of(agreement, headings):
    assert list(dict(agreement_warnings(agreement))) == headings
