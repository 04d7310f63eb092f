"""Data sets on the hub: which files make up a split.

The files are then read like any others. The datasets library would retype their text.
"""

import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from dflash.config import HubData
from dflash.errors import UserError, hub_failure

DATA_FILE = re.compile(r".*\.(jsonl?|ndjson|parquet|arrow|csv|tsv|txt)(\.gz)?")
NOT_DATA = re.compile(
    r"(.*/)?(\..*|dataset_infos?\.json|dataset_dict\.json|state\.json|config\.json)"
)
SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}


def listing(wanted: HubData) -> dict[str, Any]:
    """The `commit` that the revision stands for, and the `paths` of the split's files."""
    from huggingface_hub import dataset_info

    try:
        info = dataset_info(wanted.hub, revision=wanted.revision)
    except Exception as error:  # the hub client passes on those of several libraries
        raise hub_failure(f"The data set {wanted.hub}", wanted.revision, error) from None
    names = sorted(file.rfilename for file in info.siblings or [])
    names = [name for name in names if DATA_FILE.fullmatch(name) and not NOT_DATA.fullmatch(name)]
    subsets = info.card_data.get("configs") if info.card_data else None
    splits = _declared(wanted, subsets, names) if subsets else _by_name(wanted, names)
    if not splits.get(wanted.split):
        known = ", ".join(split for split, paths in splits.items() if paths) or "none"
        raise UserError(
            f"The data set {wanted.hub} has no files for the split {wanted.split}. "
            f"Set `split` to one that it has: {known}."
        )
    return {"commit": info.sha, "paths": splits[wanted.split]}


def download(name: str, commit: str, path: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, path, repo_type="dataset", revision=commit))
    except Exception as error:
        raise hub_failure(f"The data set {name}", commit, error) from None


def _declared(wanted: HubData, subsets: list[Any], names: list[str]) -> dict[str, list[str]]:
    """As the data set's card lists them."""
    by_name = {subset.get("config_name", "default"): subset for subset in subsets}
    usual = [
        n for n, s in by_name.items() if s.get("default") or n == "default" or len(by_name) == 1
    ]
    subset = by_name.get(wanted.subset or next(iter(usual), ""))
    if subset is None:
        raise UserError(f"Set `subset` of {wanted.hub} to one of: {', '.join(by_name)}.")
    prefix = f"{subset['data_dir'].strip('/')}/" if subset.get("data_dir") else ""
    entries = _many(subset.get("data_files") or [])
    if not entries:
        return _by_name(wanted.model_copy(update={"subset": prefix.strip("/")}), names)
    splits: dict[str, list[str]] = {}
    for entry in entries:
        split, paths = (
            (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
        )
        patterns = [prefix + path.replace("**/", "*") for path in _many(paths)]
        matches = [name for name in names if any(fnmatchcase(name, p) for p in patterns)]
        splits.setdefault(split, []).extend(matches)
    return splits


def _by_name(wanted: HubData, names: list[str]) -> dict[str, list[str]]:
    """By the words in the files' paths. If none names a split, all are for training."""
    names = [name for name in names if not wanted.subset or name.startswith(f"{wanted.subset}/")]
    splits = {
        split: [name for name in names if re.search(rf"(^|[-._ /])({words})[-._ /0-9]", name)]
        for split, words in ({wanted.split: re.escape(wanted.split)} | SPLIT_WORDS).items()
    }
    return splits if any(splits.values()) else {"train": names}


def _many(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
