"""Measuring how long a thread waits for storage, as opposed to the GIL or a free core."""

import operator
import resource
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

try:
    from feedline_loader._counters import thread_counters
except ImportError:
    HAS_EXTENSION = False
else:
    HAS_EXTENSION = True

# Linux may end a timed sleep this much later than asked.
_TIMER_SLACK_SECONDS = 0.0001


class _Waits(threading.local):
    for_pool = 0.0
    """The total time that this thread has waited for a pool."""
    storage = 0.0
    """The part of `for_pool` in which the pool's threads waited for storage."""


_waits = _Waits()


class StorageTimer:
    """Times a `with` block on the current thread."""

    elapsed = 0.0
    asleep = 0.0
    """The part of `elapsed` in which the thread neither ran nor waited for a core or a pool."""
    for_pool = 0.0
    """The part of `elapsed` in which the thread waited for a pool."""
    storage = 0.0
    """The time that the thread, or the threads that it waited for, were blocked by storage."""

    def __enter__(self) -> "StorageTimer":
        self._start = _counters()
        return self

    def __exit__(self, *exception: object) -> None:
        changes = map(operator.sub, _counters(), self._start)
        self.elapsed, running, core_wait, sleeps, disk_reads, self.for_pool, self.storage = changes
        if not sleeps:
            return
        # The second reading is 0 if the process has run out of file descriptors since the first.
        core_wait = max(0.0, core_wait)
        blocked = self.asleep = max(0.0, self.elapsed - running - core_wait - self.for_pool)
        if not disk_reads:
            # A thread that waits for the GIL wakes after each switch interval, so only the longer
            # sleeps can be waits for a file server or a bucket.
            blocked -= sleeps * (sys.getswitchinterval() + _TIMER_SLACK_SECONDS)
        self.storage += max(0.0, blocked)


@contextmanager
def waiting_for_threads(timers: Sequence[StorageTimer]) -> Iterator[None]:
    """Marks a wait for other threads, which are timed by `timers`.

    The wait counts as storage only in the proportion in which those threads waited for storage.
    """
    start = time.perf_counter()
    yield
    waited = time.perf_counter() - start
    _waits.for_pool += waited
    if elapsed := sum(timer.elapsed for timer in timers):
        _waits.storage += waited * sum(timer.storage for timer in timers) / elapsed


def _counters() -> tuple[float, ...]:
    counters = thread_counters() if HAS_EXTENSION else _thread_counters_in_python()
    return *counters, _waits.for_pool, _waits.storage


def _thread_counters_in_python() -> tuple[float, ...]:
    running, core_wait = time.thread_time(), 0.0
    with suppress(OSError, IndexError):
        core_wait = int(Path("/proc/thread-self/schedstat").read_bytes().split()[1]) / 1e9
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return time.monotonic(), running, core_wait, usage.ru_nvcsw, usage.ru_inblock
