"""The Ray actor that starts, restarts and stops servers so that the cluster matches a plan."""

import logging
import threading
import time
from collections.abc import Mapping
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
        address: Where the server listens; None while it is starting or down.
        failures: How many times it has died or failed to start.
        error: Why it last failed; None once it serves again.
        failed_to_start: Whether that failure came before the server was ready.
    """

    node_id: str
    node_ip: str
    address: str | None = None
    failures: int = 0
    error: str | None = None
    failed_to_start: bool = False


class _Replica:
    """One planned server, which is restarted with exponential backoff whenever it dies."""

    def __init__(self, node: Node, flags: list[str]) -> None:
        self.state = ServerState(node.id, node.ip)
        self._flags = flags
        self._actor: Any = None
        self._pending_call: Any = None
        self._backoff, self._next_start = Backoff(), 0.0

    def poll(self, cpus: int, key_files: Mapping[str, bytes]) -> None:
        """Start the server if that is due, or check on it. Never blocks."""
        if self._actor is None:
            if time.monotonic() >= self._next_start:
                on_node = NodeAffinitySchedulingStrategy(self.state.node_id, soft=False)
                self._actor = _RemoteServerActor.options(
                    scheduling_strategy=on_node, num_cpus=cpus, runtime_env=_SEE_ALL_GPUS
                ).remote()
                self._pending_call = self._actor.start.remote(self._flags, key_files)
        elif ray.wait([self._pending_call], timeout=0)[0]:
            try:
                if address := ray.get(self._pending_call):
                    self.state = replace(
                        self.state, address=address, error=None, failed_to_start=False
                    )
                    self._backoff.reset()
                self._pending_call = self._actor.check.remote()
            except RayError as error:
                self._record_failure(str(getattr(error, "cause", error)))

    def stop(self) -> None:
        if self._actor is not None:
            if self.state.address:
                with suppress(RayError):
                    ray.get(self._actor.stop.remote(), timeout=_STOP_TIMEOUT_SECONDS)
            ray.kill(self._actor)

    def _record_failure(self, error: str) -> None:
        log.warning("The server on %s has failed. %s", self.state.node_ip, error)
        self.state = replace(
            self.state,
            address=None,
            failures=self.state.failures + 1,
            error=error,
            failed_to_start=not self.state.address,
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
                self._replicas[node_id, index].poll(self._plan.cpus, self._key_files)
