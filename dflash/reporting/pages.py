"""The two HTML pages: an experiment's report, and results/index.html with all of them."""

import json
import logging
from collections import defaultdict
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import yaml

from dflash.catalog.engines import BUILTIN, ENGINES
from dflash.catalog.heads import HEADS
from dflash.config import Config, flat
from dflash.engines.deployment import Deployment
from dflash.errors import UserError, check_version
from dflash.formats.provenance import Provenance
from dflash.planning import migrate
from dflash.planning.paths import Paths
from dflash.planning.records import SUMMARY_VERSION, Records
from dflash.reporting.advice import ALARMS
from dflash.reporting.card import serve_commands, serving_notes
from dflash.reporting.data import data_figures
from dflash.reporting.plots import line_plot, speedup_by_load, sweep_plot, throughput_by_latency
from dflash.reporting.sweeps import read_sweeps, shown
from dflash.reporting.tables import Tables, stage_figures
from dflash.reporting.templates import render
from dflash.reporting.verdict import Decision, comparison_table, title
from dflash.sources import HELD_OUT
from dflash.system.files import folder_bytes, read_json, write_text
from dflash.system.secrets import hide

log = logging.getLogger(__name__)


def render_page(
    config: Config,
    dtype: str,
    paths: Paths,
    records: Records,
    tables: Tables,
    warnings: dict[str, str],
    decision: Decision,
    deployment: Deployment,
) -> str:
    steps, spec = tables["steps"], records.export.spec
    assert spec
    leading = tables["served"][tables["served"]["chosen"]].assign(settings="this drafter")
    leading = pd.concat([leading, tables["baselines"]])
    return render(
        "page.html.jinja",
        config=config,
        dtype=dtype,
        kind=HEADS[config.drafter.architecture].title,
        held_out=HELD_OUT,
        engines=ENGINES,
        builtin=BUILTIN,
        previous=Provenance.read(paths.home / records.export.moved_to),
        records=records,
        data=data_figures(config, records.prepare, records.generate),
        stages=stage_figures(records),
        warnings=warnings,
        alarms=ALARMS,
        decision=decision,
        title=title,
        slices=comparison_table(records.served) if records.served else {},
        home=paths.served_home,
        index="../" * (1 + (paths.home != paths.served_home)) + "index.html",
        plots={
            "load": speedup_by_load(leading),
            "latency": throughput_by_latency(leading),
            "slots": line_plot(tables["slots"], "slot", "accepted", "dataset"),
            "lengths": line_plot(tables["draft_lengths"], "drafts", "speedup"),
            "validation": line_plot(steps, "step", "val_acceptance_length"),
            "loss": line_plot(steps, "step", "loss", "block_size"),
            "throughput": line_plot(steps, "step", "tokens_per_s"),
        },
        caches={
            stage: (name, folder_bytes(paths.folder(stage))) for stage, name in paths.caches.items()
        },
        settings=yaml.safe_dump(config.model_dump(), sort_keys=False, allow_unicode=True),
        commands=serve_commands(deployment, spec, not records.export.gguf_note),
        notes=serving_notes(deployment, records.export),
    )


def write_index(results: Path) -> None:
    summaries, curves = {}, []
    for path in sorted(results.glob("*/summary.json")):
        try:
            summary = migrate.summary(read_json(path))
            steps = pd.read_parquet(path.parent / "tables/steps.parquet")
            check_version(path, summary["version"], SUMMARY_VERSION)
            summary["settings"] = _shown_settings(summary)
        except (OSError, ValueError, LookupError, TypeError, pa.ArrowException) as error:
            log.warning(
                "%s is left out of the index (%s). Run its report again.", path.parent, error
            )
            continue
        except UserError as error:
            log.warning("%s It is left out of the index.", error)
            continue
        summaries[path.parent.name] = summary
        curves += [steps.assign(experiment=path.parent.name)] if len(steps) else []
    plots = {}
    if curves:
        steps = pd.concat(curves, ignore_index=True)
        plots = {
            "Validation acceptance length": line_plot(
                steps, "step", "val_acceptance_length", "experiment"
            ),
            "The same, by time": line_plot(steps, "seconds", "val_acceptance_length", "experiment"),
            "Training loss": line_plot(steps, "step", "loss", "experiment"),
            "Training throughput": line_plot(steps, "step", "tokens_per_s", "experiment"),
        }
    differing = _differing([summary["settings"] for summary in summaries.values()])
    alike = defaultdict(list)
    for name, summary in summaries.items():
        alike[summary["evaluation"]].append(name)
    sweeps = {name: (one, sweep_plot(one)) for name, one in read_sweeps(results).items()}
    page = render(
        "index.html.jinja",
        summaries=summaries,
        alike=alike,
        sweeps=sweeps,
        shown=shown,
        differing=differing,
        plots=plots,
    )
    write_text(results / "index.html", page)


def _shown_settings(summary: dict[str, Any]) -> dict[str, str]:
    """An experiment's settings as text for a page, with each `auto` shown as its value."""
    return {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for key, value in (flat(hide(summary["config"])) | summary["resolved"]).items()
    }


def _differing(settings: list[dict[str, str]]) -> dict[str, list[str]]:
    """Each setting that differs between the experiments, with each one's value."""
    keys = dict.fromkeys(key for one in settings for key in one if key != "name")
    values = {key: [one.get(key, "") for one in settings] for key in keys}
    return {key: found for key, found in values.items() if len(set(found)) > 1}
