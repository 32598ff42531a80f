"""The Ray actor that starts, restarts and stops servers so that the cluster matches a plan.

Ray's autoscaler never removes a node that has an actor. So unused servers are stopped, all but one,
and are started again when a loader asks for addresses or connects to a server that still runs.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from feedline.ray._plan import Node, Plan, live_nodes
from feedline.ray._server_actor import ServerActor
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
        idle: Whether it was stopped because it had no client, and is not yet up again.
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
        self.clients = 0
        self._flags = flags
        self._actor: Any = None
        self._pending_call: Any = None
        self._on_reply: Callable[[Any], None] = self._on_started
        self._backoff, self._next_start = Backoff(), 0.0
        self._is_needed, self._last_used = True, time.monotonic()
        self._address_to_reuse: str | None = None

    def poll(self, cpus: int, key: ClientKey | None, key_files: Mapping[str, bytes]) -> None:
        """Start the server if that is due, or check on it. Never blocks."""
        if self._actor is None:
            if self._is_needed and time.monotonic() >= self._next_start:
                self._start(cpus, key_files)
        elif ray.wait([self._pending_call], timeout=0)[0]:
            try:
                self._on_reply(ray.get(self._pending_call))
            except RayError as error:
                self._record_failure(str(getattr(error, "cause", error)))
            if self.state.address:
                self._pending_call = self._actor.count_clients.remote(self.state.address, key)
                self._on_reply = self._on_count

    def stop_if_unused(self, seconds: float) -> None:
        """Also stops the attempts to restart a failing server, which would keep its node too."""
        if time.monotonic() - self._last_used < seconds:
            return
        if self.state.address:
            # Loaders that were given a fixed list of addresses must find the server again.
            self._address_to_reuse = self.state.address
            self.state = replace(self.state, address=None, idle=True)
            self._pending_call, self._on_reply = self._actor.stop.remote(), self._on_stopped
        self._is_needed = False

    def wake(self) -> None:
        """Restart the idle timeout, and let `poll` start the server if it is down."""
        self._is_needed, self._last_used = True, time.monotonic()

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
        on_node = NodeAffinitySchedulingStrategy(self.state.node_id, soft=False)
        self._actor = _RemoteServerActor.options(
            scheduling_strategy=on_node, num_cpus=cpus, runtime_env=_SEE_ALL_GPUS
        ).remote()
        self._pending_call = self._actor.start.remote(flags, key_files)
        self._on_reply = self._on_started

    def _on_started(self, address: str) -> None:
        self.state = replace(
            self.state, address=address, error=None, failed_to_start=False, idle=False
        )
        self.clients, self._address_to_reuse = 0, None
        self._backoff.reset()
        self.wake()

    def _on_count(self, clients: int | None) -> None:
        if clients != 0:
            self.wake()
        if clients is not None:
            self.clients = clients

    def _on_stopped(self, _: None) -> None:
        ray.kill(self._actor)
        self._actor = None

    def _record_failure(self, error: str) -> None:
        log.warning("The server on %s has failed. %s", self.state.node_ip, error)
        # An idle server's port may be taken by now, so it gets another attempt on a free port.
        was_idle, self._address_to_reuse = self._address_to_reuse is not None, None
        self.state = replace(
            self.state,
            address=None,
            failures=self.state.failures + 1,
            error=error,
            failed_to_start=self._on_reply == self._on_started and not was_idle,
            idle=was_idle,
        )
        ray.kill(self._actor)
        self._actor, self._next_start = None, time.monotonic() + self._backoff.next_pause()


class Supervisor:
    """Keeps the servers of a `Plan` running.

    Do not add, remove or rename methods. A detached supervisor outlives its Ray job, so its callers
    may be of another release. Ray looks up each method, even a private one, in the caller's copy of
    this class, and the supervisor crashes on a call of a method that it lacks.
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

    def states(self, wakes: bool = True) -> list[ServerState]:
        """By default this also starts idle servers, since loaders and `wait` of 0.1.0 need them."""
        replicas = self._replicas.copy().values()
        if wakes:
            _wake(replicas)
        return [replica.state for replica in replicas]

    def choose(self, name: str, is_wanted: bool) -> None:
        with self._lock:
            self._plan.choose(name, is_wanted)
            self._reconcile()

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
                    _wake(self._replicas.values())
            _stop_unused(
                {each: self._plan.idle_seconds(wanted[key]) for key, each in self._replicas.items()}
            )


def _wake(replicas: Iterable[_Replica]) -> None:
    for replica in replicas:
        replica.wake()


def _stop_unused(timeouts: Mapping[_Replica, float]) -> None:
    if up := [replica for replica in timeouts if replica.state.address]:
        # Keep a server that runs anyway, or else the oldest, which most fixed lists name.
        min(up, key=lambda replica: math.isfinite(timeouts[replica])).wake()
    else:
        _wake(timeouts)
    for replica, seconds in timeouts.items():
        replica.stop_if_unused(seconds)
