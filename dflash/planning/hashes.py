"""The identity of files, of things on the hub, and of our own code."""

import hashlib
import json
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

from dflash.config import HubData
from dflash.errors import HubFailure
from dflash.sources import MODEL_FILES, NAMED_TEMPLATES, Source, config_file, is_local, list_split
from dflash.system.files import read_json, user_path, write_json

PACKAGE = Path(__file__).parent.parent
# An import of ours, or the entry point of a rank: module:function, in quotes.
REFERENCE = re.compile(r'from (dflash[\w.]*) import (\([^)]*|.*)|"(dflash[\w.]*):\w+"')


def short_hash(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]


class HashCache:
    """So that planning is quick. A file's hash is kept while its size and times stay the same."""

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
        """A branch keeps its first commit. What an earlier release listed is listed again."""
        name, known = str(wanted), self.known.get(str(wanted))
        if not known:
            self.known[name] = list_split(wanted) | {"version": 2}
        elif "version" not in known:
            with suppress(HubFailure):
                pinned = wanted.model_copy(update={"revision": known["commit"]})
                self.known[name] = list_split(pinned) | {"version": 2}
        return self.known[name]

    def named_templates(self, model: str) -> dict[str, str]:
        """Of a local target. On the hub, the commit stands for them."""
        paths = user_path(model).glob(NAMED_TEMPLATES) if is_local(model) else []
        return {path.name: self.content(path) for path in paths}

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


def code_hash(module: str) -> str:
    return short_hash(*(path.read_text(encoding="utf-8") for path in code_files(module)))


def code_files(module: str) -> list[Path]:
    """A module, all of ours that it may import or start as a rank, and the templates beside them.

    They are found in the source, since planning must not import torch.
    """
    found, queue = set(), [_source(module)]
    while queue:
        if (path := queue.pop()) not in found:
            found.add(path)
            queue += _referenced(path)
    for folder in {path.parent for path in found}:
        found |= {folder / "__init__.py", *folder.glob("*.jinja")}
    return sorted(found)


@cache
def _referenced(path: Path) -> list[Path]:
    modules = []
    for imported, names, entry_point in REFERENCE.findall(path.read_text(encoding="utf-8")):
        if PACKAGE.parent.joinpath(*imported.split(".")).is_dir() and not entry_point:
            modules += [f"{imported}.{name}" for name in re.findall(r"(\w+)(?: as \w+)?", names)]
        else:
            modules.append(imported or entry_point)
    return [_source(module) for module in modules]


def _source(module: str) -> Path:
    """Strict, so that a module that has moved cannot drop out of a hash unnoticed."""
    return PACKAGE.parent.joinpath(*module.split(".")).with_suffix(".py").resolve(strict=True)
