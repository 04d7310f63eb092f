"""What a stage shows while it runs: a log, on the screen and in a file, and a progress bar."""

import logging
import os
import sys
import time
from pathlib import Path
from typing import Self

from tqdm import tqdm

log = logging.getLogger("dflash")

LINE_SECONDS = 30.0


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            tqdm.write(self.format(record), sys.stderr)
        except OSError:  # the terminal is gone, and the job goes on
            return


def start_log(stage: str, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    screen, file = _AboveTheBar(), logging.FileHandler(path, encoding="utf-8")
    screen.setFormatter(logging.Formatter(f"[{stage}] %(message)s"))
    file.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    log.handlers, log.propagate = [screen, file], False
    log.setLevel(logging.INFO)
    logging.raiseExceptions = False  # on a full disk, the error that follows says it better


def log_file() -> Path:
    files = [h.baseFilename for h in log.handlers if isinstance(h, logging.FileHandler)]
    return Path(os.path.relpath(files[0]) if files else os.devnull)


class Bar:
    """A bar on a terminal. Anywhere else, as under a scheduler, a line now and then."""

    def __init__(self, title: str, total: int | None, unit: str) -> None:
        self.total, self.unit, self.done, self.last_line = total, unit, 0, time.monotonic()
        self.bar = tqdm(desc=title, total=total, unit=unit, disable=None, dynamic_ncols=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()

    def advance(self, count: int) -> None:
        self.show(self.done + count)

    def show(self, done: int, note: str = "") -> None:
        self.done = done
        if not self.bar.disable:
            self.bar.set_postfix_str(note, refresh=False)
            self.bar.update(done - self.bar.n)
        elif time.monotonic() - self.last_line > LINE_SECONDS:
            self.last_line = time.monotonic()
            out_of = f" of {self.total:,}" if self.total else ""
            log.info("%s", f"{done:,}{out_of} {self.unit}s{', ' * bool(note)}{note}")
