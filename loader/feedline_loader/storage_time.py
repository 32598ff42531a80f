"""Measuring how long a thread waits for storage, as opposed to the GIL or a free core."""

import ctypes
import operator
import os
import resource
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

# Linux may end a timed sleep this much later than asked.
_TIMER_SLACK_SECONDS = 0.0001

# Unlike `os.open` and `os.read`, these calls keep the GIL, so measuring adds no waiting of its own.
_libc = ctypes.PyDLL(None)
_Line = ctypes.c_char * 64
# Reading a thread's CPU clock often makes Linux switch threads, so this call releases the GIL.
_clock_gettime = ctypes.CDLL(None).clock_gettime
_Timespec = ctypes.c_long * 2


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
        # This comes second, so that it omits a wait for a core that `_counters` itself has caused.
        self._core_wait = _seconds_waiting_for_core()
        return self

    def __exit__(self, *exception: object) -> None:
        changes = map(operator.sub, _counters(), self._start)
        self.elapsed, running, sleeps, disk_reads, self.for_pool, self.storage = changes
        if not sleeps:
            return
        # The second reading is 0 if the process has run out of file descriptors since the first.
        core_wait = max(0.0, _seconds_waiting_for_core() - self._core_wait)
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
    _clock_gettime(time.CLOCK_THREAD_CPUTIME_ID, clock := _Timespec())
    running, usage = clock[0] + 1e-9 * clock[1], resource.getrusage(resource.RUSAGE_THREAD)
    now = time.perf_counter()
    return now, running, usage.ru_nvcsw, usage.ru_inblock, _waits.for_pool, _waits.storage


def _seconds_waiting_for_core() -> float:
    """Returns 0 if the kernel does not report it."""
    if (descriptor := _libc.open(b"/proc/thread-self/schedstat", os.O_CLOEXEC)) < 0:
        return 0.0
    size = _libc.read(descriptor, line := _Line(), ctypes.c_size_t(len(line)))
    _libc.close(descriptor)
    return int(line.value.split()[1]) / 1e9 if size > 0 else 0.0
