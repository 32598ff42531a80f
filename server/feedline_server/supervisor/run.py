"""Running a server as one process, or as a supervisor with a process for each GPU."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from feedline_protocol.errors import ServerError
from feedline_protocol.recipe import Recipe
from feedline_server.lifecycle import catch_stop_signals, raise_open_file_limit
from feedline_server.monitoring.metrics import MetricsServer
from feedline_server.monitoring.status import combine
from feedline_server.net.auth import Keyring
from feedline_server.net.listeners import Listeners
from feedline_server.net.supervisor_link import Assignment, Reply
from feedline_server.options import ServerOptions, host_and_port
from feedline_server.supervisor.plan import find_gpus, options_for
from feedline_server.supervisor.process import SupervisedProcess

log = logging.getLogger("feedline")

_TICK_SECONDS = 0.1
# What a process gets for exiting, after its drain.
_EXIT_SECONDS = 2.0


def run_server(
    options: ServerOptions,
    on_ready: Callable[[list[str]], None],
    should_stop: Callable[[], bool] = lambda: False,
    named_recipes: Mapping[str, Recipe] | None = None,
    private_folder: str | None = None,
) -> int:
    """Serve until SIGINT, SIGTERM or `should_stop`, then drain, and return the exit status.

    Call it on the main thread. `private_folder` is the folder of a private server's owner.
    """
    if gpus := find_gpus(options.device):
        supervisor = Supervisor(options, named_recipes or {}, private_folder)
        supervisor.run(gpus, on_ready, should_stop)
        return 0
    if gpus is not None:
        options = replace(options, device="auto")
    # Imported here, because a supervisor has no use for DALI.
    from feedline_server.app import serve

    return serve(options, on_ready, should_stop, named_recipes, None, private_folder)


class Supervisor:
    def __init__(
        self,
        options: ServerOptions,
        named_recipes: Mapping[str, Recipe],
        private_folder: str | None,
    ) -> None:
        self._options = options
        self._named_recipes = {name: recipe.to_dict() for name, recipe in named_recipes.items()}
        self._private_folder = private_folder
        self._processes: list[SupervisedProcess] = []
        self._metrics: MetricsServer | None = None
        self._status: dict[str, Any] | None = None
        self._is_ready = self._is_draining = False
        self._started_at = time.monotonic()

    def run(
        self,
        gpus: dict[int, str],
        on_ready: Callable[[list[str]], None],
        should_stop: Callable[[], bool],
    ) -> None:
        """Raises if any GPU's process fails before it first serves."""
        signals = catch_stop_signals()
        raise_open_file_limit()
        with ExitStack() as stack:
            if self._options.metrics:
                self._metrics = MetricsServer(*host_and_port(self._options.metrics))
                stack.callback(self._metrics.close)
                log.info("Metrics at %s/metrics", self._metrics.url)
            listeners = stack.enter_context(closing(Listeners(self._options)))
            addresses = listeners.open_shared()
            for assignment in self._assign(gpus, listeners, addresses):
                process = stack.enter_context(closing(SupervisedProcess(assignment, self._reply)))
                self._processes.append(process)
                process.start()
            stack.callback(self._drain, signals)
            while not (signals or should_stop()):
                for process in self._processes:
                    if process.error and not process.has_served:
                        raise ServerError(process.error)
                    process.restart_if_due()
                if not self._is_ready and all(process.has_served for process in self._processes):
                    self._is_ready = True
                    self._publish_status()
                    on_ready(addresses)
                self._tick()
        log.info("Stopped")

    def _assign(
        self, gpus: dict[int, str], listeners: Listeners, shared: list[str]
    ) -> list[Assignment]:
        options, first_port = self._options, self._options.first_gpu_port
        key = Keyring(Path(options.keys)).server_key() if options.keys else None
        opened = {
            gpu: listeners.open_own(shared, gpu, uuid, first_port and first_port + number)
            for number, (gpu, uuid) in enumerate(gpus.items())
        }
        assign = partial(
            Assignment,
            named_recipes=self._named_recipes,
            server_key=key,
            processes=tuple(process for process, _ in opened.values()),
            private_folder=self._private_folder,
        )
        assignments = []
        for gpu, (_, own) in opened.items():
            log.info("The process of GPU %d also listens on %s", gpu, ", ".join(own))
            assignments.append(
                assign(
                    gpu=gpu,
                    options=asdict(options_for(options, gpu, len(gpus))),
                    listeners=listeners.descriptors([*shared, *own]),
                    socket_name=f"{shared} {gpu}",
                )
            )
        return assignments

    def _reply(self) -> Reply:
        return Reply(self._status, should_stop=self._is_draining)

    def _tick(self) -> None:
        time.sleep(_TICK_SECONDS)
        for process in self._processes:
            # Ticks are counted instead of read from a clock, so that the processes of a job that
            # was suspended do not seem stuck.
            process.watch(_TICK_SECONDS)
        self._publish_status()

    def _publish_status(self) -> None:
        processes = self._processes
        earlier = sum((process.earlier_counters for process in processes), Counter[str]())
        is_down = not self._is_draining and all(each.state != "serving" for each in processes)
        self._status = {
            **combine([process.status for process in processes if process.status], earlier),
            "hw_decoder_load": self._options.hw_decoder_load,
            "draining": self._is_draining,
            "failure": "starting" if not self._is_ready else "down" if is_down else None,
            "named_recipes": list(self._named_recipes),
            "uptime_seconds": time.monotonic() - self._started_at,
            "processes": [process.describe() for process in processes],
        }
        if self._metrics is not None:
            self._metrics.update(self._status)

    def _drain(self, signals: list[int]) -> None:
        self._is_draining = True
        self._publish_status()
        for process in self._processes:
            if process.status is None:
                process.kill()
        deadline = time.monotonic() + self._options.drain_timeout + _EXIT_SECONDS
        while any(each.is_running for each in self._processes) and time.monotonic() < deadline:
            self._tick()
            if len(signals) > 1:
                signals.clear()
                deadline = min(deadline, time.monotonic() + _EXIT_SECONDS)
                for process in self._processes:
                    process.interrupt_drain()
