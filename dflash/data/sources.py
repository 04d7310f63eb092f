"""From the config's lists of sources to files."""

import glob
import os
from pathlib import Path

from dflash.config import Config
from dflash.errors import UserError
from dflash.runtime.files import user_path

BUNDLED = Path(__file__).parent.parent / "prompts"


def training_files(config: Config) -> list[Path]:
    return _expand("data.sources", config.data.sources)


def evaluation_files(config: Config) -> dict[str, Path]:
    """By the name that each has in the results: its stem."""
    bundled = glob.escape(str(BUNDLED)) + "/*.jsonl"
    sources = [bundled if source == "bundled" else source for source in config.evaluate.sources]
    named: dict[str, Path] = {}
    for path in _expand("evaluate.sources", sources):
        if named.setdefault(path.stem, path) != path:
            raise UserError(
                f"evaluate.sources: {named[path.stem]} and {path} would both be reported as "
                f"{path.stem}. Rename one of them."
            )
    return named


def _expand(key: str, sources: list[str]) -> list[Path]:
    paths: list[Path] = []
    for source in sources:
        path = user_path(source)
        matches = [path] if path.exists() else glob.glob(str(path), recursive=True)  # noqa: PTH207
        found = sorted(Path(match) for match in matches if Path(match).is_file())
        if not found:
            raise UserError(
                f"{key}: no file matches {source}. Name JSONL files or patterns such as "
                f"data/*.jsonl; relative ones start from {Path.cwd()}."
            )
        if unreadable := [path for path in found if not os.access(path, os.R_OK)]:
            raise UserError(f"{key}: {unreadable[0]} may not be read. Check its permissions.")
        paths += found
    return list(dict.fromkeys(paths))
