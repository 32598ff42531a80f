"""Reading samples by index, as `loader.sample(i)` and PyTorch's `loader.dataset[i]` do."""

import threading
from collections import deque
from concurrent.futures import Future

import numpy as np

from feedline._sampling.order import Rows, make_rows
from feedline._transport.grouping import Grouper
from feedline._transport.unpacking import ReceivedBatch
from feedline_protocol.keyed import Ids
from feedline_protocol.selection import Selection

# Reading ahead grows with the length of the run, so a short run wastes little when it ends.
_READS_PER_SAMPLE_AHEAD = 4


class IndexedReader:
    """Reads ahead during a run: while each index differs from the last by the same stride."""

    def __init__(self, grouper: Grouper, selection: Selection, prefetch: int | None) -> None:
        self._grouper = grouper
        self._selection = selection
        self._prefetch = prefetch
        self._lock = threading.Lock()
        self._epoch = self._index = self._stride = self._run_length = 0
        self._ahead: deque[Future[ReceivedBatch]] = deque()

    def read(self, epoch: int, index: int) -> tuple[Rows, ReceivedBatch]:
        with self._lock:
            stride = index - self._index
            if stride and (epoch, stride) == (self._epoch, self._stride):
                self._run_length += 1
            else:
                # Not cancelled, since another thread may be waiting for a sample of their group.
                self._ahead.clear()
                self._run_length = 0
            self._epoch, self._index, self._stride = epoch, index, stride
            self._request_ahead()
            future = self._ahead.popleft()
        return self._rows(epoch, np.array([index])), self._grouper.pool.wait_or_cancel(future)

    def _request_ahead(self) -> None:
        size, most = self._grouper.size, self._prefetch
        if most is None:
            most = size * self._grouper.pool.prefetch_depth()
        depth = min(most, self._run_length // _READS_PER_SAMPLE_AHEAD)
        size = max(1, min(size, depth // 2))
        while len(self._ahead) + size <= depth + 1:
            indices = self._index + self._stride * (len(self._ahead) + np.arange(size))
            indices = indices[(indices >= 0) & (indices < self._selection.count)]
            if not len(indices):
                return
            rows = self._rows(self._epoch, indices)
            self._ahead.extend(self._grouper.fetch(np.split(rows, len(rows))))

    def _rows(self, epoch: int, indices: Ids) -> Rows:
        return make_rows(epoch, indices, self._selection.in_order(indices))
