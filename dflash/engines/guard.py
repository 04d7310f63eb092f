"""Runs a command, and ends it and its children with the stage or the run, even after a SIGKILL.

    python -m dflash.engines.guard COMMAND...

The stage holds this process's standard input open, and Snakemake holds the run's lock. The system
lets go of both when their owners die, however that happens. The command gets its secrets here, and
loses them again in its output.
"""

import ctypes
import os
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress

from dflash.planning.paths import RUN_LOCK
from dflash.system.files import is_locked
from dflash.system.secrets import redact, reveal

GRACE_SECONDS = 10.0
PR_SET_PDEATHSIG = 1


def main() -> None:
    under_snakemake = is_locked(RUN_LOCK)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        child = subprocess.Popen(
            [reveal(word) for word in sys.argv[1:]],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,
            preexec_fn=die_with_parent,
        )
    except OSError as error:
        sys.exit(f"Cannot run {sys.argv[1]}: {error.strerror}.")
    relay = threading.Thread(target=_relay, args=(child.stdout,), daemon=True)
    relay.start()
    try:
        while child.poll() is None and (not under_snakemake or is_locked(RUN_LOCK)):
            if select.select([sys.stdin], [], [], 0.1)[0]:
                break
    finally:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(child.pid, signal.SIGTERM)
            child.wait(GRACE_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
    status = child.wait()
    relay.join(GRACE_SECONDS)
    sys.exit(status if status >= 0 else 128 - status)  # as a shell reports a signal


def _relay(output: Iterable[bytes]) -> None:
    for line in output:
        with suppress(OSError):  # a full disk must not hold up the server
            os.write(sys.stdout.fileno(), redact(line.decode(errors="replace")).encode())


def die_with_parent(by: int = signal.SIGKILL) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, by)


if __name__ == "__main__":
    main()
