"""Reading the stored values of images that have more than 8 bits, or more bands than Pillow reads.

Pillow reduces deep colour to 8 bits while it decodes, so tifffile and imagecodecs read these files.
"""

import io
import math
import re
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import ImageFile

from feedline_loader.images.conversion import StoredImage
from feedline_loader.images.errors import check_pixel_limit, truncated_error
from feedline_protocol.errors import SampleError

_MODES: dict[int, Any] = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_PNG_BITS_OFFSET, _PNG_COLOUR_TYPE_OFFSET = 24, 25
_JPEG2000_SIZE_MARKER, _JPEG2000_DEPTH_OFFSET = b"\xff\x4f\xff\x51", 42
_VALUES_PER_PIXEL = 4
_GREY_OR_RGB = (
    tifffile.PHOTOMETRIC.MINISWHITE,
    tifffile.PHOTOMETRIC.MINISBLACK,
    tifffile.PHOTOMETRIC.RGB,
)
_ALPHA_LETTERS = {tifffile.EXTRASAMPLE.ASSOCALPHA: "a", tifffile.EXTRASAMPLE.UNASSALPHA: "A"}


def read_deep(file: ImageFile.ImageFile, data: bytes) -> StoredImage | None:
    """The values of a PNG, PNM or JPEG 2000 that Pillow has opened. None if it is not deep."""
    values: Any
    if file.format == "PNG" and data[_PNG_BITS_OFFSET] == 16:
        # Pillow must load the file in any case, to find an orientation after the pixels.
        file.load()
        is_grey = data[_PNG_COLOUR_TYPE_OFFSET] == 0
        values = np.asarray(file) if is_grey else imagecodecs.png_decode(data)
        full_range = (0, 65535)
    elif file.format == "PPM" and file.mode in ("I", "RGB") and (top := _pnm_top(file)) > 255:
        values, full_range = _pnm_values(file, data), (0, top)
    elif file.format == "PPM" and file.mode == "F":
        return StoredImage(np.atleast_3d(np.asarray(file)), None, "L")
    elif file.format == "JPEG2000" and file.mode != "CMYK":
        depth = data[data.index(_JPEG2000_SIZE_MARKER) + _JPEG2000_DEPTH_OFFSET]
        is_signed, bits = depth >> 7, (depth & 0x7F) + 1
        if bits <= 8:
            return None
        values, low = imagecodecs.jpeg2k_decode(data), -is_signed << bits - 1
        full_range = (low, low + 2**bits - 1)
    else:
        return None
    values = np.atleast_3d(values)
    return StoredImage(values, full_range, _MODES[values.shape[2]])


def _pnm_top(file: ImageFile.ImageFile) -> int:
    """The value for white. Pillow passes it to its decoder unless it is 255 or 65535."""
    arguments = file.tile[0].args
    if isinstance(arguments, tuple) and file.tile[0].codec_name != "raw":
        return int(arguments[-1])
    return 65535 if file.mode == "I" else 255


def _pnm_values(file: ImageFile.ImageFile, data: bytes) -> NDArray[np.uint16]:
    shape = (file.height, file.width, len(file.getbands()))
    body = data[file.tile[0].offset :]
    if file.tile[0].codec_name == "ppm_plain":
        values = np.array(re.sub(rb"#.*", b"", body).split()).astype(np.uint16)
    else:
        values = np.frombuffer(body, ">u2", len(body) // 2).astype(np.uint16)
    if values.size < math.prod(shape):
        raise truncated_error("PNM")
    return values[: math.prod(shape)].reshape(shape)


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
