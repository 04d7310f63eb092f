"""Mirroring metrics.jsonl as TensorBoard's events.

Written at once and not by TensorBoard's own thread, which would hide a full disk.
"""

import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter


def restart(folder: Path, lines: list[dict[str, Any]]) -> None:
    """Start an events file that overrides the earlier ones. Removing those stalls a TensorBoard."""
    folder.mkdir(parents=True, exist_ok=True)
    opening = [Event(file_version="brain.Event:2"), Event(session_log={"status": SessionLog.START})]
    # As if these steps had just been taken, so that the axis of time shows training's seconds.
    start = time.time() - (lines[-1]["seconds"] if lines else 0)
    events = [_event(line, start + line["seconds"]) for line in lines]
    _write(folder / f"events.out.tfevents.{time.time_ns()}", [*opening, *events])


def append(folder: Path, line: dict[str, Any]) -> None:
    for path in sorted(folder.glob("events.*"))[-1:]:
        _write(path, [_event(line, time.time())])


def _event(line: dict[str, Any], moment: float) -> Any:
    values = [
        {"tag": name, "simple_value": value}
        for name, value in line.items()
        if name != "step" and value is not None
    ]
    return Event(wall_time=moment, step=line["step"], summary={"value": values})


def _write(path: Path, events: list[Any]) -> None:
    with path.open("ab") as file:
        for event in events:
            RecordWriter(file).write(event.SerializeToString())
