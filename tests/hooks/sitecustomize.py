"""Loaded by every process of a test's run.

It pauses one at a chosen moment (see Folder.trap), and notes which files each stage executes.
"""

import os
import re
import sys
import time
from pathlib import Path


def pause_at_trap(event, arguments):
    if event == "os.rename":
        moment = str(arguments[1])
    elif event == "open" and str(arguments[0]).endswith("metrics.jsonl") and arguments[1] == "a":
        moment = f"logging step {len(Path(arguments[0]).read_text().splitlines()) + 1}"
    else:
        return
    trap, sprung = Path("trap"), Path("sprung")
    if trap.exists() and moment != "sprung" and re.search(trap.read_text() + "$", moment):
        trap.rename(sprung)
        while sprung.exists():
            time.sleep(0.02)


def note_source(event, arguments):
    if event == "exec" and "/dflash/" in (source := getattr(arguments[0], "co_filename", "")):
        with Path(os.environ["TMPDIR"], f"executed-{os.environ['STAGE']}").open("a") as file:
            print(source, file=file)


def hang_in_all_reduce(event, arguments):
    if event == "exec" and getattr(arguments[0], "co_filename", "").endswith("checks/network.py"):
        import torch.distributed

        torch.distributed.all_reduce = lambda _: time.sleep(600)


if Path("trap").exists() or Path("sprung").exists():  # a hook slows every import
    sys.addaudithook(pause_at_trap)
if os.environ.get("RANK", "none") == os.environ.get("HANG_AT_RANK"):
    sys.addaudithook(hang_in_all_reduce)
if "--experiment" in sys.orig_argv and "NOTE_SOURCES" in os.environ:
    os.environ["STAGE"] = sys.orig_argv[2]  # its ranks inherit the variable
if "STAGE" in os.environ:
    sys.addaudithook(note_source)
