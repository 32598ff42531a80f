"""Read buffers, which are reused because touching fresh pages costs more than the read itself."""

import time
import weakref
from collections import deque
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

_MAX_POOLED_BYTES = 192 << 20
_IDLE_SECONDS = 10

_idle_buffers: deque[NDArray[np.uint8]] = deque(maxlen=8)
_last_borrowed = 0.0


def borrow_buffer(size: int) -> memoryview:
    """A buffer of `size` bytes, which returns to the pool once no slice of it is referenced."""
    global _last_borrowed
    _last_borrowed = time.monotonic()
    if size > _MAX_POOLED_BYTES:
        _idle_buffers.clear()  # Memory is at its peak now, so keep nothing in reserve.
        return np.empty(size, np.uint8).data
    block = _take_block(size)
    view = block[:size]
    weakref.finalize(view, _idle_buffers.append, block).atexit = False
    return view.data


def _take_block(size: int) -> NDArray[np.uint8]:
    with suppress(IndexError):  # Other threads may empty the pool meanwhile.
        for _ in range(len(_idle_buffers)):
            block = _idle_buffers.pop()
            # A few masks or substitutes must not hold a whole batch's buffer, because
            # --read-memory counts only the bytes that were read.
            if size <= block.size <= 4 * size:
                return block
            _idle_buffers.appendleft(block)
    # Allocate extra: batches differ in size, and pages that are never touched cost nothing.
    return np.empty(2 * size, np.uint8)


def free_idle_buffers() -> bool:
    """Empty the pool if nothing has been read for a while. Returns whether that freed anything."""
    if not _idle_buffers or time.monotonic() < _last_borrowed + _IDLE_SECONDS:
        return False
    _idle_buffers.clear()
    return True
