"""What the Snakefile asks: which inputs a stage needs now, and what to do as a run starts."""

import argparse
import os
import shlex
import signal
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from dflash.catalog.stages import STAGES, stages_with
from dflash.checks.space import space_problems
from dflash.config import Config
from dflash.corpus.identity import identify_servers
from dflash.errors import UserError, explain
from dflash.planning.defaults import Layer, with_shipped_settings
from dflash.planning.experiment import Experiment
from dflash.planning.hashes import short_hash, training_code
from dflash.planning.overlays import parse_config, read_overlay
from dflash.planning.paths import PROGRESS, RESULTS, RUN_LOCK, SAVED, STAGE_LOCK, check_not_followed
from dflash.planning.privacy import protect_earlier_work
from dflash.planning.records import BenchRecord, TrainRecord, ValidateRecord
from dflash.planning.resume import plan_run
from dflash.planning.sweep import plan_sweep
from dflash.repair import repair
from dflash.runtime import slurm
from dflash.system import machine
from dflash.system.files import is_locked, try_lock
from dflash.system.progress import last_error


class Stages:
    def __init__(self, settings: Mapping[str, Any], snakemake: Any) -> None:
        """Plan the experiment of these settings. `snakemake` is the Snakefile's `workflow`."""
        self.snakemake, self.points = snakemake, list[Experiment]()
        try:
            layers = _layers(snakemake)
            config = with_shipped_settings(parse_config(settings), layers)
            check_not_followed(config.name)
            self.saved = RESULTS / config.name / SAVED
            if snakemake.remote_exec:  # a cluster job keeps the keys of the machine that sent it
                self.experiment = Experiment.model_validate_json(self.saved.read_bytes())
            else:
                self._plan(config)
                is_alive = is_locked(RUN_LOCK) or is_locked(STAGE_LOCK)
                if not (is_alive or snakemake.output_settings.dryrun):
                    forced = _forced_rules(sys.argv[1:])
                    rewrites = not forced.isdisjoint(("prepare", "generate", "all"))
                    if identify_servers(self.points or [self.experiment], rewrites):
                        self._plan(config)
                    for experiment in (self.experiment, *self.points):
                        protect_earlier_work(experiment)
                    repair(self.experiment, "export" in forced)
                    for point in self.points:
                        repair(point)
                    if not all(p.paths.marker("report").exists() for p in self.points):
                        self.experiment.paths.clear_home_markers("sweep")
        except (UserError, OSError) as error:
            sys.exit(f"Error: {explain(error) or error}")
        self.paths = self.experiment.paths
        if not snakemake.remote_exec:
            self._warn_of_new_code()
        # Each stage takes them all. --dag and --report are given none.
        self.cores = snakemake.cores if snakemake.resource_settings.cores else 1

    @property
    def goals(self) -> list[Path]:
        paths = self.paths
        if self.experiment.points:
            return [paths.marker("sweep")]
        return [*map(paths.marker, ("train", "export", "report")), paths.home / "report.html"]

    @property
    def bench_inputs(self) -> list[Path]:
        """The input files of the bench rule.

        They include the export's own files, so that bench measures them again if they are changed.
        """
        paths, bench = self.paths, self.experiment.config.bench
        files = [paths.drafter / "config.json", paths.drafter / "model.safetensors"]
        gguf = [paths.drafter_gguf] * (bench.reads_gguf and paths.drafter_gguf.exists())
        return [paths.marker("export"), paths.marker("evaluate"), *files, *gguf]

    def needs(self, stage: str) -> Callable[[Any], list[Path]]:
        """A stage's input function: the markers of the stages it needs, while it has work to do.

        Its key already holds all that it depends on. If they stayed inputs, checking a new machine
        or capturing deleted shards again would make Snakemake redo finished training.
        """
        others = self.experiment.needs(stage)
        return lambda _: [self.paths.marker(other) for other in others if self._pending(stage)]

    def key(self, stage: str) -> str:
        """A stage's cache key, for its rule's params.

        With a result named as Snakemake's target, a missing input alone reruns nothing.
        """
        return self.experiment.keys[stage]

    def devices(self, every_node: bool = False, wanted: bool = True) -> dict[str, int | str]:
        """The Slurm resources of a stage. With `mpi` the executor leaves calling srun to it."""
        gpus, nodes = self.experiment.gpus, self.experiment.config.topology.nodes
        asked: dict[str, int | str] = {"gres": f"gpu:{gpus}", "tasks_per_gpu": 0} if gpus else {}
        if every_node and nodes > 1:
            asked |= {"nodes": nodes, "tasks": nodes, "mpi": "srun"}
        return asked if wanted else {}

    def command(self, stage: str) -> str:
        """The shell command that runs a stage with this interpreter.

        It replaces the shell, so that signals reach the stage.
        """
        words = [sys.executable, "-m", f"dflash.{stage}", "--experiment", str(self.saved)]
        return f"exec {shlex.join(words)}"

    def start(self) -> None:
        """Refuse a second run, and leave the experiment where the stages read it."""
        try:
            STAGE_LOCK.parent.mkdir(parents=True, exist_ok=True)
            self._lock = try_lock(RUN_LOCK)
            if not self._lock or is_locked(STAGE_LOCK):
                raise UserError(
                    f"Another run is alive in {Path.cwd()}. Wait for it, or stop it with Ctrl-C "
                    "or SIGTERM; it saves first."
                )
            PROGRESS.unlink(missing_ok=True)
            for experiment in (*self.points, self.experiment):
                experiment.model_copy(update={"forced": self._forced()}).save()
        except (UserError, OSError) as error:
            sys.exit(f"Error: {explain(error) or error}")
        if self.snakemake.executor_plugin.name == "slurm":
            slurm.watch_jobs()
            # As after Ctrl-C, the executor cancels its job, and Slurm passes SIGTERM on.
            signal.signal(signal.SIGTERM, signal.default_int_handler)
        else:
            _pass_on_sigterm()

    def check_bench(self) -> None:
        """Fail the run if a server failed in bench, though the report has been written."""
        for experiment in self.points or [self.experiment]:
            record = BenchRecord.load(experiment.paths.marker("bench"))
            if record and record.failed:
                advice = record.advice(experiment.paths)
                sys.exit(f"Error: {experiment.config.name} has its report, but: {advice}")

    def recall_error(self) -> None:
        """Print the failed stage's error again, under Snakemake's own account of the failure."""
        if error := last_error(self.paths.home / "logs", self.saved):
            print("\n[{}] {}\n".format(*error), file=sys.stderr)

    def _plan(self, config: Config) -> None:
        self.experiment = _rechecked(plan_run(config, _goal(sys.argv[1:])))
        self.points = [_rechecked(point) for point in plan_sweep(config, self.experiment)]
        if self.points:
            names = [point.config.name for point in self.points]
            key = short_hash(names, [point.keys["report"] for point in self.points])
            update = {"points": names, "keys": self.experiment.keys | {"sweep": key}}
            self.experiment = self.experiment.model_copy(update=update)

    def _pending(self, stage: str) -> bool:
        output = self.paths.record(stage)
        if stage in self._forced() or not output.exists():
            return True
        if stage == "evaluate":  # one key can be trained twice, with different rounding
            trained = self.paths.marker("train")
            stale = self._pending("train") or not trained.exists()
            return stale or trained.stat().st_mtime > output.stat().st_mtime
        return False

    def _forced(self) -> list[str]:
        """The stages that -R, -f or -F names, and those that use their results."""
        dag = self.snakemake.dag_settings  # not set until the Snakefile has been read
        if self.snakemake.remote_exec or dag is None:
            return self.experiment.forced
        named = [*dag.forcerun, *(dag.targets if dag.forcetargets else [])]
        words = {os.path.normpath(word) for word in named}
        chain = stages_with("passes_on")
        hit = [dag.forceall or bool({s, str(self.paths.marker(s))} & words) for s in chain]
        return chain[hit.index(True) :] if any(hit) else []

    def _warn_of_new_code(self) -> None:
        with suppress(UserError):  # not trained yet
            if TrainRecord.read(self.paths).code not in (None, training_code()):
                print(
                    "The training code has changed since this drafter was trained. "
                    "To train it again, add `-R train`.",
                    file=sys.stderr,
                )


def _rechecked(experiment: Experiment) -> Experiment:
    """The experiment, with a new key for validate if the disk is short or a GPU is busy.

    No key holds either condition, so this is what makes validate run again.
    """
    with suppress(UserError):  # it has yet to run
        busy = any(gpu.is_busy for gpu in machine.visible_gpus()[: experiment.gpus])
        checked = ValidateRecord.read(experiment.paths)
        if busy or space_problems(experiment, checked.target, checked.engines):
            again = {"validate": short_hash(experiment.keys["validate"], "short")}
            return experiment.model_copy(update={"keys": experiment.keys | again})
    return experiment


def _layers(snakemake: Any) -> list[Layer]:
    """The settings that Snakemake stacks, in order. Refuses a file that it would misread."""
    given = snakemake.config_settings
    first = [path for path in map(Path, snakemake.configfiles) if path not in given.configfiles]
    files = [(path, read_overlay(path)) for path in [*first, *given.configfiles]]
    return [*files, (None, given.config or {})]


def _forced_rules(words: list[str]) -> set[str]:
    """The rules that the command line forces with -R or -f, and "all" for -F.

    Snakemake does not say until the Snakefile has been read.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--forcerun", "-R", nargs="*", default=[])
    parser.add_argument("--forceall", "-F", action="store_true")
    parser.add_argument("--force", "-f", action="store_true")
    options, targets = parser.parse_known_args(words)
    return {*options.forcerun, *targets * options.force, *["all"] * options.forceall}


def _goal(words: list[str]) -> str:
    """The last stage that the command line asks for. The checks alone stand for a whole run."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--forcerun", "-R", nargs="*")
    rest = parser.parse_known_args(words)[1]
    named = [stage for stage in STAGES if stage in rest and stage not in ("validate", "warmup")]
    return named[-1] if named and "all" not in rest[:1] else "report"


def check_configfiles(words: list[str]) -> None:
    """Exit with a clear message if a --configfile is missing or cannot be read.

    The default profile calls this with the command line, and so do users' copies of it.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--configfile", "--configfiles", nargs="*", type=Path, default=[])
    for path in parser.parse_known_args(words)[0].configfile:
        if not path.is_file():
            sys.exit(
                f"Error: there is no config {path}. To name a rule, put it before --configfile."
            )
        try:
            if "\0" in path.read_text(encoding="utf-8"):
                raise UnicodeError
        except (OSError, UnicodeError):
            sys.exit(f"Error: {path} cannot be read as UTF-8, which is all that Snakemake reads.")
        try:
            read_overlay(path)  # Snakemake would name neither the file nor the line
        except UserError as error:
            sys.exit(f"Error: {error}")


def _pass_on_sigterm() -> None:
    """Forward SIGTERM from Snakemake to its running stages.

    Snakemake only stops starting jobs, and would let days of training run on.
    """
    snakemakes_own = signal.getsignal(signal.SIGTERM)

    def pass_on(number: int, frame: Any) -> None:
        for stage in psutil.Process().children():
            with suppress(psutil.NoSuchProcess):
                stage.terminate()
        if callable(snakemakes_own):
            snakemakes_own(number, frame)

    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, pass_on)
