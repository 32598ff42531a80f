"""Decoding by Pillow, for the images that DALI refuses or gets differently."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin, UnidentifiedImageError

from feedline_loader.images.reasons import check_pixels, undecodable
from feedline_protocol.errors import SampleError

# Not all that Pillow has: some formats have no signature, and EPS would run Ghostscript.
FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")

_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TO_STORED = {**_TO_UPRIGHT, 6: Image.Transpose.ROTATE_90, 8: Image.Transpose.ROTATE_270}

_max_pixels: ContextVar[int | None] = ContextVar("max_pixels", default=None)
_pillows_size_check = Image._decompression_bomb_check


def _check_size(size: tuple[int, int], *args: Any, **kwargs: Any) -> None:
    limit = _max_pixels.get()
    if limit is None:
        _pillows_size_check(size, *args, **kwargs)
    else:
        check_pixels(*size, limit)


# Pillow's limit is one number for the whole process, and a GIF allocates while it is opened.
# So ours takes the place of Pillow's check, and only for the length of our own calls.
Image._decompression_bomb_check = _check_size
# Flawed metadata would warn once an epoch, without the name of the file.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")


@contextmanager
def pixel_limit(max_pixels: int) -> Iterator[None]:
    outer_limit = _max_pixels.set(max_pixels)
    try:
        yield
    finally:
        _max_pixels.reset(outer_limit)


def uncompressed(
    data: bytes, *, channels: int, exif: bool, max_pixels: int
) -> tuple[bytes, tuple[int, int]]:
    """The first frame as a binary PNM, with its height and width."""
    try:
        with pixel_limit(max_pixels):
            image = _decode(data, channels, exif)
    except (SampleError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise undecodable(data) from None
    except Exception as error:  # Pillow's readers raise a dozen kinds on damaged files.
        raise undecodable(data, ascii(str(error))[1:-1]) from error
    header = b"P%d %d %d 255\n" % (5 if channels == 1 else 6, *image.size)
    return header + image.tobytes(), (image.height, image.width)


def orientation_of(image: Image.Image) -> int:
    """1 to 8, from EXIF or else XMP. Metadata that makes no sense leaves the image as it is."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return int(orientation) if orientation in _TO_UPRIGHT else 1
    except Exception:
        return 1


def _decode(data: bytes, channels: int, exif: bool) -> Image.Image:
    file = Image.open(io.BytesIO(data), formats=FORMATS)
    # libjpeg cannot pause for more input within arithmetic-coded data.
    file.decodermaxblock = len(data)
    if isinstance(file, TiffImagePlugin.TiffImageFile):
        # Pillow turns a TIFF upright as it loads it, asked or not.
        turn = None if exif else _TO_STORED.get(orientation_of(file))
        file.load()
    else:
        file.load()
        turn = _TO_UPRIGHT.get(orientation_of(file)) if exif else None

    image = _with_8_bits(file)
    image.info.pop("transparency", None)
    mode = "L" if channels == 1 else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    return image if turn is None else image.transpose(turn)


def _with_8_bits(file: ImageFile.ImageFile) -> Image.Image:
    """Pillow scales deep colour as it reads it, but would clip deep grey."""
    if not (file.mode.startswith("I;16") or (file.mode, file.format) == ("I", "PPM")):
        return file
    bits = 16
    if isinstance(file, TiffImagePlugin.TiffImageFile):
        bits = file.tag_v2[TiffImagePlugin.BITSPERSAMPLE][0]
    return Image.fromarray((np.asarray(file) >> (bits - 8)).astype(np.uint8))
