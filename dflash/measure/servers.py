"""Starting servers one after another, so that one that fails costs only its own figures."""

import logging
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from dflash.engines.deployment import Deployment
from dflash.engines.engine import Engine, Program
from dflash.errors import UserError
from dflash.measure.load import Measurement, measure_server
from dflash.measure.workload import CHOOSING, CONFIRMING, Workload
from dflash.planning.hashes import short_hash
from dflash.planning.paths import RUN_LOCK
from dflash.system.files import is_locked, write_text

log = logging.getLogger("dflash")


class Tried(NamedTuple):
    deployment: Deployment
    measured: Measurement


@dataclass
class Servers:
    engine: Engine
    program: Program
    workload: Workload
    store: Path  # a folder for the measurements
    weights: str = ""  # a hash of our drafter's files
    reuses: bool = True
    starts: int = 0  # with those whose measurements were reused
    reused_seconds: float = 0.0
    failures: dict[str, UserError] = field(default_factory=dict)  # by the deployment's name
    under_snakemake: bool = field(default_factory=lambda: is_locked(RUN_LOCK))

    @property
    def abilities(self) -> set[str]:
        return self.engine.abilities(self.program)

    def measure(
        self,
        deployment: Deployment,
        halves: Collection[int] = (CHOOSING, CONFIRMING),
        scored: bool = False,
        again: bool = False,
    ) -> Tried | None:
        """Measure a deployment, or take its stored figures. None if its server fails."""
        engine, name = self.engine, deployment.name + ", a second time" * again
        stem = re.sub(r"\W+", "-", name)
        weights = self.weights if deployment.baseline is None else ""
        key = short_hash(engine.command(self.program, deployment), weights, [*halves], scored)
        stored = self.store / f"{stem}-{key}.json"
        self.starts += 1
        if self.reuses and (earlier := _read(stored)):
            self.reused_seconds += earlier.seconds
            return Tried(deployment, earlier)

        log.info("Serving in %s %s: %s.", engine.name, self.program.version, name)
        log_file = engine.logs / f"{engine.name}-{stem}.log"
        try:
            measured = measure_server(
                engine, self.program, deployment, self.workload, log_file, halves, scored
            )
        except UserError as error:
            if self.under_snakemake and not is_locked(RUN_LOCK):  # it ended with the run
                raise
            log.error("Error: %s", error)
            self.failures[name] = error
            return None
        write_text(stored, measured.model_dump_json())
        self.failures.pop(name, None)
        return Tried(deployment, measured)


def _read(path: Path) -> Measurement | None:
    try:
        return Measurement.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return None
