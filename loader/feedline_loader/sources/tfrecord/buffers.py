"""Memory for records, used again once nothing refers to it.

Fresh pages cost several times what it does to read a record into them.
"""

import weakref
from collections import deque

import numpy as np
from numpy.typing import NDArray

_MAX_IDLE = 8
_MAX_POOLED_BYTES = 64 << 20

_idle: deque[NDArray[np.uint8]] = deque(maxlen=_MAX_IDLE)


def borrow(size: int) -> memoryview:
    """`size` bytes that stay the caller's for as long as any slice of them is alive."""
    if size > _MAX_POOLED_BYTES:
        return np.empty(size, np.uint8).data
    try:
        block = _idle.pop()
    except IndexError:
        block = None
    if block is None or block.size < size:
        # Batches differ in size, and pages that are never touched cost nothing.
        block = np.empty(2 * size, np.uint8)
    loan = block[:size]
    weakref.finalize(loan, _idle.append, block).atexit = False
    return loan.data
