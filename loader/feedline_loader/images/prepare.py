"""The step between a source's bytes and DALI's decoder.

Any window of a prepared image, decoded by DALI, is that window of Pillow's picture. Whether a
row is bad is settled here, where no crop is known, so that it cannot depend on one.

One window is not safe: the first or last column, alone, of a 4:2:0 JPEG, for which libjpeg
interpolates colour differently. Decode at least two columns.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from feedline_loader.images import jpeg, pillow, png, webp
from feedline_loader.images.reasons import check_pixels
from feedline_protocol.errors import SampleError

try:
    from feedline_loader.images._headers import measure_ordinary
except ImportError:
    HAS_EXTENSION = False
else:
    HAS_EXTENSION = True

__all__ = ["HAS_EXTENSION", "EncodedImages", "prepare", "transcode"]


@dataclass
class EncodedImages:
    blobs: list[bytes | memoryview]
    """What DALI is fed; empty for a bad row."""
    sizes: NDArray[np.int64]
    """[n, 2]: height and width as decoded; zeros for a bad row."""
    errors: dict[int, str]
    """Why each bad row is bad."""


def prepare(
    blobs: Sequence[bytes | memoryview], *, channels: int, exif: bool, max_pixels: int
) -> EncodedImages:
    """Measure a batch, name its bad rows, and rewrite those that DALI would get wrong."""
    images = EncodedImages(list(blobs), np.zeros((len(blobs), 2), np.int64), {})
    rows: Sequence[int] = range(len(blobs))
    if HAS_EXTENSION:
        rows = measure_ordinary(tuple(blobs), images.sizes, channels == 1, exif, max_pixels)
    for row in rows:
        try:
            images.blobs[row], images.sizes[row] = _prepare_one(
                bytes(blobs[row]), channels, exif, max_pixels
            )
        except SampleError as error:
            images.blobs[row], images.errors[row] = b"", str(error)
    return images


def transcode(blob: bytes | memoryview, *, channels: int, exif: bool) -> bytes:
    """An image that DALI refused, decoded by Pillow and wrapped uncompressed.

    It sets no limit on pixels: the image has been through `prepare`.
    """
    data = bytes(blob)
    if data.startswith(jpeg.SIGNATURE):
        data = jpeg.mend(data, exif=exif, max_pixels=sys.maxsize).data
    return pillow.uncompressed(data, channels=channels, exif=exif, max_pixels=sys.maxsize)[0]


def _prepare_one(
    data: bytes, channels: int, exif: bool, max_pixels: int
) -> tuple[bytes, tuple[int, int]]:
    size = None
    if data.startswith(jpeg.SIGNATURE):
        data, size = jpeg.mend(data, exif=exif, max_pixels=max_pixels)
    elif data.startswith(png.SIGNATURE):
        size = png.size_if_ordinary(data, grey=channels == 1, exif=exif)
    elif data.startswith(webp.SIGNATURE):
        size = webp.size_if_ordinary(data)
    if size is None:
        return pillow.uncompressed(data, channels=channels, exif=exif, max_pixels=max_pixels)
    check_pixels(*size, max_pixels)
    return data, size
