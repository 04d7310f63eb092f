"""The time and the disk of each round of `follow`, as its log grows. Prints lines of JSON.

Every round gets as many new calls, each on a subject of its own, and is made to train. Run it in a
working folder, with overlays that name the target and the sizes.

    python benchmarks/rounds.py OVERLAY... [--rounds 30] [--calls 200] [--keep-gib 0.02]
"""

import argparse
import json
import random
import string
import subprocess
import sys
import time
from pathlib import Path

from dflash.system.files import folder_bytes, read_json, write_json


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the rounds of follow.")
    parser.add_argument("overlays", nargs="*")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--calls", type=int, default=200)
    parser.add_argument("--keep-gib", type=float, default=0.02)
    options, log, overlay = parser.parse_args(), Path("rounds.jsonl"), Path("rounds-settings.json")
    for number in range(1, options.rounds + 1):
        subject = "".join(random.Random(number).choices(string.ascii_letters, k=12))
        with log.open("a") as file:
            prompts = (f"{subject} {n}?" for n in range(options.calls))
            file.writelines(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts)
        settings = {
            "name": "rounds",
            "seed": number,  # under new settings, no round is spared its training
            "data": {"sources": [log.name], "self_prompts": 0},
            "follow": {"min_calls": options.calls, "keep_gib": options.keep_gib},
        }
        write_json(overlay, settings)
        command = [sys.executable, "-m", "dflash", "follow", *options.overlays, overlay, "--once"]
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=sys.stderr)
        last = read_json(Path("results/rounds/rounds.json"))["rounds"][-1]
        figures = {key: last[key] for key in ("number", "before", "after", "promoted")}
        figures["seconds"] = round(time.perf_counter() - start, 1)
        figures["gib"] = round(folder_bytes(Path("results")) / 2**30, 5)
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
