"""Time a cold run, and a rerun with another `train.lr`, for an earlier commit and for HEAD.

Each gets a folder of its own, with empty compile caches. The target must have been downloaded.
Run it in a clone. Prints one line of JSON for each run.

    python benchmarks/cold_run.py NEW_FOLDER [--overlay config/smollm2-gpu.yaml] [--against COMMIT]
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from dflash.planning.overlays import read_overlay

FIRST_RELEASE = "12a62e6"


def check_out(commit: str, folder: Path) -> None:
    folder.mkdir(parents=True)
    archive = folder.with_suffix(".tar")
    subprocess.run(["git", "archive", "--output", archive, commit], check=True)
    shutil.unpack_archive(archive, folder)
    archive.unlink()


def run(folder: Path, settings: dict[str, Any]) -> tuple[float, dict[str, float]]:
    """Its seconds, and each stage's. A stage that it reused keeps those of the run before."""
    (folder / "overlay.json").write_text(json.dumps(settings))
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")])),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
    }
    command = [sys.executable, "-m", "snakemake", "--cores", "all", "--configfile", "overlay.json"]
    start = time.perf_counter()
    subprocess.run(command, cwd=folder, env=env, check=True, stdout=sys.stderr)
    seconds = time.perf_counter() - start
    (summary,) = folder.glob("results/*/summary.json")
    stages = json.loads(summary.read_text())["stages"]
    return seconds, {name: stage["seconds"] for name, stage in stages.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description="Time a cold run and a rerun, at two commits.")
    parser.add_argument("folder", type=Path, help="a new one, for the code and the results")
    parser.add_argument("--overlay", type=Path, default=Path("config/smollm2-gpu.yaml"))
    parser.add_argument("--against", default=FIRST_RELEASE, metavar="COMMIT")
    options = parser.parse_args()
    cold = read_overlay(options.overlay)
    cold.pop("bench", None)  # the first release has no such stage
    rerun = cold | {"train": cold.get("train", {}) | {"lr": 4e-3}}
    for name, commit in (("before", options.against), ("now", "HEAD")):
        check_out(commit, folder := options.folder.resolve() / name)
        earlier: dict[str, float] = {}
        for kind, settings in (("cold", cold), ("rerun", rerun)):
            seconds, stages = run(folder, settings)
            ran = {name: round(own, 1) for name, own in stages.items() if own != earlier.get(name)}
            line = {"commit": commit, "run": kind, "seconds": round(seconds, 1), "stages": ran}
            print(json.dumps(line), flush=True)
            earlier = stages


if __name__ == "__main__":
    main()
