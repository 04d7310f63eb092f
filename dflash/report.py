"""Stage report: summary.json, the tables, and two HTML pages that need no other file."""

import logging
import time

from dflash.planning.experiment import Experiment
from dflash.planning.paths import RESULTS
from dflash.planning.records import EvaluateRecord, ExportRecord, Records, ReportRecord, TrainRecord
from dflash.reporting import advice
from dflash.reporting.pages import render_page, write_index
from dflash.reporting.tables import build_tables, stage_figures, write_tables
from dflash.reporting.templates import number
from dflash.stage import run_stage
from dflash.system.files import write_json, write_text
from dflash.training import tensorboard
from dflash.training.metrics import read_metrics

log = logging.getLogger("dflash")

SUMMARY_VERSION = 1


FIGURES = {
    "acceptance_length",
    "acceptance_interval",
    "speedup",
    "speedup_interval",
    "lossless",
    "slot_acceptance",
    "datasets",
}


def report(experiment: Experiment) -> ReportRecord:
    """Gather the stages' records into results/<name>/, and bring results/index.html up to date."""
    start, config, paths = time.perf_counter(), experiment.config, experiment.paths
    train, scores = TrainRecord.read(paths), EvaluateRecord.read(paths)
    records = Records(
        **vars(train.upstream), train=train, export=ExportRecord.read(paths), evaluate=scores
    )
    metrics, page = read_metrics(paths.metrics), paths.home / "report.html"
    tables, warnings = build_tables(records, metrics), advice.warnings(records, metrics)
    write_tables(paths.home / "tables", tables)
    write_text(page, render_page(config, experiment.dtype, paths, records, tables, warnings))
    tensorboard.restart(paths.tensorboard, metrics)  # training may have been reused from the cache
    summary = {
        "version": SUMMARY_VERSION,
        "name": config.name,
        "target": config.target.model,
        **scores.model_dump(include=FIGURES),
        "warnings": warnings,
        "stages": stage_figures(records) | {"report": {"seconds": time.perf_counter() - start}},
        "config": config.model_dump(),
        "caches": paths.caches,
    }
    write_json(paths.home / "summary.json", summary)
    write_index(RESULTS)
    for heading, text in warnings.items():
        log.warning("%s: %s", heading, text)
    length, speedup = number(scores.acceptance_length), number(scores.speedup)
    log.info("Acceptance length %s, speed-up %s. Open %s.", length, speedup, page)
    return ReportRecord()


if __name__ == "__main__":
    run_stage(ReportRecord, report)
