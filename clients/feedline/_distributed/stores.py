"""The key-value stores that frameworks share among the ranks of a job.

A store ends with its job, so ranks never see the keys of another job.
"""

import atexit
import functools
import os
import queue
import socket
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from feedline._distributed.ranks import Ranks, torch_ranks

TIMEOUT_SECONDS = 5


class Store(ABC):
    """A job's store. `members` are the global ranks that share the data, in shard order."""

    errors: tuple[type[Exception], ...] = (OSError, RuntimeError, ValueError)
    """What `set` and `get` raise once the job's store is gone."""
    slack_steps = 0
    """How many steps out of date a value that `get` returns is expected to be."""

    def __init__(self, members: Sequence[int]) -> None:
        self.members = members

    @abstractmethod
    def set(self, key: str, value: bytes) -> None:
        """Store `value`, replacing any earlier value."""

    @abstractmethod
    def get(self, key: str) -> bytes | None:
        """The key's value, or None if it has none. Does not wait for a rank to set it."""


class TorchStore(Store):
    def set(self, key: str, value: bytes) -> None:
        _default_torch_store().set(key, value)

    def get(self, key: str) -> bytes | None:
        store = _default_torch_store()
        return store.get(key) if store.check([key]) else None


class PaddleStore(Store):
    """Each reply of Paddle's store takes 40 to 90 ms, so a thread makes the requests.

    `get` asks that thread to read the key again, and returns the value that it last read.
    """

    slack_steps = 8  # A report of a short inspection may be read after the inspection has ended.

    def __init__(self, world_size: int) -> None:
        super().__init__(range(world_size))
        self._values: dict[str, bytes] = {}
        # The value to write, or None to read, by key and whether it is a read. So a new request
        # replaces an earlier one that is still waiting.
        self._requests: dict[tuple[str, bool], bytes | None] = {}
        self._queue: queue.SimpleQueue[tuple[str, bool] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="feedline-ranks", daemon=True)
        self._thread.start()
        atexit.register(self._stop)

    def set(self, key: str, value: bytes) -> None:
        self._request(key, value)

    def get(self, key: str) -> bytes | None:
        self._request(key, None)
        return self._values.get(key)

    def _request(self, key: str, value: bytes | None) -> None:
        if not self._thread.is_alive():
            raise ConnectionError("Paddle's store is gone.")
        self._requests[request := (key, value is None)] = value
        self._queue.put(request)

    def _serve(self) -> None:
        with suppress(*self.errors):
            client = _connect_to_paddle()
            for request in iter(self._queue.get, None):
                if request not in self._requests:
                    continue
                # Paddle's `get` waits for a missing key, so a counter says whether the key is set.
                key, counter = request[0], f"{request[0]}/writes"
                if (value := self._requests.pop(request)) is not None:
                    client.set(key, value)
                    client.add(counter, 1)
                elif key in self._values or client.add(counter, 0):
                    self._values[key] = client.get(key)

    def _stop(self) -> None:
        # Sends the last reports. Also, a thread that is inside Paddle at exit aborts the process.
        self._queue.put(None)
        self._thread.join(TIMEOUT_SECONDS)


def find_store(ranks: Ranks) -> Store | None:
    """The store of the PyTorch or Paddle job in which this process has `ranks`, if there is one."""
    if ranks == torch_ranks():
        return TorchStore(range(ranks.world_size))
    if ranks == _paddle_store_ranks():
        return _paddle_store(os.getpid(), ranks.world_size)
    return None


def _default_torch_store() -> Any:
    """The process group's store. Uses a private PyTorch API."""
    return sys.modules["torch.distributed"].distributed_c10d._get_default_store()


def _paddle_store_ranks() -> Ranks | None:
    """This process's ranks, once Paddle has started its store. Uses a private Paddle API."""
    distributed = sys.modules.get("paddle.distributed")
    if distributed and distributed.collective._default_store is not None:
        return Ranks(distributed.get_rank(), distributed.get_world_size())
    return None


@functools.cache
def _paddle_store(pid: int, world_size: int) -> Store:
    """One store for each process, because a forked process has none of its parent's threads."""
    return PaddleStore(world_size)


def _connect_to_paddle() -> Any:
    """Connect anew, because Paddle's own connection has no lock. Uses a private Paddle API."""
    address = os.environ.get("PADDLE_MASTER") or os.environ["PADDLE_TRAINER_ENDPOINTS"]
    host, port = address.split(",")[0].split(":")
    # Raises if rank 0, which hosts the store, has exited. Paddle would retry for ever.
    socket.create_connection((host, int(port)), TIMEOUT_SECONDS).close()
    store = sys.modules["paddle"].base.core.TCPStore
    return store(host, int(port), is_master=False, world_size=0)
