from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

def digest(files: Sequence[Any], seed: int, /) -> bytes:
    """16 bytes for each file: a keyed hash of its content."""

def scan(
    files: Sequence[Any],
    outcomes: bytearray,
    store: tuple[int, int, int, int, int],
    may_scan: bool,
    /,
) -> tuple[bytes, bytes, int]:
    """Return the entry points as the two parts of a `Blobs`, and the errno of a failed write or 0.

    Writes each file's `splicing.Outcome` to `outcomes`. Only an intact file has entry points, and
    those of a small file are empty. `store` is an `entry_point_store.StoreHandle`. Unless
    `may_scan` is set, a large file that is not in the store is left unscanned.
    """

def splice(
    files: list[Any],
    entry_points: Sequence[Any],
    windows: NDArray[np.int64],
    exif: bool,
    kept: NDArray[np.int64],
    /,
) -> list[Any]:
    """Cut each file down to its window and a margin. A file that cannot be cut is returned as is.

    windows: [n, 4], each (top, left, bottom, right) in the upright image.
    kept: [n, 4], receives the rectangle that each new file holds. Other rows are not written.
    """
