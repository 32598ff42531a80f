"""Keeps decoded chunks in memory, so that each is read once while its rows are being served."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_ENTRY_OVERHEAD_BYTES = 4096
# Idle chunks stay up to this share of the limit, so that a small data set is read only once.
_IDLE_SHARE = 1 / 4
# Each of n chunks in use is read about every n rows. After 32n rows without a read, it is idle.
_IDLE_ROWS_PER_ENTRY = 32
# Decoding needs about three times a chunk's size, so only this share of the limit loads at once.
_LOADING_SHARE = 1 / 16
_EARLY_EVICTIONS_BEFORE_WARNING = 64

_log = logging.getLogger(__name__)

Key = tuple[Any, ...]
"""The first item is the owner, which `drop` takes."""


class Loadable(NamedTuple):
    load: Callable[[], tuple[Any, int]]
    """Returns the value and its size in bytes."""
    expected_bytes: int
    rows: int


@dataclass(slots=True)
class _Entry:
    nbytes: int
    rows: int
    future: Future[Any] = field(default_factory=Future)
    rows_served: int = 0
    last_used: int = 0
    """The number of rows that the whole cache had served by then."""


class ChunkCache:
    """Evicts the least recently used chunks. Threads that need the same chunk share one read.

    Idle chunks are evicted long before the limit, so that memory follows what the order needs.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._entries: OrderedDict[Key, _Entry] = OrderedDict()
        self._loading_bytes = self._rows_served = self._early_evictions = 0
        self.nbytes = 0

    def get(self, key: Key, rows: int) -> Any:
        """The value if it is ready, or else None. `rows` is how many rows the caller will take."""
        with self._changed:
            if (entry := self._entries.get(key)) is None or not entry.future.done():
                return None
            self._use(key, entry, rows)
            return entry.future.result()

    def load(self, key: Key, rows: int, chunk: Loadable, limit: int) -> Any:
        """Like `get`, but loads the value, or waits for the thread that is loading it."""
        room = max(0, limit * _LOADING_SHARE - chunk.expected_bytes)
        with self._changed:
            self._changed.wait_for(lambda: key in self._entries or self._loading_bytes <= room)
            if is_new := key not in self._entries:
                self._entries[key] = _Entry(0, chunk.rows)
                self._loading_bytes += chunk.expected_bytes
            self._use(key, entry := self._entries[key], rows)
            if is_new:
                self._resize(key, entry, chunk.expected_bytes, limit)
        if is_new:
            self._fill(key, entry, chunk, limit)
        return entry.future.result()

    def drop(self, owner: object) -> None:
        with self._changed:
            for key in [key for key in self._entries if key[0] is owner]:
                self.nbytes -= self._entries.pop(key).nbytes

    def _fill(self, key: Key, entry: _Entry, chunk: Loadable, limit: int) -> None:
        try:
            value, size = chunk.load()
        except BaseException as error:
            with self._changed:  # Forget the failure, so that the next reader tries again.
                if self._entries.get(key) is entry:
                    self.nbytes -= self._entries.pop(key).nbytes
            entry.future.set_exception(error)
        else:
            entry.future.set_result(value)
            with self._changed:
                self._resize(key, entry, size, limit)
        with self._changed:
            self._loading_bytes -= chunk.expected_bytes
            self._changed.notify_all()

    def _use(self, key: Key, entry: _Entry, rows: int) -> None:
        self._rows_served += rows
        entry.rows_served += rows
        entry.last_used = self._rows_served
        self._entries.move_to_end(key)

    def _resize(self, key: Key, entry: _Entry, size: int, limit: int) -> None:
        """Set the entry's size, and evict others to make room for it."""
        if self._entries.get(key) is not entry:
            return
        self.nbytes += size + _ENTRY_OVERHEAD_BYTES - entry.nbytes
        entry.nbytes = size + _ENTRY_OVERHEAD_BYTES
        while self.nbytes > limit * _IDLE_SHARE and len(self._entries) > 1:
            oldest = next(iter(self._entries.values()))
            if self._rows_served - oldest.last_used < _IDLE_ROWS_PER_ENTRY * len(self._entries):
                if self.nbytes <= limit:
                    break
                if 2 * oldest.rows_served < oldest.rows:
                    self._count_early_eviction(limit)
            self.nbytes -= self._entries.popitem(last=False)[1].nbytes

    def _count_early_eviction(self, limit: int) -> None:
        self._early_evictions += 1
        if self._early_evictions == _EARLY_EVICTIONS_BEFORE_WARNING:
            _log.warning(
                f"The Parquet row groups in use do not fit in {limit:,} bytes, so they are read "
                "several times. Set a smaller Sampling(shuffle_window=...), write smaller row "
                "groups, or raise the server's --window-memory."
            )
