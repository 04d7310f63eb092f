"""Stage report: summary.json, the tables, and two HTML pages that need no other file."""

import logging
import time
from dataclasses import asdict, replace
from typing import Any

from dflash.config import Config, flat
from dflash.drafter.recipe import choose_schedule
from dflash.drafter.spec import DrafterSpec
from dflash.engines.deployment import Deployment
from dflash.formats.config import read_spec
from dflash.formats.provenance import Provenance, clearly_better
from dflash.planning.experiment import Experiment, Point
from dflash.planning.hashes import short_hash
from dflash.planning.paths import RESULTS
from dflash.planning.privacy import closed_files, is_private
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
from dflash.reporting.card import public_names, write_card
from dflash.reporting.data import write_data
from dflash.reporting.decision import decide, edits, within_its_training
from dflash.reporting.pages import render_page, write_index
from dflash.reporting.refresh import refresh_of
from dflash.reporting.serve_file import write_serve_file
from dflash.reporting.tables import build_samples, build_tables, stage_figures, write_tables
from dflash.reporting.templates import number
from dflash.reporting.verdict import Cost, Decision
from dflash.stage import run_stage
from dflash.system.files import write_json, write_text
from dflash.training import tensorboard
from dflash.training.metrics import read_metrics

log = logging.getLogger("dflash")

FIGURES = {
    "acceptance_length",
    "acceptance_interval",
    "ngram_acceptance_length",
    "speedup",
    "speedup_interval",
    "best_speedup",
    "best_speedup_interval",
    "best_draft_length",
    "lossless",
    "slot_acceptance",
    "datasets",
    "breakdown",
    "probes",
    "engine",
}


def report(experiment: Experiment) -> ReportRecord:
    """Gather the stages' records into results/<name>/, and bring results/index.html up to date."""
    start, paths = time.perf_counter(), experiment.paths
    train, export, scores = (
        TrainRecord.read(paths),
        ExportRecord.read(paths),
        EvaluateRecord.read(paths),
    )
    config = experiment.changed(train={"steps": train.steps}).config
    bench = BenchRecord.read(paths) if config.bench.wanted else None
    records = Records(
        **vars(train.upstream), train=train, export=export, evaluate=scores, bench=bench
    )
    metrics, page = read_metrics(paths.metrics), paths.home / "report.html"
    spec, _ = read_spec(paths.drafter)
    edited = edits(export.spec, spec)
    tables, warnings = build_tables(records, metrics), advice.warnings(records, metrics, edited)

    provenance = Provenance(
        target_fingerprint=train.trained_for(export.target_fingerprint),
        trained_context=train.trained_context(spec.reach, config.data.longest),
        acceptance_length=scores.acceptance_length,
        prompts_digest=scores.prompts_digest,
    )
    refresh, better = refresh_of(records), clearly_better(provenance, paths.earlier_drafters)
    warnings = dict(advice.of_earlier_export(better, scores)) | warnings
    checked, corpus = records.validate, records.generate
    seconds = sum(record.seconds for record in records.by_stage().values())
    gpus, each = experiment.gpus * config.topology.nodes, checked.engines.tensor_parallel
    cost = Cost(gpus * seconds / 3600, each) if gpus else None

    def decided(files: dict[str, str]) -> Decision:
        given = (
            scores,
            records.served,
            spec,
            2 * export.parameters,
            not edited,
            refresh,
            cost,
            files,
        )
        return within_its_training(decide(*given), spec, provenance.trained_context, scores)

    decision, public = decided({}), decided(public_names(scores.datasets, config))
    deployment = Deployment.of(config, experiment.revision, spec, paths, checked.target, each)
    deployment = replace(deployment, home=paths.served_home, draft_length=decision.draft_length)
    command = write_serve_file(experiment, deployment, records.served)
    measured = decision.command.replace(f"{paths.home}/", f"{paths.served_home}/")
    decision = replace(decision, command=command or measured)
    write_card(paths.drafter, config, deployment, export, train.start, scores, public, corpus)
    provenance.write(paths.drafter)

    write_data(config, paths, records.prepare, records.generate)
    write_tables(paths.home / "tables", tables)
    shown = config, experiment.dtype, paths, records, tables, warnings, decision, deployment
    with closed_files(config.evaluate.show_own_prompts and is_private(experiment)):
        write_tables(paths.home / "tables", {"samples": build_samples(scores)})
        write_text(page, render_page(*shown))
    tensorboard.restart(paths.tensorboard, metrics)  # training may have been reused from the cache
    summary = {
        "version": SUMMARY_VERSION,
        "name": paths.served_home.name,
        "target": config.target.model,
        "decision": asdict(decision),
        **scores.model_dump(include=FIGURES),
        "served": records.served and records.served.model_dump(),
        "evaluation": short_hash(export.target_fingerprint, scores.prompts_digest),
        "refresh": refresh and asdict(refresh),
        "exported_step": export.step,
        "resolved": (resolved := _resolved(config, experiment.dtype, spec, train.fp8)),
        "sweep": _place_in_sweep(experiment.point, config, resolved),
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
    log.info(
        "Acceptance length %s over all prompts. Open %s.", number(scores.acceptance_length), page
    )
    events = sorted(paths.tensorboard.glob("events.*"))[-1].relative_to(paths.home)
    written = (
        "report.html",
        "summary.json",
        "data.json",
        "serve.yaml",
        "drafter/README.md",
        "drafter/provenance.json",
        "tables/*",
        str(events),
    )
    return ReportRecord(files=paths.sizes(*written))


def _resolved(config: Config, dtype: str, spec: DrafterSpec, fp8: bool) -> dict[str, Any]:
    """The resolved value of each setting that was `auto`, by dotted key."""
    known = {f"drafter.{key}": value for key, value in vars(spec).items()}
    known |= {"drafter.target_layers": spec.target_layer_ids, "dtype": dtype}
    known |= {"train.lr": choose_schedule(config).recipe.lr, "train.fp8": fp8}
    return {
        key: known[key]
        for key, value in flat(config.model_dump()).items()
        if value == "auto" and key in known
    }


def _place_in_sweep(point: Point | None, config: Config, resolved: dict[str, Any]) -> Any:
    if not point:
        return None
    settings = flat(config.model_dump()) | resolved
    values = {key: settings.get(key, given) for key, given in point.values.items()}
    return {"values": values, "automatic": [key for key in values if key in resolved]}


if __name__ == "__main__":
    run_stage(ReportRecord, report)
