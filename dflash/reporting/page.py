"""An experiment's report."""

from typing import Any

import yaml

from dflash.experiment import Experiment
from dflash.reporting.card import serve_commands
from dflash.reporting.plots import line_plot
from dflash.reporting.tables import Tables
from dflash.reporting.templates import render
from dflash.system.files import folder_bytes


def render_page(
    experiment: Experiment, records: dict[str, Any], tables: Tables, warnings: dict[str, str]
) -> str:
    steps, config = tables["steps"], experiment.config
    return render(
        "page.html.jinja",
        config=config,
        dtype=experiment.dtype,
        records=records,
        warnings=warnings,
        plots={
            "slots": line_plot(tables["slots"], "slot", "accepted", "dataset"),
            "lengths": line_plot(tables["draft_lengths"], "drafts", "speedup"),
            "validation": line_plot(steps, "step", "val_acceptance_length"),
            "loss": line_plot(steps, "step", "loss", "block_size"),
            "throughput": line_plot(steps, "step", "tokens_per_s"),
        },
        caches={
            stage: (name, folder_bytes(experiment.folder(stage)))
            for stage, name in experiment.caches.items()
        },
        settings=yaml.safe_dump(config.model_dump(), sort_keys=False, allow_unicode=True),
        commands=serve_commands(experiment),
    )
