"""Turning a source's image column into an engine job: check each image and read its size."""

import base64
import binascii
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from feedline_loader.blobs import Blobs, StoredColumn
from feedline_loader.images.arrays import convert_arrays, encode_png
from feedline_loader.images.conversion import Conversion
from feedline_loader.images.prepare import prepare
from feedline_loader.ops.values import as_numbers
from feedline_loader.planning.steps import Array, ImageJob, Sizes
from feedline_loader.row_errors import BadRows, map_rows
from feedline_protocol.errors import SampleError
from feedline_protocol.ops import Decode, RawPixels

DecodeOp = Decode | RawPixels


def load_images(
    op: DecodeOp,
    name: str,
    columns: Mapping[str, StoredColumn],
    max_pixels: int,
    known_sizes: Sizes | None = None,
    report_loss: Callable[[str, str], None] = lambda name, loss: None,
) -> ImageJob:
    """A job that holds the images of column `name`. The caller adds a view for each field.

    `report_loss` gets the column's name and the warning for each image that is mostly lost.
    """
    if isinstance(op, Decode) and _is_pixels(column := columns[name], dimensions=(3, 4)):
        with suppress(SampleError):  # The rows that are at fault are found below.
            pixels = convert_arrays(np.asarray(column), op, max_pixels)
            return ImageJob(list(pixels), None, {}, np.tile(pixels.shape[1:3], (len(pixels), 1)))
    blobs: Sequence[Any] = stored if isinstance(stored := columns[name], Blobs) else list(stored)
    converted: dict[int, Array] = {}
    if not isinstance(blobs, Blobs) and not set(map(type, blobs)) <= {bytes, memoryview}:
        if isinstance(op, Decode) and any(map(_is_pixels, blobs)):
            blobs = map_rows(lambda value: _converted(value, op, max_pixels), blobs)
            if all(map(_is_pixels, blobs)):
                return _job_of_arrays(blobs)
            converted = {row: blob for row, blob in enumerate(blobs) if _is_pixels(blob)}
            blobs = [b"" if row in converted else blob for row, blob in enumerate(blobs)]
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
        # A Mix may give both arrays and files, but a job cannot hold both.
        if converted:
            encoded.blobs = files = list(encoded.blobs)
            for row, pixels in converted.items():
                files[row], encoded.sizes[row] = encode_png(pixels), pixels.shape[:2]
                del encoded.errors[row]
        for loss in encoded.losses.values():
            report_loss(name, loss)
        if encoded.errors:
            raise BadRows(encoded.errors)
        return ImageJob(encoded.blobs, op, {}, encoded.sizes)
    shapes = [columns[shape_column] for shape_column in op.extra_columns()]
    arrays = map_rows(lambda blob, *shape: _raw_pixels(op, blob, shape), blobs, *shapes)
    return _job_of_arrays(arrays)


def _job_of_arrays(arrays: list[Any]) -> ImageJob:
    return ImageJob(arrays, None, {}, np.array([array.shape[:2] for array in arrays], np.int64))


def _is_pixels(value: Any, dimensions: tuple[int, int] = (2, 3)) -> bool:
    return isinstance(value, np.ndarray) and value.ndim in dimensions and value.size > 0


def _converted(value: Any, op: Decode, max_pixels: int) -> Any:
    return convert_arrays(value[None], op, max_pixels)[0] if _is_pixels(value) else value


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
