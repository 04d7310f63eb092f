"""One vLLM server on a private socket, which is started again if it dies."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from dflash.engines.address import private_socket
from dflash.engines.http import RequestFailure, is_healthy
from dflash.engines.process import Process, start_server
from dflash.engines.vllm import VllmClient
from dflash.engines.vllm_launch import Launch
from dflash.errors import STOPPED, UserError

log = logging.getLogger(__name__)

HEALTH_SECONDS = 60.0  # a server under full load may be slow to say that it is well
LOOK_SECONDS = 10.0
REMEDY = (
    "If memory ran out, raise target.tensor_parallel, or add a lower --max-num-seqs or "
    "--gpu-memory-utilization to engines.vllm.args. To do without vLLM, set target.engine and "
    "capture.engine to builtin. Finished work is kept."
)


class Replica:
    def __init__(
        self, launch: Launch, command: list[str], stage: str, tick: Callable[[], None]
    ) -> None:
        """Returns once it is ready. `tick` is called whenever its work is seen to move."""
        self.launch, self.command, self.tick = launch, command, tick
        self.name, self._log_name = f"vLLM replica {launch.number}", f"vllm-{stage}-{launch.number}"
        self._held = ExitStack()
        self.address = self._held.enter_context(private_socket(launch.spool))
        self.url, self.restarts = self.address.url, 0
        self.client = VllmClient(self.url)
        self._reviving, self._error = threading.Lock(), ""
        self._looked_at, self._written = time.monotonic(), 0.0
        with self._held:
            self.process = self._start(lambda: None)  # a rank's start-up has its own time limit
            self._held = self._held.pop_all()

    def revive(self) -> None:
        """For any thread whose request has failed. Returns once the server is well."""
        with self._reviving:
            if self._error:
                raise UserError(self._error)
            if is_healthy(self.url, HEALTH_SECONDS):
                return
            self.process.close()
            allowed = self.launch.experiment.config.topology.restarts
            try:
                if self.restarts == allowed:
                    raise self.failure(f"died, after all {allowed} of topology.restarts")
                self.restarts += 1
                log.warning(
                    "%s died: see %s. Restart %d of %d.",
                    *(self.name, self.process.log_file, self.restarts, allowed),
                )
                self.process = self._start(self.tick)
            except UserError as error:
                self._error = str(error)
                raise

    def watch(self) -> None:
        """Long replies may all be unfinished for a long time, so ask what it has written."""
        if time.monotonic() - self._looked_at > LOOK_SECONDS:
            self._looked_at = time.monotonic()
            with suppress(RequestFailure):
                before, self._written = self._written, self.client.tokens_written()
                if self._written != before:
                    self.tick()

    def failure(self, what: str) -> UserError:
        return self.process.failure(f"{self.name} {what}", REMEDY)

    def close(self) -> None:
        self._error = self._error or STOPPED
        self.process.close()
        self._held.close()

    def _start(self, on_poll: Callable[[], None]) -> Process:
        again = f"-restart-{self.restarts}" * bool(self.restarts)
        log_file = self.launch.logs / f"{self._log_name}{again}.log"
        return start_server(
            self.name, self.command, self.address, log_file, REMEDY, self.launch.env, on_poll
        )
