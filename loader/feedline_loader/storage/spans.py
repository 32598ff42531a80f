"""Reads a whole batch from local files, in one call that releases the GIL.

A span is a file, an offset and a length: a whole image file, a TFRecord record, or a member of an
archive. The call reads only the spans that have no problem. The source reads the other rows in
Python, which alone decides what is an error, and which reads every row if C was not compiled.
"""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline_loader.blobs import Blobs
from feedline_loader.limits import DataLimits
from feedline_loader.storage.buffers import borrow_buffer
from feedline_loader.storage.roots import Roots
from feedline_protocol.columns import StackedRows

try:
    from feedline_loader.storage._read import read_into
except ImportError:
    HAS_EXTENSION = False
else:
    HAS_EXTENSION = True

WHOLE_FILE = -1
_MAX_PADDING_BYTES = 64


class SpanRows(NamedTuple):
    columns: list[Any]
    """One column of memoryviews, or for records one column per key. Each is a list, with None for
    an unread row, except that a column in which every row has an image size is a `Blobs`."""
    image_sizes: NDArray[np.int64]
    """[column, row, 2]: see `Rows.image_sizes`."""
    unread: Sequence[int]
    bytes_left: int
    """How many more bytes the batch may take."""


def read_spans(
    files: Sequence[bytes | int],
    roots: Roots,
    limits: DataLimits,
    *,
    capacity: int,
    offsets: ArrayLike = 0,
    lengths: ArrayLike = WHOLE_FILE,
    checksums: ArrayLike = 0,
    keys: tuple[str, ...] | None = None,
) -> SpanRows:
    """Read one span from each of `files`: absolute paths, or descriptors that the caller holds.

    Spans that do not fit in a total of `capacity` bytes stay unread. With `keys`, each span is a
    TFRecord record, which is checked against `checksums` and parsed. Other spans have no checksum,
    so for them `checksums` may give the `st_mtime_ns` that each file must still have.
    """
    count = len(files)
    sizes = np.zeros((1 if keys is None else len(keys), count, 2), np.int64)
    if not HAS_EXTENSION:
        return SpanRows(
            [[None] * count for _ in sizes], sizes, range(count), limits.max_batch_bytes
        )
    spans = np.empty((count, 3), np.int64)
    spans[:, 0], spans[:, 1], spans[:, 2] = offsets, lengths, checksums
    max_span_bytes = min(limits.max_record_bytes, sys.maxsize)
    max_bytes = min(limits.max_batch_bytes, sys.maxsize)
    buffer = borrow_buffer(min(capacity, max_bytes) + count * _MAX_PADDING_BYTES)
    columns, unread, bytes_left = read_into(
        buffer, sizes, tuple(files), spans, keys, roots.local_prefixes, max_span_bytes, max_bytes
    )
    return SpanRows([as_rows(each, buffer, count) for each in columns], sizes, unread, bytes_left)


def as_rows(column: list[Any] | NDArray[Any] | bytes, buffer: memoryview, count: int) -> Any:
    if isinstance(column, bytes):
        return Blobs(buffer, column)
    return column if isinstance(column, list) else StackedRows(column.reshape(count, -1))
