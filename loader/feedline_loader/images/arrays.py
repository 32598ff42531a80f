"""What `Decode` does with images that are stored as arrays of pixels instead of as files."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from feedline_loader.images.conversion import to_levels
from feedline_loader.images.errors import check_pixel_limit
from feedline_protocol.errors import SampleError
from feedline_protocol.ops import Decode

# Pillow's weights for red, green and blue, in units of 1/65536.
_GREY_WEIGHTS = np.array([19595, 38470, 7471], np.uint32)


def convert_arrays(images: NDArray[Any], op: Decode, max_pixels: int) -> NDArray[np.uint8]:
    """Turn [count, height, width] or [count, height, width, bands] into uint8 HWC images."""
    check_pixel_limit(images.shape[1] * images.shape[2], max_pixels)
    images = images[..., None] if images.ndim == 3 else images
    count = images.shape[3]
    if op.bands is not None:
        if max(op.bands) >= count:
            raise SampleError(f"it has bands 0 to {count - 1}, but Decode has bands={op.bands}")
        images = images[..., list(op.bands)]
    elif count not in (1, 3):
        raise SampleError(
            f"it has {count} bands; choose 1 or 3 of them, as in Decode(bands=(0, 1, 2))"
        )
    pixels = _to_uint8(images, op.value_range)
    if pixels.shape[3] == op.channels:
        return np.ascontiguousarray(pixels)
    if op.channels == 3:
        return np.concatenate([pixels] * 3, axis=3)
    return np.asarray((pixels @ _GREY_WEIGHTS + 0x8000) >> 16, np.uint8)[..., None]


def _to_uint8(images: NDArray[Any], value_range: tuple[float, float] | None) -> NDArray[np.uint8]:
    if images.dtype == np.uint8:
        return images
    if images.dtype == bool:
        return np.where(images, np.uint8(255), np.uint8(0))
    if value_range is not None:
        return to_levels(images, None, value_range)
    low, high, is_float = images.min(), images.max(), images.dtype.kind == "f"
    # Resizing can leave floats slightly outside 0 to 1, so they may be off by half a level.
    if not (low > -0.002 and high < (1.002 if is_float else 256)):
        raise SampleError(
            f"its pixels are {images.dtype.name} from {low:g} to {high:g}; give the values of "
            "black and white with Decode(value_range=(low, high)), or convert the array to uint8 "
            "or to floats from 0 to 1"
        )
    return to_levels(images, None, (0, 1)) if is_float else images.astype(np.uint8)


def encode_losslessly(image: NDArray[Any]) -> bytes:
    """A PNG of an image of 8-bit grey or RGB, and a TIFF of any other."""
    image = _to_uint8(image, None) if image.dtype == bool else image
    bands = image.shape[2] if image.ndim == 3 else 1
    if image.dtype == np.uint8 and bands in (1, 3):
        return encode_png(image)
    import tifffile  # Imported here so that a server starts sooner.

    tifffile.imwrite(
        file := io.BytesIO(),
        image if bands > 1 else image.reshape(image.shape[:2]),
        photometric="rgb" if bands == 3 else "minisblack",
        planarconfig="contig" if bands > 1 else None,
        compression="zlib",
        metadata=None,
    )
    return file.getvalue()


def encode_png(pixels: NDArray[Any]) -> bytes:
    """A lossless file of uint8 pixels in grey or RGB, or of a mask's 8-bit or 16-bit values."""
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()
