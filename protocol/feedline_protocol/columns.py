"""Stacking rows into a batch's column, by the same rules on the server and the client."""

import ctypes
import math
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

ALIGNMENT = 64

Column = NDArray[Any] | list[Any]
"""The values of one field in a batch: a stacked array, or a list with one value per row."""


class StackedRows(list[NDArray[Any]]):
    """A list of the rows of `array`, which need not be stacked again. It must not be changed."""

    def __init__(self, array: NDArray[Any]) -> None:
        # Iterating over an array ends in an IndexError, which costs more than a batch's rows.
        super().__init__(islice(array, len(array)))
        self.array = array


def aligned_empty(shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
    """An uninitialized array, aligned so that frameworks can wrap it without a copy."""
    size = math.prod(shape)
    raw = np.empty(size * np.dtype(dtype).itemsize + ALIGNMENT, np.uint8)
    return np.frombuffer(raw, dtype, size, -address_of(raw.data) % ALIGNMENT).reshape(shape)


def aligned_copy(array: NDArray[Any]) -> NDArray[Any]:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def aligned(array: NDArray[Any]) -> NDArray[Any]:
    """The array itself if it is writable and aligned, and otherwise a copy that is."""
    if array.size and array.flags.carray and address_of(array.data) % ALIGNMENT == 0:
        return array
    return aligned_copy(array)


def address_of(memory: memoryview) -> int:
    """Where writable, non-empty memory starts. Several times faster than `array.ctypes.data`."""
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def is_numeric(column: Column) -> bool:
    """Whether the column holds arrays rather than text or bytes."""
    return isinstance(column, np.ndarray) or isinstance(column[0], np.ndarray | np.generic)


def is_empty(value: Any) -> bool:
    """Whether a row has no values. The dtype of an empty row is meaningless."""
    if isinstance(value, np.ndarray):
        return value.size == 0
    return isinstance(value, list) and not value


def common_dtype(rows: list[NDArray[Any]]) -> np.dtype[Any]:
    """The dtype to stack rows in. Ignores empty rows. Float rows win over integer rows."""
    types = {row.dtype for row in rows if row.size} or {row.dtype for row in rows}
    return np.result_type(*({dtype for dtype in types if dtype.kind == "f"} or types))


def stack_rows(rows: list[Any], *, ragged: bool = False) -> Column:
    """One aligned array if the rows are arrays of one shape and not `ragged`, otherwise a list."""
    if not rows or not is_numeric(rows):
        return rows
    dtype = common_dtype(rows)
    if ragged or len({row.shape for row in rows}) > 1:
        return [row.astype(dtype, copy=False) for row in rows]
    stacked = aligned_empty((len(rows), *rows[0].shape), dtype)
    stacked[...] = rows
    return stacked
