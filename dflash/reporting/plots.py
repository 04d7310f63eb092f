"""The pages' plots, as SVG images inside data URLs."""

import base64
import io
import warnings

import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

LABELS = {
    "val_acceptance_length": "tokens a check",
    "tokens_per_s": "tokens/s",
    "accepted": "share of checks",
    "speedup": "estimated speed-up",
    "drafts": "drafts a check",
    "seconds": "seconds of training",
    "block_size": "block size",
    "dataset": "data set",
}
FROM_ZERO = ("tokens_per_s", "accepted")


def line_plot(data: pd.DataFrame, x: str, y: str, hue: str | None = None) -> str | None:
    """None if there is nothing to show."""
    if (data := data.dropna(subset=[x, y])).empty:
        return None
    sns.set_theme(style="whitegrid", palette="colorblind", rc={"text.parse_math": False})
    figure = Figure(figsize=(5.6, 3.4), layout="constrained")
    axes = figure.subplots()
    marker = "o" if data[x].nunique() <= 60 else None
    labels = data[hue].astype(str).str[:40].rename(LABELS.get(hue, hue)) if hue else None
    sns.lineplot(data, x=x, y=y, hue=labels, marker=marker, errorbar=None, ax=axes)
    axes.set(xlabel=LABELS.get(x, x), ylabel=LABELS.get(y, y))
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
    if y in FROM_ZERO:
        axes.set_ylim(0, data[y].max() * 1.1 or 1)
    image = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # of glyphs that the font lacks
        figure.savefig(image, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
