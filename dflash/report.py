"""Stage report: summary.json, and one HTML page that needs no other file."""

import logging
import time
from typing import Any

from dflash.experiment import Experiment
from dflash.reporting.page import headline, render_page
from dflash.runtime.files import write_json, write_text
from dflash.runtime.stage import run_stage
from dflash.training.metrics import read_metrics

log = logging.getLogger("dflash")

SUMMARY_VERSION = 1
FIGURES = ("acceptance_length", "speedup", "lossless", "slot_acceptance", "datasets")
STAGE_FIGURES = (
    "seconds",
    "tokens_per_s",
    "flop_utilisation",
    "mode",
    "topology",
    "sides",
    "compile",
    "restarts",
)


def report(experiment: Experiment) -> dict[str, Any]:
    """Gather the stages' records into results/<name>/."""
    start = time.perf_counter()
    records = dict(experiment.record("train")["upstream"])
    records |= {stage: experiment.record(stage) for stage in ("train", "export", "evaluate")}
    metrics = read_metrics(experiment.folder("train") / "metrics.jsonl")
    write_text(experiment.home / "report.html", render_page(experiment, records, metrics))
    records["report"] = {"seconds": time.perf_counter() - start}
    summary = {
        "version": SUMMARY_VERSION,
        "name": experiment.config.name,
        "target": experiment.config.target.model,
        **{key: records["evaluate"][key] for key in FIGURES},
        "stages": {
            stage: {key: record[key] for key in STAGE_FIGURES if key in record}
            for stage, record in records.items()
        },
    }
    write_json(experiment.home / "summary.json", summary)
    figures = ", ".join(f"{label} {value}" for label, value in headline(records).items())
    log.info("%s. Open %s.", figures, experiment.home / "report.html")
    return {}


if __name__ == "__main__":
    run_stage("report", report)
