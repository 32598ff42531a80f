"""Reading a mask's file as the numbers that it stores, where a decoder would give colours."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from feedline_loader.images.pillow import FORMATS, pixel_limit
from feedline_protocol.errors import SampleError

_CURE = "save it as a palette or grey PNG"


def decode_mask(data: bytes | memoryview, max_pixels: int) -> NDArray[Any]:
    """Integers, [height, width]."""
    try:
        with pixel_limit(max_pixels):
            image = Image.open(io.BytesIO(data), formats=FORMATS)
            values = np.asarray(image)
    except MemoryError:
        raise
    except UnidentifiedImageError:
        raise SampleError("its mask is no image file; for bare bytes, set Mask(raw=True)") from None
    except Exception as error:  # Pillow's readers raise a dozen kinds on damaged files.
        raise SampleError(f"its mask cannot be decoded: {ascii(str(error))[1:-1]}") from error
    if image.format in ("JPEG", "MPO"):
        raise SampleError(f"its mask is a JPEG, which blurs one class into another; {_CURE}")
    if values.ndim == 3:
        colours = values[..., :-1] if image.mode.endswith("A") else values
        if (colours != colours[..., :1]).any():
            raise SampleError(f"its mask holds colours, not class numbers; {_CURE}")
        return colours[..., 0]
    # Pillow's true is a byte of 255.
    return values.astype(np.uint8) if values.dtype == bool else values
