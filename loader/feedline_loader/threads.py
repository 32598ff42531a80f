"""Threads that wait for storage: how many there may be, and sharing them among data sets."""

import os
import resource
import sys
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, partial
from queue import Empty, SimpleQueue
from typing import TypeVar

from feedline_loader.cores import cgroup_folders
from feedline_loader.storage_time import StorageTimer, waiting_for_threads
from feedline_protocol.errors import LimitError

Item = TypeVar("Item")
Result = TypeVar("Result")
_Task = Callable[[], object]
_Inbox = SimpleQueue[tuple[Hashable, _Task]]

_MAX_STORAGE_THREADS = 256
_IDLE_SECONDS = 2.0
# Timing a task costs system calls, so `map` times only a sample of its tasks.
_TASKS_PER_TIMER = 8

_current = threading.local()


def spare_threads() -> int:
    """How many more threads the control groups and `ulimit -u` allow, at most."""
    spare = [sys.maxsize]
    limit, _ = resource.getrlimit(resource.RLIMIT_NPROC)
    if limit != resource.RLIM_INFINITY and os.getuid() != 0:
        # The link count of /proc/self/task is the number of this process's threads plus two.
        spare.append(limit - (os.stat("/proc/self/task").st_nlink - 2))
    for folder in cgroup_folders("pids"):
        # The folder may lack this controller, or the limit may be "max".
        with suppress(OSError, ValueError):
            limit = int((folder / "pids.max").read_text())
            spare.append(limit - int((folder / "pids.current").read_text()))
    return min(spare)


@cache
def max_storage_threads() -> int:
    """The most threads that a StoragePool may have.

    Each thread opens files, so a pool gets at most an eighth of the open-file limit, as well as at
    most an eighth of the spare threads.
    """
    max_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(2, min(_MAX_STORAGE_THREADS, max_files // 8, spare_threads() // 8))


def run_into(future: Future[Result], task: Callable[[], Result]) -> None:
    """Give the future the task's result or exception, unless the future has been cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(task())
        except Exception as error:
            future.set_exception(error)


class StoragePool:
    """A thread pool that one stalled data set cannot use up.

    Each task belongs to a group. A group gets at most half the threads, and the group with the
    fewest running tasks goes first. A group with no running task gets a thread even if the pool
    is full. Threads start when they are needed, and all but one end when they are idle.
    """

    def __init__(self, name: str, max_per_group: int) -> None:
        self._name = name
        self._max_per_group = max_per_group
        self._lock = threading.Lock()
        self._waiting: dict[Hashable, deque[_Task]] = {}
        self._running: dict[Hashable, int] = {}
        self._idle: list[_Inbox] = []
        """The last thread to become idle gets the next task, so that surplus threads time out."""
        self._threads = 0

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Run `function` on each item, in parallel.

        If the caller is itself a pool task, the new tasks join its group. Otherwise they form a
        group that belongs to the calling thread.
        """
        group = getattr(_current, "group", None) or threading.get_ident()
        futures: list[Future[Result]] = []
        timers: list[StorageTimer] = []

        def run(number: int, item: Item) -> Result:
            if number % _TASKS_PER_TIMER:
                return function(item)
            with StorageTimer() as timer:
                timers.append(timer)
                return function(item)

        try:
            with waiting_for_threads(timers):
                futures.extend(self.submit(group, partial(run, *pair)) for pair in enumerate(items))
                return [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()

    def submit(self, group: Hashable, task: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        self.start(group, partial(run_into, future, task))
        return future

    def start(self, group: Hashable, task: _Task) -> None:
        """Like `submit`, without the cost of a future. The task must not raise."""
        with self._lock:
            if not (self._threads or self._start_thread()):
                raise thread_limit_error()
            self._waiting.setdefault(group, deque()).append(task)
            self._assign()

    def _assign(self) -> None:
        size = max_storage_threads()
        while self._waiting:
            group = min(self._waiting, key=lambda group: self._running.get(group, 0))
            running, total = self._running.get(group, 0), self._threads - len(self._idle)
            if running and (running >= min(self._max_per_group, size // 2) or total >= size):
                return
            if not (self._idle or self._start_thread()):
                return  # The task waits for a running task's thread.
            self._idle.pop().put((group, self._waiting[group].popleft()))
            if not self._waiting[group]:
                del self._waiting[group]
            self._running[group] = running + 1

    def _start_thread(self) -> bool:
        inbox = _Inbox()
        thread = threading.Thread(None, self._run_thread, self._name, [inbox], daemon=True)
        try:
            thread.start()
        except RuntimeError:
            return False
        self._threads += 1
        self._idle.append(inbox)
        return True

    def _run_thread(self, inbox: _Inbox) -> None:
        while True:
            try:
                group, task = inbox.get(timeout=_IDLE_SECONDS)
            except Empty:
                with self._lock:
                    if self._threads > 1 and inbox in self._idle:
                        self._idle.remove(inbox)
                        self._threads -= 1
                        return
                continue
            _current.group = group
            task()
            del task  # An idle thread must not keep its last task's data alive.
            _current.group = None
            with self._lock:
                self._running[group] -= 1
                if not self._running[group]:
                    del self._running[group]
                self._idle.append(inbox)
                self._assign()


def thread_limit_error() -> LimitError:
    return LimitError(
        "The server is at its limit of threads. Close some loaders, or raise the server's "
        "`ulimit -u` or its container's limit on processes."
    )
