"""Turning a source's image column into an engine job: check each image and read its size."""

import base64
import binascii
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline_loader.images.conversion import Conversion
from feedline_loader.images.prepare import prepare
from feedline_loader.ops.values import as_numbers
from feedline_loader.planning.steps import Array, ImageJob, Sizes
from feedline_loader.row_errors import BadRows, map_rows
from feedline_protocol.columns import Column
from feedline_protocol.errors import SampleError
from feedline_protocol.ops import Decode, RawPixels

DecodeOp = Decode | RawPixels


def load_images(
    op: DecodeOp,
    name: str,
    columns: dict[str, Column],
    max_pixels: int,
    known_sizes: Sizes | None = None,
    report_loss: Callable[[str, str], None] = lambda name, loss: None,
) -> ImageJob:
    """A job that holds the images of column `name`. The caller adds a view for each field.

    `report_loss` gets the column's name and the warning for each image that is mostly lost.
    """
    blobs = list(columns[name])
    if not set(map(type, blobs)) <= {bytes, memoryview}:
        blobs = map_rows(lambda value: _image_bytes(value, name), blobs)
    if isinstance(op, Decode):
        encoded = prepare(
            blobs,
            channels=op.channels,
            exif=op.exif,
            max_pixels=max_pixels,
            known_sizes=known_sizes,
            conversion=Conversion.of(op),
        )
        for loss in encoded.losses.values():
            report_loss(name, loss)
        if encoded.errors:
            raise BadRows(encoded.errors)
        return ImageJob(encoded.blobs, op, {}, encoded.sizes)
    shapes = [columns[shape_column] for shape_column in op.extra_columns()]
    arrays = map_rows(lambda blob, *shape: _raw_pixels(op, blob, shape), blobs, *shapes)
    return ImageJob(arrays, None, {}, np.array([array.shape[:2] for array in arrays], np.int64))


def _image_bytes(value: Any, name: str) -> bytes | memoryview:
    if isinstance(value, bytes | memoryview):
        return value
    if value is None:
        raise SampleError(f"the record lacks {name!r}")
    raise SampleError(f"{name!r} is not an image: it does not hold a single byte string")


def _raw_pixels(op: RawPixels, blob: bytes | memoryview, stored_shape: tuple[Any, ...]) -> Array:
    shape = op.shape or tuple(
        int(side)
        for name, value in zip(op.extra_columns(), stored_shape, strict=True)
        for side in as_numbers(value, repr(name)).ravel()
    )
    if len(shape) < 2 or min(shape) < 1 or shape[2:] not in ((), (op.channels,)):
        raise SampleError(
            f"{shape} is not the shape of an image with RawPixels(channels={op.channels})"
        )
    if op.base64:
        try:
            blob = base64.b64decode(blob, altchars=b"-_")
        except binascii.Error as error:
            raise SampleError(f"its pixels are not base64 text ({error})") from None
    height, width = shape[:2] if op.order == "HWC" else shape[1::-1]
    needed = height * width * op.channels
    if len(blob) != needed:
        is_base64 = not op.base64 and len(blob) == 4 * math.ceil(needed / 3)
        remedy = "set base64=True" if is_base64 else "an image file needs Decode, not RawPixels"
        raise SampleError(f"it has {len(blob)} bytes, and {shape} needs {needed}; {remedy}")
    return np.frombuffer(blob, np.uint8).reshape(height, width, op.channels)
