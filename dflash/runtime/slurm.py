"""Requeueing a stage's Slurm job, so that it outlasts time limits and pre-emption.

Left alone, Snakemake's Slurm executor would spend one of its few retries on each time limit, and
wait for ever for a job that a pre-emption has cancelled. A requeued job keeps its number, so the
executor sees neither.
"""

import logging
import os
import re
import signal
import subprocess
import threading
import time
from pathlib import Path

log = logging.getLogger(__name__)

SUBMITTED = "DFLASH_SLURM_JOB"  # marks the jobs that the workflow submits, unlike the user's own
MARGIN_SECONDS = 300.0  # before the time limit, to finish a step and save; at most a quarter of it
POLL_SECONDS = 20.0


def watch_jobs() -> None:
    """Start a thread that requeues this folder's pre-empted jobs.

    Call it on the login node, before the first job is submitted.
    """
    os.environ |= {SUBMITTED: "1", "SBATCH_REQUEUE": "1"}
    earlier = _jobs("all")

    def watch() -> None:
        while True:
            time.sleep(POLL_SECONDS)
            for job in _jobs("PREEMPTED") - earlier:
                if _ask("scontrol", "requeue", job) is None:
                    print(f"Job {job} was pre-empted. Stop this run, and start it again.")
                    earlier.add(job)

    threading.Thread(target=watch, daemon=True).start()


class TimeLimit:
    """A timer in a Slurm job that stops the stage, by SIGTERM, while there is time to save."""

    def __init__(self) -> None:
        self.job = os.environ.get("SLURM_JOB_ID", "") if SUBMITTED in os.environ else ""
        self.started, self.is_near = time.time(), False
        if self.job:
            threading.Thread(target=self._watch, daemon=True).start()

    def requeue(self, folder: Path) -> None:
        """Requeue a job that is near its time limit, if the stage stored something in `folder`.

        Without that condition, it could come back for ever.
        """
        if not self.is_near:
            return
        stored = (path for path in folder.glob("*") if path.name != "metrics.jsonl")
        if any(path.stat().st_mtime > self.started for path in stored):
            log.info("Requeueing job %s, to go on from there.", self.job)
            _ask("scontrol", "requeue", self.job)
        else:
            log.error("Nothing was saved within the time limit. Raise `runtime` in the profile.")

    def _watch(self) -> None:
        """Sleep until the job's time limit is near, and then send this process SIGTERM.

        It asks Slurm again when the time has come, since a limit can be extended.
        """
        while times := _ask("squeue", "--noheader", f"--jobs={self.job}", "--format=%l %L"):
            if not re.fullmatch(r"[\d:-]+ [\d:-]+", times):
                return  # it has no limit
            limit, left = map(_seconds, times.split())
            if (spare := left - min(MARGIN_SECONDS, limit / 4)) <= 0:
                log.info("The job's time limit is near.")
                self.is_near = True
                os.kill(os.getpid(), signal.SIGTERM)
                return
            time.sleep(spare)


def _seconds(text: str) -> int:
    """Parse Slurm's [[days-]hours:]minutes:seconds into seconds."""
    parts = reversed(text.replace("-", ":").split(":"))
    return sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))


def _jobs(states: str) -> set[str]:
    """The ids of this working folder's Slurm jobs that are in these states."""
    listing = _ask("squeue", "--me", "--noheader", f"--states={states}", "--format=%i %Z") or ""
    pairs = (line.partition(" ")[::2] for line in listing.splitlines())
    return {job for job, folder in pairs if Path(folder) == Path.cwd()}


def _ask(*words: str) -> str | None:
    """The output of a Slurm command, or None if it fails: the controller may be busy or refuse."""
    try:
        said = subprocess.run(words, capture_output=True, text=True, check=True, timeout=120)
    except (OSError, subprocess.SubprocessError):
        return None
    return said.stdout.strip()
