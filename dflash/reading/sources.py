"""From the config's lists of sources to files, here or on the hub."""

import glob
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from dflash.config import HubData
from dflash.errors import UserError
from dflash.reading import hub
from dflash.system.files import user_path

BUNDLED = Path(__file__).parent.parent / "prompts"

Listing = Callable[[HubData], dict[str, Any]]  # hub.listing, or what is remembered of it


class Source(BaseModel):
    """One file, or one split of a data set on the hub."""

    name: str  # in the results
    paths: list[str]
    hub: str = ""
    commit: str = ""

    def files(self) -> list[Path]:
        if not self.hub:
            return [Path(path) for path in self.paths]
        return [hub.download(self.hub, self.commit, path) for path in self.paths]


def find_sources(key: str, listed: list[str | HubData], listing: Listing) -> list[Source]:
    found: dict[str, Source] = {}
    for entry in listed:
        if isinstance(entry, HubData):
            name = "-".join(filter(None, [entry.hub.split("/")[-1], entry.subset, entry.split]))
            found[str(entry)] = Source(name=name, hub=entry.hub, **listing(entry))
            continue
        for path in _files(key, entry):
            stem = Path(path.name.removesuffix(".gz")).stem
            found.setdefault(str(path.resolve()), Source(name=stem, paths=[str(path)]))
    return list(found.values())


def check_names(sources: list[Source]) -> None:
    named: dict[str, Source] = {}
    for source in sources:
        if (other := named.setdefault(source.name, source)) is not source:
            raise UserError(
                f"evaluate.sources: {other.hub or other.paths[0]} and "
                f"{source.hub or source.paths[0]} would both be reported as {source.name}. "
                "Rename one of them."
            )


def _files(key: str, source: str) -> list[Path]:
    if (key, source) == ("evaluate.sources", "bundled"):
        return sorted(BUNDLED.glob("*.jsonl"))
    path = user_path(source)
    matches = [path] if path.exists() else glob.glob(str(path), recursive=True)  # noqa: PTH207
    found = sorted(Path(match) for match in matches if Path(match).is_file())
    if not found:
        raise UserError(
            f"{key}: no file matches {source}. Name files, or patterns such as data/*.jsonl; "
            f"relative ones start from {Path.cwd()}. For a data set on the hub, write "
            "{hub: owner/name, split: train}."
        )
    if unreadable := [path for path in found if not os.access(path, os.R_OK)]:
        raise UserError(f"{key}: {unreadable[0]} may not be read. Check its permissions.")
    return found
