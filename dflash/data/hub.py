"""The files of a split on the hub, as the datasets library resolves it.

The library only lists them. They are read like any other file, since it would retype their text.
"""

import posixpath
import re
from contextlib import suppress
from typing import Any

from fsspec.implementations.memory import MemoryFileSystem

from dflash.config import HubData
from dflash.errors import UserError, hub_failure

DATA_FILE = re.compile(r".*\.(jsonl?|ndjson|parquet|arrow|csv|tsv|txt)(\.gz|\.zstd?)?")
NOT_DATA = re.compile(r"(.*/)?(dataset_dict|state)\.json")  # of `save_to_disk`
MOST_SIBLINGS = 1000  # of a larger repository, the hub's summary names only some files
ROOT = "memory:///repository"  # the library searches empty copies of the files, here


def list_split(wanted: HubData) -> dict[str, Any]:
    """Resolve a hub split to the `commit` of its revision and the `paths` of its files."""
    from huggingface_hub import dataset_info, list_repo_files

    try:
        info = dataset_info(wanted.hub, revision=wanted.revision)
        names = [file.rfilename for file in info.siblings or []]
        if not 0 < len(names) < MOST_SIBLINGS:
            names = list_repo_files(wanted.hub, repo_type="dataset", revision=info.sha)
    except Exception as error:  # the hub client passes on those of several libraries
        raise hub_failure(f"The data set {wanted.hub}", wanted.revision, error) from None
    copies = MemoryFileSystem()
    copies.pipe(
        {f"{ROOT}/{n}": b"" for n in names if DATA_FILE.fullmatch(n) and not NOT_DATA.fullmatch(n)}
    )
    try:
        splits = _splits(wanted, info.card_data or {})
    except ValueError as error:
        raise UserError(
            f"The card of {wanted.hub} is malformed ({error}). Download the files, and name those."
        ) from None
    finally:
        with suppress(FileNotFoundError):
            copies.rm(ROOT, recursive=True)
    if not splits.get(wanted.split):
        known = ", ".join(split for split, paths in splits.items() if paths) or "none"
        raise UserError(
            f"The data set {wanted.hub} has no files for the split {wanted.split}. "
            f"Set `split` to one that it has: {known}."
        )
    return {"commit": info.sha, "paths": splits[wanted.split]}


def _splits(wanted: HubData, card: Any) -> dict[str, list[str]]:
    """Each split's files: those that the card declares, or else those whose paths name it."""
    from datasets import data_files
    from datasets.utils.metadata import MetadataConfigs

    subset = {"data_dir": wanted.subset}
    if subsets := MetadataConfigs.from_dataset_card_data(card):
        if (name := wanted.subset or subsets.get_default_config_name()) not in subsets:
            raise UserError(f"Set `subset` of {wanted.hub} to one of: {', '.join(subsets)}.")
        subset = subsets[name]
    folder = subset.get("data_dir") or ""
    patterns: dict[str, Any] = {}
    if subset.get("data_files"):
        patterns = data_files.sanitize_patterns(subset["data_files"])
    else:
        with suppress(data_files.EmptyDatasetError):
            patterns = dict(data_files.get_data_patterns(_in_repository(folder)))
        by_name = data_files.KEYWORDS_IN_FILENAME_BASE_PATTERNS
        by_folder = data_files.KEYWORDS_IN_DIR_NAME_BASE_PATTERNS
        words = {"keyword": wanted.split, "sep": data_files.NON_WORDS_CHARS}
        patterns.setdefault(wanted.split, [one.format(**words) for one in by_name + by_folder])

    def matches(pattern: str) -> list[str]:
        pattern = re.sub(r"\*\*(?=[^/])", "**/*", pattern)  # fsspec refuses a card's **.csv
        with suppress(FileNotFoundError):
            found = data_files.resolve_pattern(_in_repository(f"{folder}/{pattern}"), ROOT)
            return sorted(path.removeprefix(f"{ROOT}/") for path in found)
        return []

    return {
        str(split): list(dict.fromkeys(path for one in listed for path in matches(one)))
        for split, listed in patterns.items()
    }


def _in_repository(path: str) -> str:
    return (ROOT + posixpath.normpath(f"/./{path}")).rstrip("/")
