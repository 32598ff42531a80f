"""Reading the stored values of a PNG, PNM or JPEG 2000 that has more than 8 bits.

Pillow reduces deep colour to 8 bits while it decodes, so imagecodecs reads these files.
"""

import math
import re
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import ImageFile

from feedline_loader.images.conversion import StoredImage
from feedline_loader.images.errors import truncated_error

_MODES: dict[int, Any] = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_PNG_BITS_OFFSET, _PNG_COLOUR_TYPE_OFFSET = 24, 25
_JPEG2000_SIZE_MARKER, _JPEG2000_DEPTH_OFFSET = b"\xff\x4f\xff\x51", 42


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
