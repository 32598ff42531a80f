"""How much more memory the server can safely use, and returning freed memory to the system."""

import ctypes
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from feedline_loader.storage.buffers import free_idle_buffers

_MARGIN_FRACTION = 0.1
_MAX_MARGIN_BYTES = 2 << 30
_MAX_HEAP_GROWTH = 1.05
_SLOW_GROWTH_SECONDS = 60
_TRIM_DELAY_SECONDS = 1
_IDLE_SECONDS = 5
_M_ARENA_MAX = -8  # From <malloc.h>.
_THREADS_PER_ARENA = 4

# For cgroup v2 and v1: limit file, usage file, and prefix of the counters that include subgroups.
_CGROUP_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def spare_bytes(cgroups: list[Path]) -> int:
    """Free memory under the tightest limit (machine or cgroup), less a margin for the trainer."""
    limits = _sizes_and_free_bytes(cgroups)
    return min(free - min(int(_MARGIN_FRACTION * size), _MAX_MARGIN_BYTES) for size, free in limits)


def free_bytes(cgroups: list[Path]) -> int:
    return min(free for _, free in _sizes_and_free_bytes(cgroups))


def _sizes_and_free_bytes(folders: list[Path]) -> Iterator[tuple[int, int]]:
    machine = psutil.virtual_memory()
    yield machine.total, machine.available
    for folder in folders:
        for limit_file, usage_file, prefix in _CGROUP_FILES:
            try:
                limit = int((folder / limit_file).read_text())
                used = int((folder / usage_file).read_text())
                counters = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            except (OSError, ValueError):
                # These files belong to the other cgroup version, or the limit is "max".
                continue
            # Count the page cache as free: reading a data set fills it, and the kernel can drop it.
            cached = (counters.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
            yield limit, limit - used + sum(map(int, cached))


def limit_malloc_arenas(threads: int) -> None:
    """Call before starting threads. `malloc_trim` leaves up to 64 MB in each arena but the first.

    glibc's default is an arena per thread, up to eight per core.
    """
    if "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, math.ceil(threads / _THREADS_PER_ARENA))


class HeapTrimmer:
    """Returns freed heap memory to the system, which glibc would otherwise keep.

    Decoding crops of varying sizes on several threads fragments the heap. Trimming causes page
    faults afterwards, so the heap is trimmed only when it passes its earlier peak, when the server
    becomes idle, and after `schedule_trim`.
    """

    def __init__(self) -> None:
        self._malloc_trim = ctypes.CDLL(None).malloc_trim
        self._trimmed_at = time.monotonic()
        self._scheduled_at = self._idle_at = math.inf
        self._max_pages = 0.0

    def schedule_trim(self) -> None:
        self._scheduled_at = min(self._scheduled_at, time.monotonic() + _TRIM_DELAY_SECONDS)

    def trim_if_needed(self, is_busy: bool) -> None:
        """`is_busy` says whether the server has had work since the last call."""
        now = time.monotonic()
        if is_busy:
            self._idle_at = now + _IDLE_SECONDS
        elif now > self._idle_at:
            self._idle_at, self._scheduled_at = math.inf, now
        if free_idle_buffers() or now >= self._scheduled_at:
            self._trim(now)
            self._scheduled_at, self._max_pages = math.inf, _MAX_HEAP_GROWTH * _private_pages()
        elif (pages := _private_pages()) > self._max_pages:
            # Memory that returns soon after a trim is in use, so allow it from now on. Slow
            # growth is fragmentation, which must not raise the limit.
            if now < self._trimmed_at + _SLOW_GROWTH_SECONDS:
                self._max_pages = _MAX_HEAP_GROWTH * pages
            self._trim(now)

    def _trim(self, now: float) -> None:
        self._trimmed_at = now
        self._malloc_trim(0)


def _private_pages() -> int:
    try:
        _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_bytes().split())
    except OSError:
        return 0  # Running out of descriptors must not end the event loop.
    return resident - shared
