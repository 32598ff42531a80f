"""Reading the stored values of a TIFF with more than 8 bits, or more bands than Pillow reads."""

import io
import math
import re
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from feedline_loader.images.conversion import StoredImage
from feedline_loader.images.errors import check_pixel_limit, truncated_error
from feedline_protocol.errors import SampleError

_VALUES_PER_PIXEL = 4
_GREY_OR_RGB = (
    tifffile.PHOTOMETRIC.MINISWHITE,
    tifffile.PHOTOMETRIC.MINISBLACK,
    tifffile.PHOTOMETRIC.RGB,
)
_ALPHA_LETTERS = {tifffile.EXTRASAMPLE.ASSOCALPHA: "a", tifffile.EXTRASAMPLE.UNASSALPHA: "A"}


def read_tiff(data: bytes, max_pixels: int, *, wants_bands: bool) -> StoredImage | None:
    """The values of a TIFF's first image. None if it is an ordinary file for Pillow to read.

    With `wants_bands`, the pages of a grey stack count as bands.
    """
    try:
        tiff = tifffile.TiffFile(io.BytesIO(data))
        page = tiff.pages.first
    except Exception:  # Pillow may still read it, or else reports the damage.
        return None
    is_packed = not isinstance(page.bitspersample, int) or page.bitspersample < 8
    if is_packed or page.photometric not in _GREY_OR_RGB:
        return None
    mode = _tiff_mode(page)
    has_row_pages = _has_row_pages(page)
    if not (has_row_pages or wants_bands) and _is_ordinary(page, mode):
        return None
    pages = [page]
    if has_row_pages or (wants_bands and page.samplesperpixel == 1):
        # Not `tiff.series`, which opens any other files that the metadata names.
        pages = [each for each in tiff.pages if each.shape == page.shape]
    check_pixel_limit(page.imagelength * page.imagewidth, max_pixels)
    _check_value_limit(len(pages) * max(page.size, math.prod(page.chunks)), max_pixels)
    values = np.concatenate([_read_page(each, len(data)) for each in pages], axis=2)
    if has_row_pages:
        if len(pages) < _shape_written(page)[0]:
            raise truncated_error("TIFF")
        values = values.transpose(2, 0, 1)
    if len(pages) > 1:
        mode = "RGB" if values.shape[2] == 3 else None
    if values.dtype.kind not in "uif":
        raise SampleError(f"it holds {values.dtype.name} values, which are not pixel levels")
    has_full_range = values.dtype.kind == "u" and values.dtype.itemsize <= 2
    top = 2**page.bitspersample - 1
    if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and has_full_range:
        values[..., 0] = top - values[..., 0]
    orientation = int(page.tags.valueof("Orientation", 1))
    return StoredImage(values, (0, top) if has_full_range else None, mode, orientation)


def _shape_written(page: tifffile.TiffPage) -> list[int]:
    """The shape of the array that tifffile was given, if it wrote the file."""
    found = re.match(r'\{"shape": \[([\d, ]+)\]', page.description)
    return list(map(int, re.findall(r"\d+", found[1]))) if found else []


def _has_row_pages(page: tifffile.TiffPage) -> bool:
    """tifffile writes an array of [height, width, bands] as one narrow page for each row."""
    shape = _shape_written(page)
    return len(shape) == 3 and list(page.shape) == shape[1:] and shape[2] < min(shape[:2])


def _read_page(page: tifffile.TiffPage, file_size: int) -> NDArray[Any]:
    """[height, width, bands]"""
    if max(np.add(page.dataoffsets, page.databytecounts)) > file_size:
        raise truncated_error("TIFF")
    # The axes are (separate bands, depth, height, width, interleaved bands).
    planes: NDArray[Any] = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    return np.moveaxis(planes, 0, 2).reshape(page.imagelength, page.imagewidth, -1)


def _is_ordinary(page: tifffile.TiffPage, mode: str | None) -> bool:
    """Whether Pillow reads the page, and loses nothing of it."""
    is_grey_or_marked_rgb = page.samplesperpixel < 3 or page.photometric == tifffile.PHOTOMETRIC.RGB
    has_no_extra_bands = len(mode or "") == page.samplesperpixel
    return bool(page.dtype == np.uint8 and is_grey_or_marked_rgb and has_no_extra_bands)


def _tiff_mode(page: tifffile.TiffPage) -> Any:
    count = page.samplesperpixel
    alpha = _ALPHA_LETTERS.get(page.extrasamples[-1], "") if page.extrasamples else ""
    if page.photometric == tifffile.PHOTOMETRIC.RGB:
        if count == 4 and not page.extrasamples:
            return "RGBA"
        return "RGB" + (_ALPHA_LETTERS.get(page.extrasamples[0], "") if count > 3 else "")
    # GDAL marks deep colour images as grey with extra bands.
    colours = {1: "L", 3: "RGB"}.get(count - len(alpha))
    return colours and colours + alpha


def _check_value_limit(values: int, max_pixels: int) -> None:
    if values > _VALUES_PER_PIXEL * max_pixels:
        raise SampleError(
            f"the image has {values:,} values in all its bands, over {_VALUES_PER_PIXEL} times "
            f"the limit of {max_pixels:,} pixels; shrink it or raise the server's --max-pixels"
        )
