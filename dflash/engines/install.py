"""The engines that the workflow installs by itself: once, in a cache that working folders share."""

import logging
import os
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from dflash.engines.process import run

log = logging.getLogger(__name__)


def home(name: str) -> Path:
    return user_cache_path("dflash-workflow") / "engines" / name


def once(folder: Path, fill: Callable[[Path], None]) -> Path:
    """Install into `folder` by calling `fill`, unless that has been done.

    An installation that was cut short starts again. Another run's is waited for.
    """
    done = folder / "installed"
    if not done.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not done.exists():
                log.info("Installing into %s. This happens once, and takes some minutes.", folder)
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                fill(folder)
                done.touch()
    return folder


def pip(venv: Path, engine: str, *words: str | Path) -> None:
    """Run pip in an engine's own virtual environment, which is made if it is not there."""
    remedy = (
        f"Check the network and the disk, or install {engine} yourself and name its program: "
        f"`engines: {{{engine}: {{command: /path/to/program}}}}`."
    )
    step = partial(
        run,
        f"Installing {engine}",
        log_file=venv.parent / "install.log",
        remedy=remedy,
        env=isolated(venv),
    )
    if not venv.exists():
        step([sys.executable, "-m", "venv", venv])
    step([venv / "bin/python", "-m", "pip", *words, "--retries", "2"])


def isolated(venv: Path) -> dict[str, str]:
    """The environment for a program of `venv`, in which none of our packages can be seen."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return env | {"PATH": os.pathsep.join([str(venv / "bin"), env.get("PATH", os.defpath)])}
