"""The figures, the verdict and the plot of contest.py, from the steps that it has stored."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from peer_pipeline import HOME, load

from dflash.planning.served import PLAIN
from dflash.system.files import read_json

THEIRS = "speculators-"  # how the names of the peer's arms begin
CHARGES = {"text": "generate", "capture": "capture", "train": "train"}  # and our stage for each
VIEWS = {"all": "acceptance_length", "GSM8K": "gsm8k_test"}  # only the second is like the text


def entries() -> dict[str, list[dict[str, Any]]]:
    """Each arm's finished budgets, from the smallest."""
    found = sorted(map(read_json, HOME.glob("entries/*.json")), key=lambda one: one["share"])
    return {arm: [e for e in found if e["arm"] == arm] for arm in sorted({e["arm"] for e in found})}


def results() -> Iterator[dict[str, Any]]:
    for arm, own in entries().items():
        plain, timed = load(f"timed/{PLAIN}"), load(f"timed/{arm}")
        for entry in own:
            line = {key: entry[key] for key in entry if key not in ("acceptance", "drafter")}
            line["seconds"] = sum(entry[charge] for charge in CHARGES)
            if not (plain and timed and "acceptance" in entry):
                yield line
                continue
            for temperature, lengths in entry["acceptance"].items():
                for n, tests in itertools.product(timed[temperature], VIEWS):
                    times, alone = _median(timed[temperature][n]), _median(plain[temperature][n])
                    length = lengths[VIEWS[tests]]
                    token = times["prefill_ms"] + times["step_ms"] / length
                    served = {"temperature": float(temperature), "load": int(n), "tests": tests}
                    served |= {"acceptance_length": length, **times}
                    yield line | served | {"speedup": sum(alone.values()) / token}


def _median(turns: list[dict[str, float]]) -> dict[str, float]:
    return pd.DataFrame(turns).median().to_dict()


def verdict(ours: pd.DataFrame, theirs: pd.DataFrame) -> dict[str, Any]:
    """Our curve is interpolated on a log scale, is flat beyond its end, and is never extended."""
    ours = ours.sort_values("seconds")
    ours = ours[ours.speedup >= ours.speedup.cummax()]
    logs, largest = np.log(ours.seconds), theirs[theirs.share == theirs.share.max()]
    best = largest.loc[largest.speedup.idxmax()]
    seconds = np.exp(np.interp(best.speedup, ours.speedup, logs, right=np.nan))
    leads = np.interp(np.log(theirs.seconds), logs, ours.speedup, left=np.nan) / theirs.speedup
    return {
        "peer_best": best.arm,
        "peer_speedup": best.speedup,
        "peer_seconds": best.seconds,
        "peer_span": best.seconds / theirs[theirs.arm == best.arm].seconds.min(),
        "our_seconds": seconds,  # at most, if our smallest budget is ahead already
        "times_sooner": best.seconds / seconds,
        "least_lead": leads.min(skipna=False),
        "ahead_at_every_budget": bool((leads > 1).all()),
    }


def show(line: dict[str, Any]) -> None:
    print(pd.Series(line).to_json(double_precision=4), flush=True)


def report() -> None:
    for path in sorted(HOME.glob("start-ups/*.json")):
        show({"start_up": path.stem} | read_json(path))
    for line in (lines := list(results())):
        show(line)
    if (table := pd.DataFrame([line for line in lines if "speedup" in line])).empty:
        return
    for case, own in table.groupby(by := ["tests", "temperature", "load"]):
        theirs = own[own.arm.str.startswith(THEIRS)]
        for arm, ours in own.drop(theirs.index).groupby("arm") if len(theirs) else []:
            show({"verdict": arm} | dict(zip(by, case, strict=True)) | verdict(ours, theirs))
    sns.set_theme(style="whitegrid", palette="colorblind")
    axes = {"x": "seconds", "y": "speedup", "hue": "arm", "style": "load"}
    axes |= {"col": "temperature", "row": "tests"}
    looks = {"kind": "line", "marker": "o", "height": 3.2, "facet_kws": {"sharey": "row"}}
    grid = sns.relplot(table, **looks, **axes).set(xscale="log")
    grid.set_axis_labels("GPU seconds", "served speed-up")
    grid.set_titles("{row_name} prompts, temperature {col_name}")
    grid.savefig(HOME / "contest.svg", metadata={"Date": None})
