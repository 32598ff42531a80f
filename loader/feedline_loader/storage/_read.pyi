from typing import Any

import numpy as np
from numpy.typing import NDArray

def read_into(
    buffer: memoryview,
    sizes: NDArray[np.int64],
    files: tuple[bytes | int, ...],
    spans: NDArray[np.int64],
    keys: tuple[str, ...] | None,
    root_prefixes: tuple[bytes, ...],
    max_span_bytes: int,
    max_bytes: int,
    /,
) -> tuple[list[list[Any] | NDArray[Any] | bytes], list[int], int]:
    """The work of `spans.read_spans`. Each row of `spans` is an offset, a length and a checksum.

    Fills in `sizes`, and returns the columns, the unread rows, and what is left of `max_bytes`.
    If a key has equally many numbers of one type in every row, its column is one flat array. If
    every row has an image size, the column is the `slices` of a `Blobs`. `sizes` must start as 0.
    """

def fast_feature_values(payload: memoryview, keys: tuple[str, ...], /) -> list[Any] | None:
    """Each key's value in a tf.train.Example, or None if the payload needs protobuf."""

def fast_version(
    path: bytes, root_prefixes: tuple[bytes, ...], /
) -> tuple[int, int, int, int] | None:
    """The fields of the path's `FileVersion`, or None if `Roots.stat` must be asked."""

def load_libdeflate(path: bytes, /) -> bool:
    """Find libdeflate's functions in a library that is already loaded. `unzip_into` needs them."""

def unzip_into(
    buffer: memoryview, spans: tuple[memoryview | None, ...], entries: NDArray[np.int64], /
) -> list[memoryview | None]:
    """The work of `archive.zip.unpack_members`, for stored and deflated members that are intact.

    Any other row is None. Deflated members are unpacked into `buffer`.
    """

def take_names(
    blob: NDArray[np.uint8], offsets: NDArray[np.int64], ids: NDArray[np.int64], /
) -> list[bytes]:
    """`blob[offsets[id] + 1 : offsets[id + 1]]` for each id. The arrays must be contiguous."""
