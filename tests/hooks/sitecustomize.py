"""Loaded by every process of a test's run. It pauses one at a chosen moment: see Folder.trap."""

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


sys.addaudithook(pause_at_trap)
