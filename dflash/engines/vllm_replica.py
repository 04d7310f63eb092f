"""One vLLM server on a private socket, which is started again if it dies."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from dflash.config import ServerConfig
from dflash.engines.address import private_socket
from dflash.engines.http import Connection, RequestFailure
from dflash.engines.process import Process, start_server
from dflash.engines.remote import ServerPool
from dflash.engines.vllm_launch import MODEL, Launch
from dflash.errors import STOPPED, UserError
from dflash.planning.engines import CACHE_IN_FLIGHT
from dflash.tokens.template import Template

log = logging.getLogger(__name__)

HEALTH_SECONDS = 60.0  # a server under full load may be slow to say that it is well
LOOK_SECONDS = 10.0
TOKENS_WRITTEN = "vllm:generation_tokens_total"
QUEUED = 1.25  # requests in flight for each that is decoded, so that one always waits its turn
NEVER = 10**7  # seconds; the supervisor notices a replica that hangs
REMEDY = (
    "If memory ran out, raise target.tensor_parallel, or add a lower --max-num-seqs or "
    "--gpu-memory-utilization to engines.vllm.args. To do without vLLM, set target.engine and "
    "capture.engine to builtin. Finished work is kept."
)


class Replica:
    def __init__(self, launch: Launch, command: list[str]) -> None:
        """Start the server, and return once it is ready."""
        place = launch.place
        self.launch, self.command, self.tick = launch, command, place.tick
        self.name, self._log_name = (
            f"vLLM replica {place.number}",
            f"vllm-{place.stage}-{place.number}",
        )
        self._held = ExitStack()
        self.address = self._held.enter_context(private_socket(place.spool))
        self.url, self.restarts = self.address.url, 0
        self.server = launch.server(self.url)
        self._reviving, self._error = threading.Lock(), ""
        self._looked_at, self._written = time.monotonic(), 0.0
        with self._held:
            self.process = self._start(lambda: None)  # a rank's start-up has its own time limit
            self._held = self._held.pop_all()

    def revive(self) -> None:
        """Restart the server if it has died, and return once it is healthy.

        Any thread whose request has failed may call this.
        """
        with self._reviving:
            if self._error:
                raise UserError(self._error)
            if Connection(self.url, timeout=HEALTH_SECONDS).is_healthy():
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
        """Report progress if the server's count of generated tokens has changed.

        Finished replies are not enough, since long ones may all be unfinished for a long time.
        """
        if time.monotonic() - self._looked_at > LOOK_SECONDS:
            self._looked_at = time.monotonic()
            with suppress(RequestFailure):
                written = (s.value for s in self.server.metrics() if s.name == TOKENS_WRITTEN)
                before, self._written = self._written, sum(written)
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


class ReplicaPool(ServerPool):
    """A server pool that generates text on one vLLM replica."""

    def __init__(self, replica: Replica) -> None:
        self.replica, experiment = replica, replica.launch.experiment
        concurrency = int(QUEUED * replica.launch.sequences)
        settings = ServerConfig(concurrency=concurrency, timeout_seconds=NEVER)
        settings.url = replica.url  # a socket, which a config could not name
        template = Template.load(experiment.target_folder, experiment.config.target)
        super().__init__(settings, MODEL, template, experiment.target_shape.vocab_size)
        self.capacity = int(CACHE_IN_FLIGHT * (replica.server.kv_cache_tokens() or 0))

    def revive(self) -> None:
        self.replica.revive()

    def poll(self) -> None:
        self.replica.watch()
