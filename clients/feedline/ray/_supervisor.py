"""The actor that keeps a cluster's servers as its plan wants them."""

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

from feedline.ray._keeper import Keeper
from feedline.ray._plan import Node, Plan
from feedline_protocol.keys import ClientKey

log = logging.getLogger("feedline")

_LOOK_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 30
_SECONDS_TO_STOP = 30
# Or Ray would hide the GPUs from an actor that reserves none, which is left to the trainers.
_SEE_ALL_GPUS = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}


@dataclass(frozen=True)
class ServerState:
    node_id: str
    node_ip: str
    address: str | None = None
    """None while it starts."""
    failures: int = 0
    error: str | None = None
    """Why it ended, until it serves again."""
    failed_to_start: bool = False


class _Post:
    """One place for a server, which is filled again whenever it falls empty."""

    def __init__(self, node: Node, flags: list[str]) -> None:
        self.state = ServerState(node.id, node.ip)
        self._node, self._flags = node, flags
        self._keeper: Any = None
        self._call: Any = None
        self._pause = self._next_start = 0.0

    def tend(self, cpus: int, key_files: Mapping[str, bytes]) -> None:
        if self._keeper is None:
            if time.monotonic() >= self._next_start:
                place = NodeAffinitySchedulingStrategy(self._node.id, soft=False)
                needs = {"num_cpus": cpus, "runtime_env": _SEE_ALL_GPUS}
                self._keeper = _keepers.options(scheduling_strategy=place, **needs).remote()
                self._call = self._keeper.start.remote(self._flags, key_files)
        elif ray.wait([self._call], timeout=0)[0]:
            try:
                if address := ray.get(self._call):
                    self.state = replace(
                        self.state, address=address, error=None, failed_to_start=False
                    )
                    self._pause = 0.0
                self._call = self._keeper.check.remote()
            except RayError as error:
                self._clear(str(getattr(error, "cause", error)))

    def vacate(self) -> None:
        if self._keeper is not None:
            if self.state.address:
                with suppress(RayError):
                    ray.get(self._keeper.stop.remote(), timeout=_SECONDS_TO_STOP)
            ray.kill(self._keeper)

    def _clear(self, error: str) -> None:
        log.warning("The server on %s has failed. %s", self._node.ip, error)
        was = self.state
        self.state = replace(
            was,
            address=None,
            failures=was.failures + 1,
            error=error,
            failed_to_start=not was.address,
        )
        ray.kill(self._keeper)
        self._keeper, self._next_start = None, time.monotonic() + self._pause
        self._pause = min(2 * self._pause + 1, _LONGEST_PAUSE_SECONDS)


class Supervisor:
    def __init__(self, plan: Plan, key: ClientKey | None, key_files: Mapping[str, bytes]) -> None:
        self._plan, self._key, self._key_files = plan, key, key_files
        self._posts: dict[tuple[str, int], _Post] = {}
        self._leaving: list[threading.Thread] = []
        self._lock = threading.RLock()
        self._reconcile()
        threading.Thread(target=self._run, daemon=True).start()

    def key(self) -> ClientKey | None:
        return self._key

    def states(self) -> list[ServerState]:
        return [post.state for post in self._posts.copy().values()]

    def choose(self, name: str, is_wanted: bool) -> None:
        with self._lock:
            self._plan.choose(name, is_wanted)
            self._reconcile()

    def stop(self) -> None:
        with self._lock:
            self._plan.everywhere, self._plan.choices = False, {}
            self._reconcile()
            for thread in self._leaving:
                thread.join()

    def _run(self) -> None:
        while True:
            time.sleep(_LOOK_SECONDS)
            try:
                self._reconcile()
            except Exception:
                log.exception("Cannot look after the servers just now")

    def _reconcile(self) -> None:
        with self._lock:
            wanted = {
                (node.id, index): node
                for node in live_nodes()
                for index in range(self._plan.count_on(node))
            }
            self._leaving = [thread for thread in self._leaving if thread.is_alive()]
            for place in self._posts.keys() - wanted.keys():
                self._leaving.append(threading.Thread(target=self._posts.pop(place).vacate))
                self._leaving[-1].start()
            for place, node in wanted.items():
                if place not in self._posts:
                    self._posts[place] = _Post(node, self._plan.flags(node, place[1]))
                self._posts[place].tend(self._plan.cpus, self._key_files)


def live_nodes() -> list[Node]:
    return [Node.of(entry) for entry in ray.nodes() if entry["Alive"]]


_keepers = ray.remote(Keeper)
