"""Stage report: summary.json, the tables, and two HTML pages that need no other file."""

import logging
import time
from typing import Any

from dflash.planning.experiment import Experiment
from dflash.reporting import advice
from dflash.reporting.pages import render_page, write_index
from dflash.reporting.tables import build_tables, write_tables
from dflash.reporting.templates import number
from dflash.stage import run_stage
from dflash.system.files import write_json, write_text
from dflash.training import tensorboard
from dflash.training.metrics import read_metrics

log = logging.getLogger("dflash")

SUMMARY_VERSION = 1
FIGURES = (
    "acceptance_length",
    "acceptance_interval",
    "speedup",
    "speedup_interval",
    "lossless",
    "slot_acceptance",
    "datasets",
)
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
    """Gather the stages' records into results/<name>/, and bring results/index.html up to date."""
    start, home = time.perf_counter(), experiment.home
    records = dict(experiment.record("train")["upstream"])
    records |= {stage: experiment.record(stage) for stage in ("train", "export", "evaluate")}
    metrics = read_metrics(experiment.folder("train") / "metrics.jsonl")
    tables, warnings = build_tables(records, metrics), advice.warnings(records, metrics)
    write_tables(home / "tables", tables)
    write_text(home / "report.html", render_page(experiment, records, tables, warnings))
    tensorboard.restart(experiment.board, metrics)  # training may have been reused from the cache
    records["report"] = {"seconds": time.perf_counter() - start}
    summary = {
        "version": SUMMARY_VERSION,
        "name": experiment.config.name,
        "target": experiment.config.target.model,
        **{key: records["evaluate"][key] for key in FIGURES},
        "warnings": warnings,
        "stages": {
            stage: {key: record[key] for key in STAGE_FIGURES if key in record}
            for stage, record in records.items()
        },
        "config": experiment.config.model_dump(),
        "caches": experiment.caches,
    }
    write_json(home / "summary.json", summary)
    write_index(experiment.results)
    for heading, text in warnings.items():
        log.warning("%s: %s", heading, text)
    length, speedup = (number(summary[key]) for key in ("acceptance_length", "speedup"))
    log.info("Acceptance length %s, speed-up %s. Open %s.", length, speedup, home / "report.html")
    return {}


if __name__ == "__main__":
    run_stage("report", report)
