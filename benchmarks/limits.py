"""Time the refusal of small inputs that stand for large ones, each under a cap on memory.

    python benchmarks/limits.py [TOKENIZER]

Each runs in a process of its own, which may map 2 GiB more than it has at its start.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from tabulate import tabulate

from dflash.config import DataConfig
from dflash.errors import UserError
from dflash.planning.overlays import read_config
from dflash.sources import model_folder
from dflash.tokens.preparation import Preparation, check_dropped
from dflash.tokens.template import Template

LARGE = "x" * 2**23
CONFIG = "name: x\ntarget: {model: m}\ndata: {self_prompts: 1}\n"
ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))


def text(content: str) -> Callable[[Path], Any]:
    return lambda path: path.write_text(content)


def repeated(rows: int) -> pa.Array:
    return pa.DictionaryArray.from_arrays([0] * rows, [LARGE])


def parquet(column: Callable[[], pa.Array]) -> Callable[[Path], None]:
    options = {"compression": "zstd", "store_schema": False, "write_statistics": False}
    return lambda path: pq.write_table(pa.table({"prompt": column()}), path, **options)


def arrow(path: Path) -> None:
    table = pa.table({"prompt": repeated(5000)})
    with pa.ipc.new_file(path, table.schema) as file:
        file.write_table(table)


def as_data(path: Path, template: Template) -> None:
    preparation = Preparation([(path, None)], DataConfig(max_length=32768), template)
    list(preparation.shards())
    check_dropped(preparation.tally, preparation.data)


def as_config(path: Path, template: Template) -> None:
    read_config([path])


CASES = {  # how to write it, how to read it, and what the refusal says
    "Parquet, 8 MB in every row": (parquet(lambda: repeated(5000)), as_data, "too large"),
    "Parquet, the same in one list": (
        parquet(lambda: pa.ListArray.from_arrays([0, 1000], repeated(1000))),
        as_data,
        "unpacks to too much",
    ),
    "Arrow, 8 MB in every row": (arrow, as_data, "too large"),
    "CSV, a Python list of 4 MB": (
        text(f'messages\n"[{"()," * 1_300_000}]"\n'),
        as_data,
        "too large",
    ),
    "a prompt of 4 million characters": (
        text(f'{{"prompt": "{"ab 1" * 10**6}"}}'),
        as_data,
        "too long",
    ),
    "a billion layers": (text(CONFIG + "drafter: {layers: 1000000000}"), as_config, "less than"),
    "YAML aliases of aliases": (text(CONFIG + ALIASES), as_config, "over 100,000 values"),
    "broken YAML": (text(CONFIG + "train: {steps: 1\nseed: 2"), as_config, r'input", line 4'),
}


def refuse(name: str, path: Path, folder: Path) -> list[Any]:
    template, process = Template(folder, False), psutil.Process()
    before = process.memory_info()
    resource.setrlimit(resource.RLIMIT_AS, (before.vms + 2**31, before.vms + 2**31))
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts from here
    start = time.perf_counter()
    try:
        CASES[name][1](path, template)
    except UserError:
        peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
        return [name, path.stat().st_size, time.perf_counter() - start, (peak - before.rss) >> 20]
    sys.exit(f"{name} was not refused.")


def main() -> None:
    model = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
    folder, table = model_folder(model, "main", weights=False), []
    for name, (write, _, _) in CASES.items():
        with (
            tempfile.TemporaryDirectory() as scratch,
            multiprocessing.get_context("spawn").Pool(1) as pool,
        ):
            write(path := Path(scratch, "input"))
            table.append(pool.apply(refuse, (name, path, folder)))
    print(tabulate(table, ["input", "bytes", "seconds", "MiB more"], floatfmt=".2f"))


if __name__ == "__main__":
    main()
