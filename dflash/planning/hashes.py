"""The identity of files and of things on the hub, remembered so that planning is quick."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from dflash.config import HubData
from dflash.sources import MODEL_FILES, Source, config_file, is_local, list_split
from dflash.system.files import read_json, write_json


def short_hash(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]


class Memory:
    """A file's hash is kept for as long as its size and times stay the same."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.known = read_json(path)
        except (OSError, ValueError):
            self.known = {}
        self.loaded = dict(self.known)

    def content(self, path: Path) -> str:
        name, status = str(path.resolve()), path.stat()
        stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        if self.known.get(name, [None])[:-1] != stamp:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, xxhash.xxh3_128)
            self.known[name] = [*stamp, digest.hexdigest()]
        return self.known[name][-1]

    def identity(self, source: Source) -> str:
        return (
            short_hash(source.commit, source.paths) if source.hub else self.content(*source.files())
        )

    def listing(self, wanted: HubData) -> dict[str, Any]:
        if str(wanted) not in self.known:
            self.known[str(wanted)] = list_split(wanted)
        return self.known[str(wanted)]

    def revision(self, model: str, revision: str, key: str = "target.model") -> str:
        """A branch keeps the commit that it had at first, so an upload retrains nothing unasked."""
        if is_local(model):
            folder = config_file(model, revision, key).parent
            paths = sorted(path for pattern in MODEL_FILES for path in folder.glob(pattern))
            return short_hash({path.name: self.content(path) for path in paths})
        name = f"{model}@{revision}"
        if name not in self.known:
            self.known[name] = config_file(model, revision, key).parent.name
        return self.known[name]

    def save(self) -> None:
        if self.known != self.loaded:
            with suppress(OSError):  # it only saves time
                write_json(self.path, self.known, durable=False)
