"""Preparing a source's image files for DALI's decoder.

Bad samples are identified here, before the crop is known, so whether a sample counts as bad does
not depend on its crop.

DALI decodes only a window (a rectangle) of a prepared image. The pixels match the same window of
Pillow's result, with two exceptions. First, libjpeg interpolates colour differently if the window
is only the first or last column of a 4:2:0 JPEG, so callers must decode at least two columns. The
second exception is described in `jpeg.pixels_depend_on_window`.
"""

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from feedline_loader.images import jpeg, pillow
from feedline_loader.images.conversion import DEFAULT_CONVERSION, Conversion
from feedline_loader.images.errors import check_pixel_limit
from feedline_loader.images.passthrough import (
    PNG_SIGNATURE,
    may_be_transparent,
    strip_png,
    webp_size,
)
from feedline_protocol.errors import SampleError

try:
    from feedline_loader.images._headers import prepare_passthrough
except ImportError:
    HAS_EXTENSION = False
else:
    HAS_EXTENSION = True


@dataclass
class EncodedImages:
    blobs: Sequence[bytes | memoryview]
    """The files for DALI to decode; empty for a bad sample."""
    sizes: NDArray[np.int64]
    """[n, 2]: height and width as decoded; zeros for a bad sample."""
    errors: dict[int, str]
    """The error message of each bad sample, by row."""
    losses: dict[int, str] = field(default_factory=dict)
    """By row: the warning for each image that was mostly lost in its conversion to 8-bit RGB."""


def prepare(
    blobs: Sequence[bytes | memoryview],
    *,
    channels: int,
    exif: bool,
    max_pixels: int,
    known_sizes: NDArray[np.int64] | None = None,
    conversion: Conversion = DEFAULT_CONVERSION,
) -> EncodedImages:
    """Read each image's size, find the bad samples, and rewrite files that DALI would misread.

    A row with a nonzero size in `known_sizes` is a file that needs no rewriting.
    """
    forced: set[int] = set()  # The rows that need an option that DALI's decoder lacks.
    if conversion.bands is not None:
        forced = set(range(len(blobs)))
    elif conversion.background is not None:
        forced = {row for row, blob in enumerate(blobs) if may_be_transparent(blob)}
    if known_sizes is not None and not forced:
        pixels = known_sizes[:, 0] * known_sizes[:, 1]
        if pixels.min() > 0 and int(pixels.max()) <= max_pixels:
            return EncodedImages(blobs, known_sizes, {})
    files, sizes = list(blobs), np.zeros((len(blobs), 2), np.int64)
    if HAS_EXTENSION:  # Prepares common files in C. Rows whose size is still 0 are prepared below.
        files = prepare_passthrough(tuple(files), sizes, channels == 1, exif, max_pixels)
    images = EncodedImages(files, sizes, {})
    sizes[list(forced)] = 0
    for row in np.flatnonzero(sizes[:, 0] == 0).tolist():
        try:
            files[row], sizes[row], loss = _prepare_one(
                bytes(blobs[row]), channels, exif, max_pixels, conversion, row in forced
            )
            if loss:
                images.losses[row] = loss
        except SampleError as error:
            files[row], images.errors[row] = b"", str(error)
    return images


def find_lost_drawing(blob: bytes | memoryview, conversion: Conversion) -> str | None:
    """The warning for a file whose picture is in its transparency, which DALI drops unseen.

    Decodes the whole file if it has transparency. The file must have passed `prepare`.
    """
    if conversion.background is not None or not may_be_transparent(blob):
        return None
    with suppress(SampleError):
        return _prepare_one(bytes(blob), 3, False, sys.maxsize, conversion, forced=True).loss
    return None


def transcode(blob: bytes | memoryview, *, channels: int, exif: bool) -> bytes:
    """Convert an image that DALI rejected to an uncompressed format, using Pillow.

    Takes no pixel limit, because the image has already passed `prepare`.
    """
    data = bytes(blob)
    if data.startswith(jpeg.SIGNATURE):
        data, _ = jpeg.repair(data, exif=exif, max_pixels=sys.maxsize)
    return pillow.convert_to_pnm(data, channels=channels, exif=exif, max_pixels=sys.maxsize).data


def _prepare_one(
    data: bytes, channels: int, exif: bool, max_pixels: int, conversion: Conversion, forced: bool
) -> pillow.Converted:
    if data.startswith(jpeg.SIGNATURE):
        data, size = jpeg.repair(data, exif=exif, max_pixels=max_pixels)
    elif data.startswith(PNG_SIGNATURE):
        data, size = strip_png(data, grey=channels == 1, exif=exif, transparency=forced)
    else:
        size = webp_size(data)
    if size is None or forced:
        return pillow.convert_to_pnm(
            data, channels=channels, exif=exif, max_pixels=max_pixels, conversion=conversion
        )
    check_pixel_limit(size[0] * size[1], max_pixels)
    return pillow.Converted(data, size)
