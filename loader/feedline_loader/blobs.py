"""A batch's byte strings in one buffer. C code reads them with no Python object for each row."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, SupportsIndex, overload

from feedline_protocol.columns import Column


class Blobs(Sequence[Any]):
    """Behaves like a tuple of memoryviews, in which a row may also be None.

    `slices` holds two int64 numbers per row: its start in `buffer`, or -1 for None, and its size.
    `loader/native/blobs/blobs.h` reads both attributes.
    """

    def __init__(self, buffer: bytes | memoryview, slices: bytes | memoryview) -> None:
        self.buffer = memoryview(buffer)
        self.slices = memoryview(slices).cast("B").cast("q")

    @property
    def nbytes(self) -> int:
        return sum(self.slices[1::2])

    def __len__(self) -> int:
        return len(self.slices) // 2

    def __iter__(self) -> Iterator[Any]:
        return map(self._row, self.slices[::2], self.slices[1::2])

    @overload
    def __getitem__(self, index: SupportsIndex) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Any]: ...
    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        if not isinstance(index, slice):
            at = 2 * operator.index(index)
            return self._row(self.slices[at], self.slices[at + 1])
        start, stop, step = index.indices(len(self))
        if step != 1 or start >= stop:
            return list(self)[index]
        return Blobs(self.buffer, self.slices[2 * start : 2 * stop])

    def _row(self, start: int, size: int) -> memoryview | None:
        return None if start < 0 else self.buffer[start : start + size]


StoredColumn = Column | Blobs
"""A column as a source reads it."""
