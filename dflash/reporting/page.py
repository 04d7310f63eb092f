"""The report's page."""

from collections.abc import Iterator
from typing import Any

import yaml

from dflash.experiment import Experiment
from dflash.reporting.plots import plots
from dflash.reporting.templates import number, render


def render_page(
    experiment: Experiment, records: dict[str, Any], metrics: list[dict[str, Any]]
) -> str:
    return render(
        "page.html.jinja",
        config=experiment.config,
        dtype=experiment.dtype,
        records=records,
        headline=headline(records),
        warnings=list(_warnings(records)),
        plots=plots(metrics, records["evaluate"]["datasets"]),
        settings=yaml.safe_dump(
            experiment.config.model_dump(), sort_keys=False, allow_unicode=True
        ),
    )


def headline(records: dict[str, Any]) -> dict[str, str]:
    evaluation = records["evaluate"]
    figures = {
        "Acceptance length": number(evaluation["acceptance_length"]),
        "speed-up": number(evaluation["speedup"], unit="x"),
        "lossless": "yes" if evaluation["lossless"] else "no",
    }
    if not records["train"]["steps"]:
        return figures
    return figures | {
        "training tokens/s": number(records["train"]["tokens_per_s"], 0),
        "model FLOP utilisation": number(100 * records["train"]["flop_utilisation"], 1, "%"),
    }


def _warnings(records: dict[str, Any]) -> Iterator[str]:
    evaluation, train = records["evaluate"], records["train"]
    if not evaluation["lossless"]:
        yield "Some replies part from plain decoding where rounding does not explain it."
    if (evaluation["speedup"] or 1) < 1:
        yield "Decoding here is slower with this drafter than without. Train longer, on more data."
    if not train["steps"]:
        return
    if train["skipped_steps"]:
        yield f"{train['skipped_steps']} steps were not finite, and were left out. Lower train.lr."
    if train["slow"]:
        yield "For a minute or more, training ran well below the rate that warmup measured."
    if train["compile"]["cache_misses"] or train["compile"]["recompiles"]:
        yield "Ranks compiled after warmup, which costs time at every start."
