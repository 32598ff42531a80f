"""Finding damage inside JPEGs, and cutting crops out of them before they are decoded.

`loader/native/splice/splice.h` explains the method. Without the C extension, every file is
unsupported: it is neither checked nor cut.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline_loader.blobs import Blobs

try:
    from feedline_loader.images import _splice
except ImportError:
    HAS_EXTENSION = False
else:
    HAS_EXTENSION = True

EntryPoints = Sequence[bytes | memoryview | None]
"""For each file: where its decoding can start, or None unless it is an intact baseline JPEG."""

NO_STORE = (-1, -1, 0, 0, 0)


class Outcome(IntEnum):
    UNSUPPORTED = 0
    INTACT = 1
    NOT_SCANNED = 2
    BAD_TABLE = 3
    BAD_CODE = 4
    ENDS_EARLY = 5


_DAMAGE: dict[int, str] = {
    Outcome.BAD_TABLE: "one of its Huffman tables is invalid",
    Outcome.BAD_CODE: "its compressed data has an invalid code",
    Outcome.ENDS_EARLY: "its compressed data ends before the image does",
}


class Scan(NamedTuple):
    entry_points: EntryPoints
    outcomes: bytearray
    write_errno: int = 0

    def errors(self) -> dict[int, str]:
        """Why each damaged file is a bad sample, by row."""
        return {
            row: f"damaged JPEG: {damage}"
            for outcome, damage in _DAMAGE.items()
            for row in self.rows_with(outcome)
        }

    def rows_with(self, outcome: int) -> list[int]:
        if outcome not in self.outcomes:  # The usual case, which needs no loop in Python.
            return []
        return [row for row, found in enumerate(self.outcomes) if found == outcome]


class Spliced(NamedTuple):
    files: list[Any]
    kept: NDArray[np.int64]
    """The (top, left, bottom, right) of the original image that each new file holds."""


def scan(
    files: Sequence[Any], store: tuple[int, int, int, int, int] = NO_STORE, may_scan: bool = True
) -> Scan:
    """Load each file's entry points from the store, or else scan the file and store them."""
    outcomes = bytearray(len(files))
    if not HAS_EXTENSION:
        return Scan([None] * len(files), outcomes)
    buffer, slices, write_errno = _splice.scan(files, outcomes, store, may_scan)
    return Scan(Blobs(buffer, slices), outcomes, write_errno)


def splice(
    files: list[Any],
    entry_points: EntryPoints,
    sizes: NDArray[np.int64],
    windows: NDArray[np.int64],
    exif: bool,
) -> Spliced:
    """Files that decode to the same pixels within `windows`, and hold little else."""
    kept = np.zeros((len(files), 4), np.int64)
    kept[:, 2:] = sizes
    if HAS_EXTENSION:
        windows = np.ascontiguousarray(windows)
        files = _splice.splice(files, entry_points, windows, exif, kept)
    return Spliced(files, kept)
