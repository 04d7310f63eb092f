"""Time the prepare stage and take its peak memory, at a number of rows and at ten times as many.

Each row is a made-up conversation of two exchanges or, with --log, a line of that file, such as
traffic.py writes. Then 1% more are appended. Run it from the project's folder. Prints one line of
JSON for each size.

    python benchmarks/prepare.py SCRATCH_FOLDER [--rows 100000] [--form jsonl|json|parquet]
    python benchmarks/prepare.py SCRATCH_FOLDER --rows 10000 --log rag.jsonl [--held-out 256]
"""

import argparse
import itertools
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq


def example(number: int) -> dict:
    texts = [
        f"A shop has {number} pens and sells {number % 97}. How many are left?",
        f"There are {number - number % 97} pens left.",
        "And if it buys 12 more?",
        f"Then it has {number - number % 97 + 12}.",
    ]
    roles = ["user", "assistant"] * 2
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=True)]}


def write(path: Path, count: int) -> None:
    if path.suffix == ".parquet":
        with pq.ParquetWriter(path, pa.Table.from_pylist([example(0)]).schema) as writer:
            for first in range(0, count, 10_000):
                rows = map(example, range(first, min(count, first + 10_000)))
                writer.write_table(pa.Table.from_pylist(list(rows)))
        return
    start, between, end = ("[", ",", "]") if path.suffix == ".json" else ("", "\n", "\n")
    with path.open("w") as file:
        file.writelines((between if n else start) + json.dumps(example(n)) for n in range(count))
        file.write(end)


def stage(name: str, folder: Path) -> dict[str, float]:
    start, command = time.perf_counter(), [sys.executable, "-m", f"dflash.{name}", "rows.json"]
    _, status, usage = os.wait4(subprocess.Popen(command, cwd=folder).pid, 0)
    if status:
        sys.exit(f"{name} failed.")
    return {
        "seconds": round(time.perf_counter() - start),
        "processor_seconds": round(usage.ru_utime + usage.ru_stime),
        "peak_gib": round(usage.ru_maxrss / 2**20, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Time prepare at two sizes.")
    parser.add_argument("folder", type=Path, help="a new one, for the data and the results")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--form", choices=["jsonl", "json", "parquet"], default="jsonl")
    parser.add_argument("--replies", choices=["keep", "generate"], default="keep")
    parser.add_argument("--log", type=Path, help="with 10.1 times as many lines as --rows")
    parser.add_argument("--held-out", type=int, default=0)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    shutil.copytree("config", options.folder / "config")
    counts = options.rows, 10 * options.rows, options.rows * 101 // 10
    for count, fresh in zip(counts, (True, True, False), strict=True):
        if fresh:
            shutil.rmtree(options.folder / "results", ignore_errors=True)
        path = options.folder / f"data.{options.form}"
        if options.log:
            with options.log.open("rb") as lines, path.open("wb") as file:
                file.writelines(itertools.islice(lines, count))
        else:
            write(path, count)
        settings = {
            "target": {"model": options.target},
            "data": {"sources": [path.name], "replies": options.replies},
            "evaluate": {"held_out": options.held_out},
        }
        (options.folder / "rows.json").write_text(json.dumps(settings))
        stage("validate", options.folder)
        figures = {"rows": count, "appended": not fresh} | stage("prepare", options.folder)
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
