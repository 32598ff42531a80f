"""Decoding with Pillow: segmentation masks, and images that DALI rejects or decodes differently."""

import io
import logging
import re
import warnings
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, PngImagePlugin, TiffImagePlugin, UnidentifiedImageError

from feedline_loader.images.conversion import (
    DEFAULT_CONVERSION,
    Conversion,
    StoredImage,
    remove_transparency,
    to_8_bits,
)
from feedline_loader.images.deep import read_deep
from feedline_loader.images.errors import check_pixel_limit, detect_format, undecodable_error
from feedline_loader.images.passthrough import PNG_SIGNATURE, strip_png
from feedline_protocol.errors import SampleError

# Pillow's other formats are left out: some have no signature, and EPS would run Ghostscript.
_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
_MASK_REMEDY = "save it as a palette or grey PNG"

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


class Converted(NamedTuple):
    data: bytes
    size: tuple[int, int]
    """Height and width."""
    loss: str | None = None
    """What happened and how to prevent it, if most of the image was lost in the conversion."""


def configure_pillow(max_pixels: int) -> None:
    """Apply Feedline's pixel limit to Pillow, process-wide. Call once, when a command starts.

    Pillow allocates memory for a GIF or WebP while opening it, before Feedline can check its size.
    Only Pillow's own limit prevents that allocation.
    """
    # Pillow warns above this value and raises an error above twice this value.
    Image.MAX_IMAGE_PIXELS = (max_pixels + 1) // 2
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    # Silence Pillow's warnings about malformed metadata: they repeat every epoch and name no file.
    warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")
    for library in ("PIL", "tifffile", "imagecodecs"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    # An editor's history can make a PNG's XMP far larger than the default of 1 MiB.
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY


def open_image(data: bytes | memoryview, max_pixels: int) -> ImageFile.ImageFile:
    """Open an image without decoding it. Raises SampleError if it has too many pixels."""
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except Image.DecompressionBombError as error:  # Only the message gives the pixel count.
        if pixels := re.search(r"(\d+) pixels", str(error)):
            check_pixel_limit(int(pixels[1]), max_pixels)
        raise
    check_pixel_limit(image.height * image.width, max_pixels)
    return image


def convert_to_pnm(
    data: bytes,
    *,
    channels: int,
    exif: bool,
    max_pixels: int,
    conversion: Conversion = DEFAULT_CONVERSION,
) -> Converted:
    """Decode the first frame, and return it as an uncompressed PNM file."""
    if is_tiff := detect_format(data) == "TIFF":
        # Most servers never need tifffile. Outside `try`, so a failed import is not a bad sample.
        from feedline_loader.images.tiff import read_tiff
    try:
        wants_bands = conversion.bands is not None
        stored = read_tiff(data, max_pixels, wants_bands=wants_bands) if is_tiff else None
        image, loss = _decode(data, stored, channels, exif, max_pixels, conversion)
    except (SampleError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise undecodable_error(data) from None
    except Exception as error:  # The decoders raise many exception types for damaged files.
        raise undecodable_error(data, ascii(str(error))[1:-1]) from error
    header = b"P%d %d %d 255\n" % (5 if channels == 1 else 6, *image.size)
    return Converted(header + image.tobytes(), (image.height, image.width), loss)


def orientation_of(image: Image.Image) -> int:
    """The orientation, 1 to 8, from EXIF or else XMP. Invalid metadata gives 1 (upright)."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return int(orientation) if orientation in _TO_UPRIGHT else 1
    except Exception:
        return 1


def _decode(
    data: bytes,
    stored: StoredImage | None,
    channels: int,
    exif: bool,
    max_pixels: int,
    conversion: Conversion,
) -> tuple[Image.Image, str | None]:
    """Pillow decodes `data`, unless its values are given as `stored`."""
    if stored is None:
        image, stored, transpose = _load(data, exif, max_pixels)
        if stored is None and conversion.bands is not None:
            plain = image.convert("RGBA" if image.has_transparency_data else "RGB")
            stored = StoredImage(np.asarray(plain), (0, 255), None)
    else:
        transpose = _TO_UPRIGHT.get(stored.orientation) if exif else None
    lost_range = None
    if stored is not None:
        image, lost_range = to_8_bits(stored, conversion)
    image, lost_drawing = remove_transparency(image, conversion.background)
    image.info.pop("transparency", None)
    mode = "L" if channels == 1 else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    return (image if transpose is None else image.transpose(transpose)), lost_range or lost_drawing


def _load(
    data: bytes, exif: bool, max_pixels: int
) -> tuple[Image.Image, StoredImage | None, Image.Transpose | None]:
    """The image, its values if it is deep, and the transposition that is left to apply."""
    file = open_image(data, max_pixels)
    # Pass the whole file at once: libjpeg cannot pause for more input in arithmetic-coded data.
    file.decodermaxblock = len(data)
    if isinstance(file, TiffImagePlugin.TiffImageFile):
        # Pillow always applies a TIFF's orientation while loading, so exif=False must undo it.
        transpose = None if exif else _TO_STORED.get(orientation_of(file))
        file.load()
        return file, None, transpose
    if (stored := read_deep(file, data)) is None:
        file.load()
    return file, stored, _TO_UPRIGHT.get(orientation_of(file)) if exif else None


def decode_mask(data: bytes | memoryview, max_pixels: int) -> NDArray[Any]:
    """Return the stored class numbers, not their palette colours, with shape [height, width]."""
    if data[: len(PNG_SIGNATURE)] == PNG_SIGNATURE:
        data, _ = strip_png(bytes(data), grey=False, exif=False)
    try:
        image = open_image(data, max_pixels)
        values = np.asarray(image)
    except MemoryError:
        raise
    except UnidentifiedImageError:
        raise SampleError("its mask is not an image; for raw bytes, set Mask(raw=True)") from None
    except Exception as error:  # Pillow raises many exception types for damaged files.
        raise SampleError(f"its mask cannot be decoded: {ascii(str(error))[1:-1]}") from error
    if image.format in ("JPEG", "MPO"):
        raise SampleError(f"its mask is a JPEG, which blurs one class into another; {_MASK_REMEDY}")
    if values.ndim == 3:
        colours = values[..., :-1] if image.mode.endswith("A") else values
        if (colours != colours[..., :1]).any():
            raise SampleError(f"its mask holds colours, not class numbers; {_MASK_REMEDY}")
        return colours[..., 0]
    # Pillow stores True as the byte 255, and the cast turns it into 1.
    return values.astype(np.uint8) if values.dtype == bool else values
