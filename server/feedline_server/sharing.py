"""Batches made once for all the jobs that ask for the same rows of the same recipe."""

import threading
import time
from collections import OrderedDict
from collections.abc import Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field

import xxhash

from feedline_loader.batches import MadeBatch
from feedline_protocol.keyed import Ids

_REQUESTS_REMEMBERED = 4096
_SECONDS_KEPT = 30.0


@dataclass(eq=False)
class SharedBatch:
    key: Hashable
    made: Future[MadeBatch] = field(default_factory=Future)
    claim: threading.Lock = field(default_factory=threading.Lock)
    """Taken for good by the worker that makes it."""
    size: int = 0
    since: float = field(default_factory=time.monotonic)


class Sharing:
    """Only the loop's thread calls it.

    Ranks of one job never ask for the same rows, so nothing is kept for a recipe until two
    clients have done so. A job that falls too far behind just has its batches made again.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self.batches_shared = 0
        self._askers: OrderedDict[Hashable, Hashable] = OrderedDict()
        self._last_overlap: dict[Hashable, float] = {}
        self._batches: OrderedDict[Hashable, SharedBatch] = OrderedDict()

    def find(self, recipe: Hashable, rows: Ids, client: Hashable) -> SharedBatch | None:
        """None if nobody else is likely to want these rows."""
        key = (recipe, xxhash.xxh3_128_digest(rows.tobytes()))
        if self._askers.setdefault(key, client) != client and self.capacity:
            self._last_overlap[recipe] = time.monotonic()
        if len(self._askers) > _REQUESTS_REMEMBERED:
            self._askers.popitem(last=False)
        if recipe not in self._last_overlap:
            return None
        self.batches_shared += key in self._batches
        return self._batches.setdefault(key, SharedBatch(key))

    def settle(self, batch: SharedBatch) -> None:
        """Count a batch that has been made, or forget one that failed."""
        if self._batches.get(batch.key) is not batch:
            return
        if batch.made.exception() is not None:
            del self._batches[batch.key]
            return
        batch.size = batch.made.result().nbytes()
        self.used += batch.size
        while self.used > self.capacity:
            self._drop_oldest()

    def stop_for(self, recipe: Hashable) -> None:
        self._last_overlap.pop(recipe, None)

    def expire(self) -> None:
        oldest_kept = time.monotonic() - _SECONDS_KEPT
        self._last_overlap = {k: at for k, at in self._last_overlap.items() if at > oldest_kept}
        while self._batches and next(iter(self._batches.values())).since < oldest_kept:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        self.used -= self._batches.popitem(last=False)[1].size
