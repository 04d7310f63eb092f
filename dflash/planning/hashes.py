"""The identity of files, of things on the hub, and of our own code."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

import xxhash

from dflash.catalog.engines import ENGINES
from dflash.catalog.heads import HEADS
from dflash.config import HubData
from dflash.data.hub import list_split
from dflash.errors import HubFailure
from dflash.planning.pins import LISTING_VERSION, pins_in_use, read_pins, write_pins
from dflash.sources import (
    ADAPTER_CONFIG,
    NAMED_TEMPLATES,
    QUANTIZATION_FILE,
    adapter_file,
    adapter_files,
    config_file,
    is_local,
    loaded_files,
)
from dflash.system.files import read_json, user_path, write_json

CHUNK = 2**20  # bytes
PACKAGE = Path(__file__).parent.parent
# An import of ours, or the entry point of a rank: module:function, in quotes.
REFERENCE = re.compile(r'from (dflash[\w.]*) import (\([^)]*|.*)|"(dflash[\w.]*):\w+"')
BY_A_TABLE = re.compile(r'import_module\(f"dflash\.(\w+)\.\{')
TABLES: dict[str, Any] = {"drafter": HEADS.values(), "engines": ENGINES.values()}  # by folder


def short_hash(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]


def digest_of(file: IO[bytes], size: int, read: bytes = b"", copy: IO[bytes] | None = None) -> str:
    """The hash of a file's first `size` bytes, of which some may have been `read`."""
    digest, chunk = xxhash.xxh3_128(), read or file.read(min(size, CHUNK))
    while chunk:
        digest.update(chunk)
        if copy:
            copy.write(chunk)
        chunk = file.read(min(size := size - len(chunk), CHUNK))
    return digest.hexdigest()


class HashCache:
    """A cache of file hashes and pinned hub commits, so that planning is quick.

    A file's hash is kept while its size and times stay the same.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            remembered = dict(read_json(path))
        except (OSError, ValueError, TypeError):
            remembered = {}
        self.known = {name: one for name, one in remembered.items() if isinstance(one, list)}
        self.pins = read_pins()
        self.loaded = remembered, dict(self.pins)

    def content(self, path: Path) -> str:
        with path.open("rb") as file:
            return self.of_start(path, file, os.fstat(file.fileno()).st_size)

    def of_start(self, path: Path, file: IO[bytes], size: int) -> str:
        """The hash of the first `size` bytes of a file that is open."""
        name, status = str(path.resolve()), os.fstat(file.fileno())
        stamp = [size, status.st_mtime_ns, status.st_ctime_ns]
        if self.known.get(name, [None])[:-1] != stamp:
            file.seek(0)
            self.known[name] = [*stamp, digest_of(file, size)]
        return self.known[name][-1]

    def listing(self, wanted: HubData) -> dict[str, Any]:
        """A split's files, at the commit that its branch had when first seen."""
        if (name := str(wanted)) not in self.pins:
            pinned = pins_in_use().get(name)
            self.pins[name] = pinned or list_split(wanted) | {"version": LISTING_VERSION}
        return self.pins[name]

    def named_templates(self, model: str) -> dict[str, str]:
        """The hashes of a local target's named chat templates. On the hub, its commit serves."""
        paths = user_path(model).glob(NAMED_TEMPLATES) if is_local(model) else []
        return {path.name: self.content(path) for path in paths}

    def revision(self, model: str, revision: str, key: str = "target.model") -> str:
        """A model's identity: a hash of its local files, or its commit on the hub.

        A branch keeps the commit that it had at first, so an upload retrains nothing unasked.
        """
        if is_local(model):
            files = loaded_files(config_file(model, revision, key).parent)
            return short_hash({path.name: self.content(path) for path in files})
        return self._commit(model, revision, lambda: config_file(model, revision, key))

    def quantization(self, model: str, revision: str) -> str:
        """A hash of the file beside a model's config, if that alone says it is quantized."""

        def look() -> str:
            config = config_file(model, revision)
            beside = config.with_name(QUANTIZATION_FILE)
            is_alone = beside.exists() and b'"quantization_config"' not in config.read_bytes()
            return self.content(beside) if is_alone else ""

        if is_local(model):
            return look()
        if (name := f"quantization {model}@{revision}") not in self.pins:
            with suppress(HubFailure):  # finished work needs no network
                self.pins[name] = look()
        return self.pins.get(name, "")

    def adapter_revision(self, adapter: str, revision: str) -> str:
        if is_local(adapter):
            return short_hash(*map(self.content, adapter_files(adapter, revision)))
        return self._commit(
            adapter, revision, lambda: adapter_file(adapter, revision, ADAPTER_CONFIG)
        )

    def save(self) -> None:
        with suppress(OSError):  # a dry run may be in a folder that it cannot write
            if self.pins != self.loaded[1]:
                write_pins(self.pins)
            if self.known != self.loaded[0]:
                write_json(self.path, self.known, durable=False)

    def _commit(self, repository: str, revision: str, fetch: Callable[[], Path]) -> str:
        """The commit of a hub repository's revision, pinned when it is first seen.

        `fetch` gives any of its files, whose folder is named after the commit.
        """
        if (name := f"{repository}@{revision}") not in self.pins:
            self.pins[name] = pins_in_use().get(name) or fetch().parent.name
        return self.pins[name]


def code_hash(module: str) -> str:
    return short_hash(*(path.read_text(encoding="utf-8") for path in code_files(module)))


def training_code() -> str:
    """A hash of the training code. It is in no key, so a change only gives a warning."""
    return code_hash("dflash.train")


def code_files(module: str) -> list[Path]:
    """The files of a module, of all ours that it may import or start, and their templates.

    They are found in the source, since planning must not import torch. The modules that it starts
    are those of its ranks.
    """
    found, queue = set(), [_source(module)]
    while queue:
        if (path := queue.pop()) not in found:
            found.add(path)
            queue += _referenced(path)
    for folder in {path.parent for path in found}:
        found |= {folder / "__init__.py", *folder.glob("*.jinja"), *folder.glob("*.lock")}
    return sorted(found)


@cache
def _referenced(path: Path) -> list[Path]:
    modules = []
    for imported, names, entry_point in REFERENCE.findall(path.read_text(encoding="utf-8")):
        if PACKAGE.parent.joinpath(*imported.split(".")).is_dir() and not entry_point:
            modules += [f"{imported}.{name}" for name in re.findall(r"(\w+)(?: as \w+)?", names)]
        else:
            modules.append(imported or entry_point)
    for folder in BY_A_TABLE.findall(path.read_text(encoding="utf-8")):
        modules += [f"dflash.{folder}.{row.module.split('.')[0]}" for row in TABLES[folder]]
    return list(map(_source, modules))


def _source(module: str) -> Path:
    """The path of a module's source file, which must exist.

    Strict, so that a module that has moved cannot drop out of a hash unnoticed.
    """
    return PACKAGE.parent.joinpath(*module.split(".")).with_suffix(".py").resolve(strict=True)
