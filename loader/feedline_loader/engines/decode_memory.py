"""Bounding the memory that holds decoded pixels, by splitting a batch and by taking turns."""

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import TypeVar

import numpy as np

from feedline_loader.planning.steps import Array, Rects, areas

Result = TypeVar("Result")

DEFAULT_DECODE_MEMORY = 512 << 20


class DecodeMemory:
    """Lets threads hold at most `capacity` bytes together. A larger request runs alone."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._used = 0
        self._released = threading.Condition()
        self._turn = threading.Lock()

    @contextmanager
    def reserve(self, size: int) -> Iterator[None]:
        # Only one thread waits for room at a time, so small requests cannot starve a large one.
        with self._turn, self._released:
            self._released.wait_for(lambda: not self._used or self._used + size <= self.capacity)
            self._used += size
        try:
            yield
        finally:
            with self._released:
                self._used -= size
                self._released.notify()

    def submit(self, workers: Executor, size: int, task: Callable[[], Result]) -> Future[Result]:
        """Wait for room on this thread, and then submit a task that holds it until the task ends.

        The workers must never wait for memory themselves, because its holder may wait for them.
        """
        with ExitStack() as stack:
            stack.enter_context(self.reserve(size))
            future = workers.submit(task)
            reservation = stack.pop_all()
        future.add_done_callback(lambda _: reservation.close())
        return future


def window_bytes(windows: Rects, channels: int) -> Array:
    """The size of each window once it is decoded."""
    return areas(windows[:, 2:] - windows[:, :2]) * channels


def rows_at_once(row_bytes: Array, max_bytes: int, max_rows: int) -> tuple[int, int]:
    """How many rows, at least one, are within both limits whichever they are, and their bytes."""
    totals = list(accumulate(np.sort(row_bytes)[-max_rows:].tolist()[::-1]))
    count = max(1, bisect_right(totals, max_bytes))
    return count, totals[count - 1]


def split_rows(row_bytes: Array, max_bytes: int, max_rows: int) -> Iterator[tuple[slice, int]]:
    """Consecutive chunks within both limits, with their bytes. A chunk has at least one row."""
    ends, start, before = np.cumsum(row_bytes), 0, 0
    while start < len(ends):
        fitting = int(ends.searchsorted(before + max_bytes, "right"))
        stop = max(start + 1, min(fitting, start + max_rows))
        yield slice(start, stop), int(ends[stop - 1]) - before
        start, before = stop, int(ends[stop - 1])
