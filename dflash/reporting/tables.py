"""The tables behind the report. They are stored as Parquet, where text can only be text."""

from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from dflash.planning.records import DraftLength, EvaluateRecord, Records
from dflash.planning.served import ServedRun
from dflash.system.files import atomic

VERSION = 1
STEPS = [
    "step",
    "seconds",
    "loss",
    "gradient_norm",
    "lr",
    "block_size",
    "tokens_per_s",
    "val_acceptance_length",
]
DATASETS = ["dataset", "prompts", "acceptance_length", "low", "high", "speedup", "looping"]

SERVED = [
    "concurrency",
    "draft_length",
    "tokens_per_s",
    "plain_tokens_per_s",
    "speedup",
    "low",
    "high",
    "ms_per_token",
    "plain_ms_per_token",
    "acceptance_length",
    "settings",
]
STAGE_FIGURES = {
    "seconds",
    "tokens_per_s",
    "flop_utilisation",
    "mode",
    "topology",
    "engine",
    "sides",
    "compile",
    "restarts",
}

Tables = dict[str, pd.DataFrame]


def build_tables(records: Records, metrics: list[dict[str, Any]]) -> Tables:
    evaluation = records.evaluate
    datasets = [
        dict(scores) | {"dataset": name, "low": low, "high": high}
        for name, scores in evaluation.datasets.items()
        for low, high in [scores.acceptance_interval or (None, None)]
    ]
    slots = [
        (name, slot, share)
        for name, scores in evaluation.datasets.items()
        for slot, share in enumerate(scores.slot_acceptance, 1)
    ]
    stages = [{"stage": stage} | figures for stage, figures in stage_figures(records).items()]
    served = records.served
    ours = _served(served.runs if served else [])
    ours["chosen"] = ours["settings"] == (served.chosen.name if served else "")
    others = _served([run for one in (served.baselines if served else []) for run in one.runs])
    lengths = [dict(length) for length in evaluation.draft_lengths]
    return {
        "steps": pd.DataFrame(metrics, columns=STEPS),
        "datasets": pd.DataFrame(datasets, columns=DATASETS),
        "slots": pd.DataFrame(slots, columns=["dataset", "slot", "accepted"]),
        "draft_lengths": pd.DataFrame(lengths, columns=list(DraftLength.model_fields)),
        "served": ours,
        "baselines": others,
        "stages": pd.DataFrame(stages, columns=["stage", "seconds", "tokens_per_s"]),
    }


def _served(runs: list[ServedRun]) -> pd.DataFrame:
    rows = [
        dict(run) | {"low": low, "high": high}
        for run in runs
        for low, high in [run.speedup_interval or (None, None)]
    ]
    return pd.DataFrame(rows, columns=SERVED)


def build_samples(evaluation: EvaluateRecord) -> pd.DataFrame:
    """The table of sample replies, a row for each block. It is the one table that holds text."""
    blocks = [
        (number, sample.dataset, sample.prompt, block.text, block.tokens)
        for number, sample in enumerate(evaluation.samples)
        for block in sample.blocks
    ]
    return pd.DataFrame(blocks, columns=["sample", "dataset", "prompt", "text", "tokens"])


def stage_figures(records: Records) -> dict[str, dict[str, Any]]:
    """The figures that each stage's record has, by stage."""
    return {
        stage: record.model_dump(include=STAGE_FIGURES, exclude_unset=True)
        for stage, record in records.by_stage().items()
    }


def write_tables(folder: Path, tables: Tables) -> None:
    for name, frame in tables.items():
        table = pa.Table.from_pandas(frame, preserve_index=False)
        with atomic(folder / f"{name}.parquet") as partial:
            pq.write_table(table.replace_schema_metadata({"version": str(VERSION)}), partial)
