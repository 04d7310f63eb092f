"""The tables behind the report. They are stored as Parquet, where text can only be text."""

from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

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

Tables = dict[str, pd.DataFrame]


def build_tables(records: dict[str, Any], metrics: list[dict[str, Any]]) -> Tables:
    evaluation = records["evaluate"]
    scores = evaluation["datasets"].items()
    datasets = [
        one | {"dataset": name, "low": low, "high": high}
        for name, one in scores
        for low, high in [one["acceptance_interval"] or (None, None)]
    ]
    slots = [
        (name, slot, share)
        for name, one in scores
        for slot, share in enumerate(one["slot_acceptance"], 1)
    ]
    blocks = [
        (number, sample["dataset"], sample["prompt"], block["text"], block["tokens"])
        for number, sample in enumerate(evaluation["samples"])
        for block in sample["blocks"]
    ]
    stages = [(name, one["seconds"], one.get("tokens_per_s")) for name, one in records.items()]
    lengths = ["drafts", "acceptance_length", "check_ms", "speedup"]
    return {
        "steps": pd.DataFrame(metrics, columns=STEPS),
        "datasets": pd.DataFrame(datasets, columns=DATASETS),
        "slots": pd.DataFrame(slots, columns=["dataset", "slot", "accepted"]),
        "draft_lengths": pd.DataFrame(evaluation["draft_lengths"], columns=lengths),
        "samples": pd.DataFrame(blocks, columns=["sample", "dataset", "prompt", "text", "tokens"]),
        "stages": pd.DataFrame(stages, columns=["stage", "seconds", "tokens_per_s"]),
    }


def write_tables(folder: Path, tables: Tables) -> None:
    for name, frame in tables.items():
        table = pa.Table.from_pandas(frame, preserve_index=False)
        with atomic(folder / f"{name}.parquet") as partial:
            pq.write_table(table.replace_schema_metadata({"version": str(VERSION)}), partial)
