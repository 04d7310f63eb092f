"""The identity of files, of things on the hub, and of our own code."""

import hashlib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

from dflash.config import HubData
from dflash.errors import HubFailure
from dflash.planning.pins import pins_in_use, read_pins, write_pins
from dflash.sources import (
    ADAPTER_CONFIG,
    MODEL_FILES,
    NAMED_TEMPLATES,
    QUANTIZATION_FILE,
    Source,
    adapter_file,
    adapter_files,
    config_file,
    is_local,
    list_split,
    loaded_files,
)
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
            remembered = dict(read_json(path))
        except (OSError, ValueError, TypeError):
            remembered = {}
        self.known = {name: one for name, one in remembered.items() if isinstance(one, list)}
        stored = read_pins()
        self.pins = {name: remembered[name] for name in remembered.keys() - self.known} | stored
        self.loaded = remembered, stored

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
        name = str(wanted)
        if not (pinned := self.pins.get(name) or pins_in_use().get(name)):
            pinned = list_split(wanted) | {"version": 2}
        elif "version" not in pinned:
            with suppress(HubFailure):
                at_commit = wanted.model_copy(update={"revision": pinned["commit"]})
                pinned = list_split(at_commit) | {"version": 2}
        self.pins[name] = pinned
        return pinned

    def named_templates(self, model: str) -> dict[str, str]:
        """Of a local target. On the hub, the commit stands for them."""
        paths = user_path(model).glob(NAMED_TEMPLATES) if is_local(model) else []
        return {path.name: self.content(path) for path in paths}

    def revision(self, model: str, revision: str, key: str = "target.model") -> str:
        """A branch keeps the commit that it had at first, so an upload retrains nothing unasked."""
        if is_local(model):
            return self._of_folder(config_file(model, revision, key).parent)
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
            if self.known | self.pins != self.loaded[0]:
                write_json(self.path, self.known | self.pins, durable=False)

    def _commit(self, repository: str, revision: str, fetch: Callable[[], Path]) -> str:
        """`fetch` gives any of its files, whose folder is named after the commit."""
        if (name := f"{repository}@{revision}") not in self.pins:
            self.pins[name] = pins_in_use().get(name) or fetch().parent.name
        return self.pins[name]

    def _of_folder(self, folder: Path) -> str:
        """The first release hashed other files too. Where its hash is in use, that one stays."""
        loaded = {path.name: self.content(path) for path in loaded_files(folder)}
        own = short_hash(loaded)
        if (name := f"folder {own}") not in self.pins:
            in_use = list(pins_in_use().values())
            others = [p for glob in MODEL_FILES for p in folder.glob(glob) if p.name not in loaded]
            remembered = {
                Path(path).name: stamp[-1]
                for path, stamp in self.known.items()
                if Path(path).parent == folder.resolve() and Path(path).name not in loaded
                if any(map(Path(path).match, MODEL_FILES))
            }
            earlier = [short_hash(loaded | remembered)]
            if in_use and own not in in_use:
                earlier.append(short_hash(loaded | {p.name: self.content(p) for p in others}))
            if found := next((one for one in earlier if one != own and one in in_use), None):
                self.pins[name] = found
        return self.pins.get(name, own)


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
    return [_source(module) for module in modules]


def _source(module: str) -> Path:
    """Strict, so that a module that has moved cannot drop out of a hash unnoticed."""
    return PACKAGE.parent.joinpath(*module.split(".")).with_suffix(".py").resolve(strict=True)
