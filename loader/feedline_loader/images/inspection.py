"""Inspecting a single image file, for `feedline check` and `feedline pack`."""

from contextlib import suppress
from typing import NamedTuple

import simplejpeg

from feedline_loader.images import jpeg, pillow, splicing
from feedline_loader.images.conversion import DEFAULT_CONVERSION, Conversion
from feedline_loader.images.errors import detect_format
from feedline_loader.images.prepare import find_lost_drawing, prepare, transcode
from feedline_protocol.errors import SampleError


class ImageInfo(NamedTuple):
    format: str
    height: int
    width: int
    """Height and width are as stored, before the orientation is applied."""
    orientation: int = 1
    warning: str | None = None
    """The decoder's warning, for a damaged image that still decodes."""
    loss: str | None = None
    """The warning for an image that is mostly lost in its conversion to 8-bit RGB."""


def read_image_info(
    data: bytes, max_pixels: int, conversion: Conversion = DEFAULT_CONVERSION
) -> tuple[ImageInfo, bytes]:
    """Return the format and size, and the bytes that DALI would decode. Raises SampleError."""
    images = prepare([data], channels=3, exif=False, max_pixels=max_pixels, conversion=conversion)
    if images.errors:
        raise SampleError(images.errors[0])
    height, width = images.sizes[0].tolist()
    info = ImageInfo(detect_format(data) or "other", height, width, loss=images.losses.get(0))
    return info, bytes(images.blobs[0])


def inspect_image(
    data: bytes, max_pixels: int, conversion: Conversion = DEFAULT_CONVERSION
) -> ImageInfo:
    """Decode the whole image, since decoding only a crop can miss damage. Raises SampleError."""
    info, prepared = read_image_info(data, max_pixels, conversion)
    warning = None
    if prepared.startswith(jpeg.SIGNATURE):
        if errors := splicing.scan([prepared]).errors():
            raise SampleError(errors[0])
        try:
            simplejpeg.decode_jpeg(prepared, strict=True)
        except ValueError as error:
            transcode(data, channels=3, exif=False)  # Raises if Pillow cannot decode it either.
            warning = str(error)
    elif not prepared.startswith(b"P6 ") or prepared == data:
        # Decode the image, unless `read_image_info` has already done so to convert it to a PNM.
        transcode(data, channels=3, exif=False)
        info = info._replace(loss=find_lost_drawing(data, conversion))
    with suppress(Exception):
        info = info._replace(orientation=pillow.orientation_of(pillow.open_image(data, max_pixels)))
    return info._replace(warning=warning)
