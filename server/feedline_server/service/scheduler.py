"""Takes each batch through two stages: a reader waits for storage, and then a worker computes.

Both stages use fair queuing, so each busy client gets an equal share of samples. Workers never
wait for storage, and neither one client nor one data set may occupy all the readers. A batch's
bytes count against a memory limit from the start of its read until it has been computed.

A user's function may be slow or hang, so each recipe with a Call is computed on its own threads.
"""

import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from queue import SimpleQueue
from typing import Protocol

from feedline_loader.threads import StoragePool


class Work(Protocol):
    """Neither method may raise."""

    @property
    def code_group(self) -> Hashable | None:
        """If `compute` waits for a user's function: the work that this may delay."""

    def read(self) -> int | None:
        """Returns the number of bytes that were read, or None if there is nothing to compute."""

    def compute(self) -> bool:
        """Returns False if the work must go through both stages again, to replace bad samples."""


@dataclass(eq=False)
class _Client:
    source: "_Source"
    batches_ahead: int = 0
    """The batches that are being read, or that wait for a worker."""
    batches_held: int = 0
    """The batches ahead, and those that are being computed."""
    bytes_per_sample: int = 0
    """As in the last batch that was read, or 0 before the first."""
    virtual_times: dict["_FairQueue", int] = field(default_factory=lambda: defaultdict(int))

    def count_ahead(self, change: int) -> None:
        self.batches_ahead += change
        self.source.batches_ahead += change


@dataclass(eq=False)
class _Task:
    client: _Client
    id: int
    samples: int
    work: Work
    nbytes: int = 0
    """What the task counts against the memory limit: an estimate until it has been read."""
    has_started: bool = False
    """A task that has started is never dropped, because other clients may share its batch."""

    def estimate_bytes(self) -> int:
        return self.samples * self.client.bytes_per_sample


class _FairQueue:
    """Pops the next task of the client with the lowest virtual time.

    A client's virtual time counts its samples: each popped task adds its number of samples.
    """

    def __init__(self) -> None:
        self._waiting: dict[_Client, deque[_Task]] = {}
        self._virtual_time = 0

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def push(self, task: _Task, first: bool = False) -> None:
        times, queue = task.client.virtual_times, self._waiting.setdefault(task.client, deque())
        # Move an idle client up to the current virtual time: it runs next, but cannot catch up on
        # the turns that it did not use.
        times[self] = max(times[self], self._virtual_time)
        queue.insert(0 if first else len(queue), task)

    def pop(self, may_run: Callable[[_Task], bool] = lambda task: True) -> _Task | None:
        task, lowest = None, 0
        for client, queue in self._waiting.items():
            if (task is None or client.virtual_times[self] < lowest) and may_run(queue[0]):
                task, lowest = queue[0], client.virtual_times[self]
        if task is not None:
            self.remove(task)
            self._virtual_time = max(self._virtual_time, lowest)
            task.client.virtual_times[self] += task.samples
        return task

    def tasks_of(self, client: _Client) -> list[_Task]:
        return list(self._waiting.get(client, ()))

    def remove(self, task: _Task) -> None:
        self._waiting[task.client].remove(task)
        if not self._waiting[task.client]:
            del self._waiting[task.client]


@dataclass(eq=False)
class _Source:
    to_read: _FairQueue = field(default_factory=_FairQueue)
    batches_ahead: int = 0


class Scheduler:
    def __init__(self, workers: int, readers: int, max_bytes: int) -> None:
        self._lock = threading.RLock()
        self._clients: dict[Hashable, _Client] = {}
        self._sources = weakref.WeakValueDictionary[Hashable, _Source]()
        self._sources_to_read: list[_Source] = []
        self._to_compute = _FairQueue()
        self._wakeups = SimpleQueue[None]()
        """Holds one item for each task in `_to_compute`. Idle workers wait on it."""
        self._free_readers = readers
        self._max_ahead_per_client = max(1, min(workers, readers // 4))
        self._free_bytes = max_bytes
        self._stopping = False
        self._readers = StoragePool("read", readers)
        self._code_threads = StoragePool("batch-with-code", workers)
        self._with_code = weakref.WeakSet[Future[None]]()
        # Start each pool's first thread now, in case threads run out later.
        for pool in (self._readers, self._code_threads):
            pool.start(self, lambda: None)
        self._workers = [
            threading.Thread(target=self._run_worker, name=f"batch-{number}", daemon=True)
            for number in range(workers)
        ]
        for worker in self._workers:
            worker.start()

    def submit(self, client: Hashable, source: Hashable, id: int, samples: int, work: Work) -> None:
        """Queue `work`. Every call for the same `client` must pass the same `source`."""
        with self._lock:
            if (state := self._clients.get(client)) is None:
                state = self._clients[client] = _Client(self._sources.setdefault(source, _Source()))
            self._queue_read(_Task(state, id, samples, work))

    def cancel(self, client: Hashable, id: int) -> bool:
        """Drop the request unless it has started. Returns whether it was dropped."""
        with self._lock:
            if found := next((task for task in self._unstarted(client) if task.id == id), None):
                found.client.source.to_read.remove(found)
            return found is not None

    def remove_client(self, client: Hashable) -> None:
        with self._lock:
            for task in self._unstarted(client):
                task.client.source.to_read.remove(task)
            self._clients.pop(client, None)

    def stop(self, timeout: float) -> None:
        """Drop the waiting requests, and give the workers `timeout` seconds to end."""
        self._stopping = True
        for _ in self._workers:
            self._wakeups.put(None)
        for worker in self._workers:
            worker.join(timeout / len(self._workers))
        with self._lock:
            unfinished = [future for future in self._with_code if not future.cancel()]
        wait(unfinished, timeout)

    def _unstarted(self, client: Hashable) -> list[_Task]:
        state = self._clients.get(client)
        tasks = state.source.to_read.tasks_of(state) if state else []
        return [task for task in tasks if not task.has_started]

    def _queue_read(self, task: _Task) -> None:
        source = task.client.source
        source.to_read.push(task, first=task.has_started)
        if source not in self._sources_to_read:
            self._sources_to_read.append(source)
        self._start_reads()

    def _start_reads(self) -> None:
        while self._sources_to_read and self._free_readers and not self._stopping:
            if not (task := self._next_to_read()):
                return
            if not task.has_started:
                task.has_started = True
                task.client.batches_held += 1
                self._set_bytes(task, task.estimate_bytes())
            self._free_readers -= 1
            task.client.count_ahead(1)
            self._readers.start(task.client.source, partial(self._read, task))

    def _next_to_read(self) -> _Task | None:
        for source in sorted(self._sources_to_read, key=attrgetter("batches_ahead")):
            # A source may have twice as many batches ahead as one client, so that a stalled client
            # leaves room for the source's other clients.
            if source.batches_ahead >= 2 * self._max_ahead_per_client:
                break
            task = source.to_read.pop(self._may_read)
            if not source.to_read:
                self._sources_to_read.remove(source)
            if task:
                return task
        return None

    def _may_read(self, task: _Task) -> bool:
        client = task.client
        if client.batches_ahead >= self._max_ahead_per_client:
            return False
        # Memory never stops a client altogether, nor a task that came back to read substitutes.
        if task.has_started or not client.batches_held:
            return True
        if not client.bytes_per_sample:
            return not client.batches_ahead  # Learn the size from one batch before reading more.
        return task.estimate_bytes() <= self._free_bytes

    def _set_bytes(self, task: _Task, nbytes: int) -> None:
        self._free_bytes -= nbytes - task.nbytes
        task.nbytes = nbytes

    def _finish(self, task: _Task) -> None:
        self._set_bytes(task, 0)
        task.client.batches_held -= 1

    def _read(self, task: _Task) -> None:
        nbytes = task.work.read()
        with self._lock:
            self._free_readers += 1
            if nbytes is None:
                task.client.count_ahead(-1)
                self._finish(task)
            else:
                self._set_bytes(task, nbytes)
                if nbytes:  # A batch that another client has built says nothing about sizes.
                    task.client.bytes_per_sample = -(-nbytes // task.samples)
                self._queue_compute(task)
            self._start_reads()

    def _queue_compute(self, task: _Task) -> None:
        if (group := task.work.code_group) is None:
            self._to_compute.push(task)
            self._wakeups.put(None)
        elif not self._stopping:
            self._with_code.add(self._code_threads.submit(group, partial(self._compute, task)))

    def _run_worker(self) -> None:
        while True:
            self._wakeups.get()
            if self._stopping:
                return
            with self._lock:
                task = self._to_compute.pop()
            assert task is not None
            self._compute(task)
            del task  # An idle worker must not keep its last batch alive.

    def _compute(self, task: _Task) -> None:
        with self._lock:
            task.client.count_ahead(-1)
            self._start_reads()
        is_done = task.work.compute()
        with self._lock:
            if is_done:
                self._finish(task)
                self._start_reads()
            else:
                self._queue_read(task)
