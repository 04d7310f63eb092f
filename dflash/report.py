"""Stage report: summary.json, the tables, and two HTML pages that need no other file."""

import logging
import time
from dataclasses import asdict, replace

from dflash.formats.config import read_spec
from dflash.planning.experiment import Experiment
from dflash.planning.paths import RESULTS
from dflash.planning.records import (
    SUMMARY_VERSION,
    BenchRecord,
    EvaluateRecord,
    ExportRecord,
    Records,
    ReportRecord,
    TrainRecord,
)
from dflash.reporting import advice
from dflash.reporting.card import serve_commands, write_card
from dflash.reporting.data import write_data
from dflash.reporting.decision import decide, edits
from dflash.reporting.pages import render_page, write_index
from dflash.reporting.tables import build_tables, stage_figures, write_tables
from dflash.reporting.templates import number
from dflash.serving.interface import Deployment
from dflash.stage import run_stage
from dflash.system.files import write_json, write_text
from dflash.training import tensorboard
from dflash.training.metrics import read_metrics

log = logging.getLogger("dflash")

FIGURES = {
    "acceptance_length",
    "acceptance_interval",
    "speedup",
    "speedup_interval",
    "best_speedup",
    "best_speedup_interval",
    "best_draft_length",
    "lossless",
    "slot_acceptance",
    "datasets",
}


def report(experiment: Experiment) -> ReportRecord:
    """Gather the stages' records into results/<name>/, and bring results/index.html up to date."""
    start, paths = time.perf_counter(), experiment.paths
    train, export, scores = (
        TrainRecord.read(paths),
        ExportRecord.read(paths),
        EvaluateRecord.read(paths),
    )
    config = experiment.with_steps(train.steps).config
    bench = BenchRecord.read(paths) if config.bench.wanted else None
    records = Records(
        **vars(train.upstream), train=train, export=export, evaluate=scores, bench=bench
    )
    metrics, page = read_metrics(paths.metrics), paths.home / "report.html"
    spec, _ = read_spec(paths.drafter)
    edited = edits(export.spec, spec)
    tables, warnings = build_tables(records, metrics), advice.warnings(records, metrics, edited)

    decision = decide(scores, records.served, spec, 2 * export.parameters, not edited)
    deployment = Deployment.of(config, experiment.revision, spec, paths)
    deployment = replace(deployment, draft_length=decision.draft_length)
    write_card(config, spec, deployment, export.gguf_note, decision)
    commands = serve_commands(deployment, has_gguf=not export.gguf_note)

    write_data(config, paths, records.prepare, records.generate)
    write_tables(paths.home / "tables", tables)
    write_text(
        page,
        render_page(config, experiment.dtype, paths, records, tables, warnings, decision, commands),
    )
    tensorboard.restart(paths.tensorboard, metrics)  # training may have been reused from the cache
    summary = {
        "version": SUMMARY_VERSION,
        "name": config.name,
        "target": config.target.model,
        "decision": asdict(decision),
        **scores.model_dump(include=FIGURES),
        "served": records.served and records.served.model_dump(),
        "warnings": warnings,
        "stages": stage_figures(records) | {"report": {"seconds": time.perf_counter() - start}},
        "config": config.model_dump(),
        "caches": paths.caches,
    }
    write_json(paths.home / "summary.json", summary)
    write_index(RESULTS)
    for heading, text in warnings.items():
        log.warning("%s: %s", heading, text)
    log.info("%s. %s", decision.headline, decision.reasons[0])
    log.info("Acceptance length %s. Open %s.", number(scores.acceptance_length), page)
    events = sorted(paths.tensorboard.glob("events.*"))[-1].relative_to(paths.home)
    written = (
        "report.html",
        "summary.json",
        "data.json",
        "drafter/README.md",
        "tables/*",
        str(events),
    )
    return ReportRecord(files=paths.sizes(*written))


if __name__ == "__main__":
    run_stage(ReportRecord, report)
