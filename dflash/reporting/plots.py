"""The pages' plots, as SVG images inside data URLs."""

import base64
import io
import warnings
from typing import Any, cast

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dflash.reporting.sweeps import SweepResult, shown

LABELS = {
    "val_acceptance_length": "tokens a verify step",
    "tokens_per_s": "tokens/s",
    "accepted": "share of verify steps",
    "speedup": "estimated speed-up",
    "drafts": "draft length",
    "seconds": "seconds of training",
    "block_size": "block size",
    "dataset": "data set",
}


FROM_ZERO = ("tokens_per_s", "accepted")


def line_plot(data: pd.DataFrame, x: str, y: str, hue: str | None = None) -> str | None:
    """Plot `y` against `x` as a data URL. None if there is nothing to show."""
    if (data := data.dropna(subset=[x, y])).empty:
        return None
    axes, marker = _axes(), "o" if data[x].nunique() <= 60 else None
    labels = data[hue].astype(str).str[:40].rename(LABELS.get(hue, hue)) if hue else None
    sns.lineplot(data, x=x, y=y, hue=labels, marker=marker, errorbar=None, ax=axes)
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
    if y in FROM_ZERO:
        axes.set_ylim(0, data[y].max() * 1.1 or 1)
    return _image(axes, LABELS.get(x, x), LABELS.get(y, y))


def speedup_by_load(served: pd.DataFrame) -> str | None:
    if (served := served.dropna(subset="speedup")).empty:
        return None
    axes = _axes()
    for name, runs in served.groupby("settings", sort=False):
        axes.plot(runs["concurrency"], runs["speedup"], "o-", label=name)
        axes.fill_between(
            runs["concurrency"], *runs[["low", "high"]].astype(float).T.values, alpha=0.15
        )
    axes.set_xscale("log", base=2)
    loads = served["concurrency"].unique()
    axes.set_xticks(loads, map(str, loads))
    axes.legend()
    return _image(axes, "requests in flight", "speed-up over plain decoding")


def throughput_by_latency(served: pd.DataFrame) -> str | None:
    """Plot throughput against latency, a point per concurrency. Up and to the left is better."""
    if served.empty:
        return None
    axes = _axes()
    for name, runs in served.groupby("settings", sort=False):
        axes.plot(runs["ms_per_token"], runs["tokens_per_s"], "o-", label=name)
    axes.set_xlim(left=0)
    axes.set_ylim(bottom=0)
    axes.legend()
    return _image(axes, "ms for each token of a request", "tokens/s of the server")


def sweep_plot(sweep: SweepResult) -> str:
    """Plot a sweep's scores against its first key, a line for each combination of the others."""
    first, *others = sweep.points[0].values
    is_numeric = all(isinstance(point.values[first], int | float) for point in sweep.points)
    points = (
        sorted(sweep.points, key=lambda p: cast(float, p.values[first]))
        if is_numeric
        else sweep.points
    )
    x, y = [shown(point, first)[:30] for point in points], [point.score for point in points]
    hue = [", ".join(f"{key}: {shown(point, key)}" for key in others)[:40] for point in points]
    axes = _axes()
    sns.pointplot(x=x, y=y, hue=hue if others else None, errorbar=None, ax=axes)
    return _image(axes, first, sweep.measure)


def _axes() -> Axes:
    sns.set_theme(style="whitegrid", palette="colorblind", rc={"text.parse_math": False})
    return Figure(figsize=(5.6, 3.4), layout="constrained").subplots()


def _image(axes: Any, x_label: str, y_label: str) -> str:
    axes.set(xlabel=x_label, ylabel=y_label)
    image = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # of glyphs that the font lacks
        axes.figure.savefig(image, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
