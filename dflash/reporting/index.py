"""results/index.html: all experiments side by side."""

import json
import logging
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from dflash.reporting.plots import line_plot
from dflash.reporting.templates import render
from dflash.system.files import read_json, write_text

log = logging.getLogger(__name__)


def write_index(results: Path) -> None:
    summaries, curves = {}, []
    for path in sorted(results.glob("*/summary.json")):
        try:
            summary, steps = read_json(path), pd.read_parquet(path.parent / "tables/steps.parquet")
            summary["settings"] = _flat(summary["config"])
        except (OSError, ValueError, LookupError, TypeError, pa.ArrowException) as error:
            log.warning(
                "%s is left out of the index (%s). Run its report again.", path.parent, error
            )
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
    page = render("index.html.jinja", summaries=summaries, differing=differing, plots=plots)
    write_text(results / "index.html", page)


def _flat(config: dict[str, Any]) -> dict[str, str]:
    flat = {}
    for name, section in config.items():
        pairs = section.items() if isinstance(section, dict) else [("", section)]
        for key, value in pairs:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            flat[f"{name}.{key}".rstrip(".")] = text
    return flat


def _differing(settings: list[dict[str, str]]) -> dict[str, list[str]]:
    """Each setting that is not the same in all, with each experiment's value."""
    keys = dict.fromkeys(key for one in settings for key in one if key != "name")
    values = {key: [one.get(key, "") for one in settings] for key in keys}
    return {key: found for key, found in values.items() if len(set(found)) > 1}
