"""Segmentation masks, which get the same crops, resizes and warps as their image, in NumPy."""

from typing import Any

import numpy as np

from feedline_loader.images.pillow import decode_mask
from feedline_loader.ops.values import cast_exactly
from feedline_loader.planning.field import OpContext, value_op
from feedline_loader.planning.steps import Array, Sizes
from feedline_loader.row_errors import map_rows
from feedline_protocol import ops
from feedline_protocol.columns import Column
from feedline_protocol.errors import SampleError

# An output pixel's centre often maps exactly between two input pixels. Adding this offset always
# selects the higher index, whatever the rounding error.
_EDGE_EPSILON = 1e-7


@value_op(ops.Mask)
def mask(op: ops.Mask, column: Column, context: OpContext) -> Column:
    plan, limits = context.batch.plans[op.image], context.batch.limits
    limits.check_batch(len(column), int(plan.size.prod(axis=1).sum()) * np.dtype(op.dtype).itemsize)
    inverses = [(transform.inverse_matrix(), transform.size) for transform in plan.transforms()]
    masks: Column
    if (plan.size == plan.size[0]).all():
        masks = np.empty((len(column), *plan.size[0]), op.dtype)
    else:
        masks = [np.empty(size, op.dtype) for size in plan.size]
    table = _relabel_table(op)

    def fill(row: int, value: Any) -> None:
        stored = read_mask(op, value, plan.stored_size[row], limits.max_pixels)
        classes = _class_ids(stored, table, op, context.field)
        steps = [(matrices[row], sizes[row]) for matrices, sizes in inverses]
        masks[row][...] = _transform_mask(classes, steps, op.ignore)

    map_rows(fill, range(len(column)), column)
    context.batch.mask_fields.add(context.field)
    return masks


def read_mask(op: ops.Mask, value: Any, size: Array, max_pixels: int) -> Array:
    height, width = size.tolist()
    if isinstance(value, bytes | memoryview):
        value = np.frombuffer(value, np.uint8) if op.raw else decode_mask(value, max_pixels)
    if not isinstance(value, np.ndarray):
        raise SampleError("its mask is neither one image file nor a list of numbers")
    if value.ndim < 2 and value.size == height * width:
        return value.reshape(height, width)
    if value.shape != (height, width):
        is_transposed = value.shape == (width, height)
        remedy = "; if EXIF rotates the image, set Decode(exif=False)" if is_transposed else ""
        shape = " x ".join(map(str, value.shape))
        raise SampleError(f"its mask has {shape} values, and its image {height} x {width}{remedy}")
    return value


def _relabel_table(op: ops.Mask) -> Array | None:
    if not op.relabel:
        return None
    stored, classes = np.array(op.relabel).T
    table = np.arange(max(256, stored.max() + 1))
    table[stored] = classes
    return table.astype(np.uint8) if 0 <= table.min() <= table.max() < 256 else table


def _class_ids(stored: Array, table: Array | None, op: ops.Mask, field: str) -> Array:
    """The mask's class ids after relabelling, as uint8 where possible, for speed.

    The whole mask is checked, so whether a sample is bad does not depend on its crop.
    """
    if stored.dtype != np.uint8:
        stored = cast_exactly(stored, np.int64, field)
    if table is not None:
        relabelled = table.take(stored, mode="clip")
        if stored.dtype != np.uint8:
            relabelled = np.where((stored >= 0) & (stored < len(table)), relabelled, stored)
        stored = relabelled
    if stored.dtype != np.uint8:
        return cast_exactly(stored, op.dtype, field)
    return stored if 0 <= op.ignore < 256 else stored.astype(op.dtype)


def _transform_mask(classes: Array, steps: list[tuple[Array, Sizes]], ignore: int) -> Array:
    """Resample a mask by nearest neighbour. Each step is an inverse matrix and an output size."""
    indices = [np.arange(side) for side in classes.shape]
    for matrix, size in steps:
        y, x = (np.arange(side) + 0.5 for side in size)
        if matrix[0, 1] == matrix[1, 0] == 0:
            # Crops, flips and resizes only select rows and columns, so combine their indices.
            coordinates = matrix[0, 0] * y + matrix[0, 2], matrix[1, 1] * x + matrix[1, 2]
            indices = [
                np.append(earlier, -1)[_pixel_index(along_axis, len(earlier))]
                for earlier, along_axis in zip(indices, coordinates, strict=True)
            ]
            continue
        with_border = _gather(classes, [np.append(axis, -1) for axis in indices], ignore)
        rows, columns = (
            _pixel_index(from_y * y[:, None] + (from_x * x + shift), len(earlier))
            for (from_y, from_x, shift), earlier in zip(matrix, indices, strict=True)
        )
        classes = with_border[rows, columns]
        indices = [np.arange(side) for side in classes.shape]
    return _gather(classes, indices, ignore)


def _pixel_index(coordinates: Array, length: int) -> Array:
    """The index of the pixel at each coordinate, or -1 or `length` outside the image.

    Callers append one border element to the axis, and both -1 and `length` select that element.
    """
    return np.asarray(np.clip(np.floor(coordinates + _EDGE_EPSILON), -1, length), np.intp)


def _gather(classes: Array, indices: list[Array], ignore: int) -> Array:
    """The rows and columns at `indices`, with `ignore` where an index is -1."""
    rows, columns = indices
    gathered = classes.take(rows, axis=0).take(columns, axis=1)
    gathered[rows < 0] = gathered[:, columns < 0] = ignore
    return np.asarray(gathered)
