"""The Ray actor that starts, restarts and stops servers so that the cluster matches a plan.

Ray's autoscaler never removes a node that has an actor. So unused servers are stopped, all but one,
and are started again when a loader connects to a server that still runs.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from feedline.ray._plan import Node, Plan, live_nodes
from feedline.ray._server_actor import Report, ServerActor
from feedline_protocol.backoff import Backoff
from feedline_protocol.keys import ClientKey

log = logging.getLogger("feedline")

_POLL_INTERVAL_SECONDS = 0.5
_STOP_TIMEOUT_SECONDS = 30
# Servers reserve no GPUs, so that trainers can reserve them all. Ray hides unreserved GPUs from an
# actor unless this variable is set.
_SEE_ALL_GPUS = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
_RemoteServerActor = ray.remote(ServerActor)


@dataclass(frozen=True)
class ServerState:
    """One server of a group, as `Servers.states` reports it.

    Attributes:
        node_id: The Ray id of the server's node.
        node_ip: That node's IP address.
        address: Where the server listens; None while it is starting, down or idle.
        failures: How many times it has died or failed to start.
        error: Why it last failed; None once it serves again.
        failed_to_start: Whether that failure came before the server was ready.
        idle: Whether it was stopped because it had no client, so that its node can be removed.
    """

    node_id: str
    node_ip: str
    address: str | None = None
    failures: int = 0
    error: str | None = None
    failed_to_start: bool = False
    idle: bool = False


class _Replica:
    """One planned server, which is restarted with exponential backoff whenever it dies."""

    def __init__(self, node: Node, flags: list[str]) -> None:
        self.state = ServerState(node.id, node.ip)
        self.clients, self.is_autoscaled = 0, True
        self._flags = flags
        self._actor: Any = None
        self._pending_call: Any = None
        self._on_reply: Callable[[Any], None] = self._on_started
        self._backoff, self._next_start = Backoff(), 0.0
        self._last_used = time.monotonic()
        self._address_to_reuse: str | None = None

    def poll(self, cpus: int, key: ClientKey | None, key_files: Mapping[str, bytes]) -> None:
        """Start the server if that is due, or check on it. Never blocks."""
        if self._actor is None:
            if not self.state.idle and time.monotonic() >= self._next_start:
                self._start(cpus, key_files)
        elif ray.wait([self._pending_call], timeout=0)[0]:
            try:
                self._on_reply(ray.get(self._pending_call))
            except RayError as error:
                self._record_failure(str(getattr(error, "cause", error)))
            if self.state.address:
                self._pending_call = self._actor.report.remote(self.state.address, key)
                self._on_reply = self._on_report

    def stop_if_unused(self, seconds: float) -> None:
        if self.state.address and time.monotonic() - self._last_used > seconds:
            # Loaders that were given a fixed list of addresses must find the server again.
            self._address_to_reuse = self.state.address
            self.state = replace(self.state, address=None, idle=True)
            self._pending_call, self._on_reply = self._actor.stop.remote(), self._on_stopped

    def wake(self) -> None:
        self.state, self._last_used = replace(self.state, idle=False), time.monotonic()

    def stop(self) -> None:
        if self._actor is not None:
            if self.state.address:
                with suppress(RayError):
                    ray.get(self._actor.stop.remote(), timeout=_STOP_TIMEOUT_SECONDS)
            ray.kill(self._actor)

    def _start(self, cpus: int, key_files: Mapping[str, bytes]) -> None:
        flags = self._flags
        if address := self._address_to_reuse:
            flags = [f"--bind={address}" if flag.startswith("--bind=") else flag for flag in flags]
        self._address_to_reuse = None
        on_node = NodeAffinitySchedulingStrategy(self.state.node_id, soft=False)
        self._actor = _RemoteServerActor.options(
            scheduling_strategy=on_node, num_cpus=cpus, runtime_env=_SEE_ALL_GPUS
        ).remote()
        self._pending_call = self._actor.start.remote(flags, key_files)
        self._on_reply = self._on_started

    def _on_started(self, address: str) -> None:
        self.state = replace(self.state, address=address, error=None, failed_to_start=False)
        self.clients, self._last_used = 0, time.monotonic()
        self._backoff.reset()

    def _on_report(self, report: Report) -> None:
        self.is_autoscaled = report.is_autoscaled
        if report.clients != 0:
            self._last_used = time.monotonic()
        if report.clients is not None:
            self.clients = report.clients

    def _on_stopped(self, _: None) -> None:
        ray.kill(self._actor)
        self._actor = None

    def _record_failure(self, error: str) -> None:
        log.warning("The server on %s has failed. %s", self.state.node_ip, error)
        self.state = replace(
            self.state,
            address=None,
            failures=self.state.failures + 1,
            error=error,
            failed_to_start=self._on_reply == self._on_started,
        )
        ray.kill(self._actor)
        self._actor, self._next_start = None, time.monotonic() + self._backoff.next_pause()


class Supervisor:
    """Keeps the servers of a `Plan` running.

    Do not rename the public methods: a detached supervisor outlives its Ray job, so a newer
    Feedline may call a supervisor that an older release started.
    """

    def __init__(self, plan: Plan, key: ClientKey | None, key_files: Mapping[str, bytes]) -> None:
        self._plan, self._key, self._key_files = plan, key, key_files
        self._replicas: dict[tuple[str, int], _Replica] = {}
        self._stop_threads: list[threading.Thread] = []
        self._lock = threading.RLock()
        self._reconcile()
        threading.Thread(target=self._run, daemon=True).start()

    def key(self) -> ClientKey | None:
        return self._key

    def states(self) -> list[ServerState]:
        return [replica.state for replica in self._replicas.copy().values()]

    def choose(self, name: str, is_wanted: bool) -> None:
        with self._lock:
            self._plan.choose(name, is_wanted)
            self._reconcile()

    def wake(self) -> None:
        """Start the idle servers, and restart every server's idle timeout."""
        with self._lock:
            for replica in self._replicas.values():
                replica.wake()

    def stop(self) -> None:
        with self._lock:
            self._plan.everywhere, self._plan.choices = False, {}
            self._reconcile()
            for thread in self._stop_threads:
                thread.join()

    def _run(self) -> None:
        while True:
            time.sleep(_POLL_INTERVAL_SECONDS)
            try:
                self._reconcile()
            except Exception:
                log.exception("Cannot check the servers. Trying again.")

    def _reconcile(self) -> None:
        with self._lock:
            wanted = {
                (node.id, index): node
                for node in live_nodes()
                for index in range(self._plan.server_count(node))
            }
            self._stop_threads = [thread for thread in self._stop_threads if thread.is_alive()]
            for key in self._replicas.keys() - wanted.keys():
                self._stop_threads.append(threading.Thread(target=self._replicas.pop(key).stop))
                self._stop_threads[-1].start()
            for (node_id, index), node in wanted.items():
                if (node_id, index) not in self._replicas:
                    self._replicas[node_id, index] = _Replica(node, self._plan.flags(node, index))
                replica = self._replicas[node_id, index]
                clients_before = replica.clients
                replica.poll(self._plan.cpus, self._key, self._key_files)
                if replica.clients > clients_before:
                    self.wake()
            self._stop_unused(wanted)

    def _stop_unused(self, nodes: Mapping[tuple[str, int], Node]) -> None:
        timeouts = {
            replica: self._plan.idle_seconds(nodes[key], replica.is_autoscaled)
            for key, replica in self._replicas.items()
        }
        # Keep a working server: one that runs anyway, or else the oldest, which most lists name.
        kept = min(
            timeouts,
            key=lambda replica: (bool(replica.state.error), math.isfinite(timeouts[replica])),
            default=None,
        )
        for replica, seconds in timeouts.items():
            if replica is kept:
                replica.wake()
            else:
                replica.stop_if_unused(seconds)
