"""What a stage shows while it runs: a log, on the screen and in a file, and a progress bar."""

import logging
import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Self

import psutil
from pydantic import BaseModel, Field
from tqdm import tqdm

from dflash.system.files import write_text
from dflash.system.secrets import redact

log = logging.getLogger("dflash")

LINE_SECONDS, POST_SECONDS = 30.0, 1.0


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            tqdm.write(self.format(record), sys.stderr)
        except OSError:  # the terminal is gone, and the job goes on
            return


class _Redacting(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


def start_log(stage: str, path: Path | None = None) -> None:
    log.handlers, log.propagate = [screen := _AboveTheBar()], False
    screen.setFormatter(_Redacting(f"[{stage}] %(message)s"))
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        log.addHandler(file := logging.FileHandler(path, encoding="utf-8"))
        file.setFormatter(_Redacting("%(asctime)s %(message)s"))
    log.setLevel(logging.INFO)
    logging.raiseExceptions = False  # on a full disk, the error that follows says it better


def log_file() -> Path:
    files = [h.baseFilename for h in log.handlers if isinstance(h, logging.FileHandler)]
    return Path(os.path.relpath(files[0]) if files else os.devnull)


def last_error(logs: Path, start: Path) -> tuple[str, str] | None:
    """The stage that failed since `start` was written, and what it said."""
    since = start.stat().st_mtime
    for path in sorted(logs.glob("*.log"), key=lambda path: path.stat().st_mtime)[::-1]:
        text = path.read_text("utf-8", "replace") if path.stat().st_mtime >= since else ""
        if (
            len(parts := re.split(r"(?m)^[\d :,-]+ Error: ", text)) > 1
            and " Done in " not in parts[-1]
        ):
            return path.stem, parts[-1].split("\nTraceback")[0].strip()
    return None


def duration(seconds: float) -> str:
    for unit, size in (("h", 3600), ("min", 60)):
        if seconds >= 1.5 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.0f} s"


class Progress(BaseModel):
    """The progress of the running stage, for its log and for `dflash-workflow status`."""

    stage: str
    began: float = Field(default_factory=lambda: psutil.Process().create_time())
    done: int = 0
    total: int | None = None
    unit: str = ""
    note: str = ""
    share: float | None = None  # of the work, where that is not counted in the unit
    seconds_left: float | None = None

    def __str__(self) -> str:
        out_of = f" of {self.total:,}" if self.total else ""
        share = f"{self.share:.0%} done" if self.share and not self.total else ""
        left = f"{duration(self.seconds_left)} left" if self.seconds_left is not None else ""
        return ", ".join(
            filter(None, [f"{self.done:,}{out_of} {self.unit}s", self.note, share, left])
        )

    @classmethod
    def read(cls, path: Path) -> "Progress | None":
        with suppress(OSError, ValueError):
            return cls.model_validate_json(path.read_bytes())
        return None


class Bar:
    """A progress bar. Without a terminal, as under a scheduler, it logs a line now and then."""

    board: ClassVar[tuple[str, Path] | None] = None  # this process's stage, and where to post

    def __init__(
        self, title: str, total: int | None, unit: str, share: Callable[[], float] | None = None
    ) -> None:
        self.total, self.unit, self.share, self.done = total, unit, share, 0
        self.last_line, self.last_post = time.monotonic(), 0.0
        self.first: tuple[float, float] | None = None  # when it began to move, and from what share
        self.bar = tqdm(desc=title, total=total, unit=unit, disable=None, dynamic_ncols=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()

    @classmethod
    def post(cls, **figures: Any) -> Progress:
        progress = Progress(stage=cls.board[0] if cls.board else "", **figures)
        with suppress(OSError):  # a full disk is for the work to report
            if cls.board:
                write_text(cls.board[1], progress.model_dump_json(), durable=False)
        return progress

    def advance(self, count: int) -> None:
        self.show(self.done + count)

    def show(self, done: int, note: str = "") -> None:
        self.done, now = done, time.monotonic()
        if not self.bar.disable:
            self.bar.set_postfix_str(note, refresh=False)
            self.bar.update(done - self.bar.n)
        if now - self.last_post < POST_SECONDS:
            return
        self.last_post = now
        share = self.share() if self.share else done / self.total if self.total else None
        left = self._seconds_left(now, share) if done and share is not None else None
        progress = self.post(
            done=done, total=self.total, unit=self.unit, note=note, share=share, seconds_left=left
        )
        if self.bar.disable and now - self.last_line > LINE_SECONDS:
            self.last_line = now
            log.info("%s", progress)

    def _seconds_left(self, now: float, share: float) -> float | None:
        """Estimate the seconds left, at the pace since the work began to move.

        That leaves out start-up and earlier runs.
        """
        then, start = self.first = self.first or (now, share)
        return (now - then) * (1 - share) / (share - start) if share > start else None
