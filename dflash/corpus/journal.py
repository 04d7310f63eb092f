"""A journal that keeps a server's replies until their shard is written, in case the run stops."""

import json
import threading
from contextlib import suppress
from pathlib import Path

import xxhash
from pydantic import TypeAdapter, ValidationError

from dflash.engines.interface import Complete, Reply, Request

NAME = "journal-v1-{}.jsonl"
LINE = TypeAdapter(tuple[str, list[int]])  # a request's hash, and the reply


class Journal:
    def __init__(self, folder: Path) -> None:
        self._folder, self._writing = folder, threading.Lock()
        self._earlier: dict[str, list[int]] = {}
        for path in folder.glob(NAME.format("*")):
            with suppress(FileNotFoundError):  # another rank has just finished its shard
                self._read(path.read_bytes())

    def _read(self, lines: bytes) -> None:
        for line in lines.splitlines():
            with suppress(ValidationError):  # a line that was cut short is asked for again
                self._earlier.update([LINE.validate_json(line)])

    def reply(self, shard: int, complete: Complete, request: Request) -> Reply:
        """The reply that an earlier run was given, or else a new one."""
        sampling = request.sampling
        asked = [list(request.prompt), request.max_new_tokens, request.seed, sampling.temperature]
        asked += [sampling.stated] * bool(sampling.truncates or sampling.schema)
        key = xxhash.xxh3_128_hexdigest(json.dumps(asked).encode())
        if key in self._earlier:
            return Reply(self._earlier[key])
        (reply,) = complete([request])
        if reply.ignored_schema:  # a line could not say so
            return reply
        with self._writing, (self._folder / NAME.format(shard)).open("ab") as file:
            file.write(b"\n" + LINE.dump_json((key, reply.tokens)))
        return reply

    def drop(self, shard: int) -> None:
        (self._folder / NAME.format(shard)).unlink(missing_ok=True)


def clear_journals(folder: Path) -> None:
    """Delete the reply journals, once all shards are written.

    Another engine may have written some shards, and left their journals behind.
    """
    for path in folder.glob(NAME.format("*")):
        path.unlink()
