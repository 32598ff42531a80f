"""The tuned CPU engine's threads, which run both tasks in Python and calls of the kernel."""

import atexit
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, TypeVar

from feedline_loader.engines.cpu import _kernel
from feedline_loader.threads import run_into

Result = TypeVar("Result")
_Task = Callable[[], None]


class ThreadPool(Executor):
    """An executor whose threads wait in C, so that they do the kernel's work without the GIL.

    To use them for a call of the kernel, pass it `queue`. The threads end with the pool.
    """

    def __init__(self, threads: int) -> None:
        self.queue = _kernel.new_queue()
        self._tasks: deque[_Task | None] = deque()
        self._stop = weakref.finalize(self, _put, self.queue, self._tasks, *[None] * threads)
        self._threads = [
            threading.Thread(None, _work, f"engine_{n}", (self.queue, self._tasks), daemon=True)
            for n in range(threads)
        ]
        for thread in self._threads:
            thread.start()
        _pools.add(self)

    def submit(self, fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        if not self._stop.alive:
            raise RuntimeError("The engine's threads have been shut down.")
        future: Future[Result] = Future()
        _put(self.queue, self._tasks, partial(run_into, future, partial(fn, *args, **kwargs)))
        return future

    def close(self) -> None:
        """End the threads, once they have run the tasks that are waiting."""
        self._stop()
        for thread in self._threads:
            thread.join()


def _put(queue: object, tasks: deque[_Task | None], *new: _Task | None) -> None:
    for task in new:
        tasks.append(task)
        _kernel.announce_task(queue)


def _work(queue: object, tasks: deque[_Task | None]) -> None:
    while True:
        _kernel.work_until_task(queue)
        if (task := tasks.popleft()) is None:
            return
        task()
        del task  # An idle thread must not keep its last task's data alive.


_pools = weakref.WeakSet[ThreadPool]()


@atexit.register
def _close_pools() -> None:
    """The process would abort if Python ended while a thread was inside DALI."""
    for pool in list(_pools):
        pool.close()


def _forget_threads() -> None:
    """A forked child lacks the threads, and would hang if it tried to wake them."""
    for pool in list(_pools):
        pool._stop.detach()


os.register_at_fork(after_in_child=_forget_threads)
