"""The dflash-workflow command."""

import argparse
import importlib
import os
import sys
from importlib.metadata import distributions
from pathlib import Path

from dflash.catalog.engines import ENGINES, engines_with
from dflash.catalog.gpus import GPUS
from dflash.errors import explain


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        "dflash-workflow",
        description="Working folders and their results. To train, run `snakemake --cores all`.",
    )
    top.add_argument("--version", action="version", version=_version())
    commands = top.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, function: str, text: str) -> argparse.ArgumentParser:
        one = commands.add_parser(name, help=text, description=text)
        one.set_defaults(function=function)
        return one

    init = command("init", "folder.init", "write a working folder")
    init.add_argument("folder", type=Path, metavar="DIR")
    command("ls", "folder.ls", "show the experiments and caches here, with their sizes")
    clean = command(
        "clean", "folder.clean", "show the caches and drafters that are not in use, and remove them"
    )
    clean.add_argument("-y", "--yes", action="store_true", help="without asking")
    estimate = command("estimate", "estimate.estimate", "price a run, without fetching weights")
    estimate.add_argument("overlays", nargs="*", type=Path, metavar="OVERLAY")
    estimate.add_argument("--gpu", type=str.lower, choices=GPUS, help="by default this machine's")
    estimate.add_argument(
        "--budget", type=float, metavar="GPU_HOURS", help="print the overlay that spends these best"
    )
    estimate.add_argument("--json", action="store_true", dest="as_json")
    status = command("status", "status.status", "show how far a run has come, or how it ended")
    status.add_argument("--name", help="of the experiment; by default the latest")
    status.add_argument("--server", metavar="URL", help="compare its acceptance with the report's")
    follow = command("follow", "follow.follow", "learn from growing logs, in rounds")
    follow.add_argument("overlays", nargs="*", type=Path, metavar="OVERLAY", help="config files")
    follow.add_argument("--once", action="store_true", help="one round at most, as for cron")
    follow.add_argument("--cores", default="all", metavar="N", help="for Snakemake")
    rollback = command("rollback", "follow.rollback", "put the drafter before back in service")
    rollback.add_argument("name", metavar="NAME")
    rollback.add_argument("--to", type=int, metavar="ROUND", help="or any other that is kept")
    show = command(
        "show", "documents.show", "print a few documents, with the supervised spans marked"
    )
    show.add_argument("--name", help="of the experiment; by default the latest")
    show.add_argument(
        "--configfile", nargs="+", type=Path, default=[], metavar="FILE", help="of one not yet run"
    )
    show.add_argument("-n", "--count", type=int, default=3, metavar="N")
    generate = command("generate", "answer.answer", "stream an answer with a trained drafter")
    generate.add_argument("prompt", help="or - for standard input")
    generate.add_argument("--name", help="of the experiment; by default the latest with a drafter")
    generate.add_argument("--max-new-tokens", type=int, default=256, metavar="N")
    generate.add_argument("--temperature", type=float, default=0.0, metavar="T")
    _compare_options(command("compare", "compare.compare", "measure drafters on the same prompts"))
    push = command("push", "push.push", "upload an experiment's drafter to the hub")
    push.add_argument("name", metavar="NAME")
    push.add_argument("repo", metavar="REPO", help="as owner/name")
    push.add_argument("--public", action="store_true", help="a new repository is otherwise private")
    return top


def _compare_options(compare: argparse.ArgumentParser) -> None:
    add = compare.add_argument
    started = [name for name in engines_with("serves") if ENGINES[name].is_program]
    add(
        "drafters", nargs="+", metavar="DRAFTER", help="a folder, a hub id, or an experiment's name"
    )
    add("--target", required=True, help="a folder, or a hub id with an optional @revision")
    add("--prompts", nargs="+", default=["bundled"], metavar="FILE", help="or the bundled ones")
    add("--json", action="store_true", dest="as_json")
    add("--engine", choices=started, help="also time them in this server")
    add("--engine-command", metavar="PROGRAM", help="your own; otherwise one is installed")
    add = compare.add_argument_group("as the settings of the same names").add_argument
    for flag in ("--max-prompts", "--max-new-tokens"):
        add(flag, type=int, metavar="N")
    for flag in ("--concurrency", "--draft-lengths"):
        add(flag, type=int, nargs="+", metavar="N")
    for flag in ("--thinking", "--trust-remote-code"):
        add(flag, action="store_true")
    add("--baselines", nargs="+", metavar="NAME")
    add("--temperature", type=float, metavar="T")
    add("--chat-template", metavar="FILE")
    add("--dtype", choices=["bfloat16", "float32"])


def _version() -> str:
    return next((found.version for found in distributions(name="dflash-workflow")), "unknown")


def main() -> None:
    options = vars(parser().parse_args())
    module, function = options.pop("function").split(".")  # so that few import torch
    try:
        getattr(importlib.import_module(f"dflash.commands.{module}"), function)(**options)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        if not (message := explain(error)) and not isinstance(error, OSError):
            raise
        sys.exit(f"Error: {message or error}")


if __name__ == "__main__":
    main()
