"""The report's plots, as SVG images inside data URLs."""

import base64
import io
from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator


def plots(metrics: list[dict[str, Any]], datasets: dict[str, Any]) -> dict[str, str]:
    """Each plot that there is data for, by its title."""
    sns.set_theme(style="whitegrid", palette="colorblind", rc={"text.parse_math": False})
    steps = pd.DataFrame(metrics).reindex(
        columns=["step", "loss", "block_size", "tokens_per_s", "val_acceptance_length"]
    )
    steps["block size"] = steps["block_size"].astype(str)
    slots = pd.DataFrame(
        {"data set": name, "slot": slot, "accepted": share}
        for name, scores in datasets.items()
        for slot, share in enumerate(scores["slot_acceptance"], 1)
    )
    validated = steps.dropna(subset="val_acceptance_length")
    lines: dict[str, tuple[pd.DataFrame, str, str, str, str | None]] = {
        "Training loss": (steps, "step", "loss", "loss", "block size"),
        "Validation acceptance length": (
            validated,
            "step",
            "val_acceptance_length",
            "tokens a check",
            None,
        ),
        "Acceptance by slot": (slots, "slot", "accepted", "share of checks", "data set"),
        "Training throughput": (steps, "step", "tokens_per_s", "tokens/s", None),
    }
    return {title: _line_plot(*line) for title, line in lines.items() if len(line[0])}


def _line_plot(data: pd.DataFrame, x: str, y: str, label: str, hue: str | None) -> str:
    figure = Figure(figsize=(5.6, 3.4), layout="constrained")
    axes = figure.subplots()
    sns.lineplot(data, x=x, y=y, hue=hue, marker="o" if len(data) <= 60 else None, ax=axes)
    axes.set_ylabel(label)
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
    if y in ("tokens_per_s", "accepted"):
        axes.set_ylim(0, data[y].max() * 1.1 or 1)
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
