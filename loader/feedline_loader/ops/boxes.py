"""Bounding boxes, which are cropped, resized and flipped with their image, and per-box values."""

from typing import Any

import numpy as np

from feedline_loader.images.boxes import boxes_in_pixels
from feedline_loader.ops.values import as_numbers
from feedline_loader.planning.field import OpContext, value_op
from feedline_loader.planning.image_plan import PointTransform
from feedline_loader.planning.steps import Array
from feedline_loader.row_errors import map_rows
from feedline_protocol import ops
from feedline_protocol.columns import Column
from feedline_protocol.errors import SampleError


@value_op(ops.OriginalSize)
def original_size(op: ops.OriginalSize, column: Column, context: OpContext) -> Column:
    return context.batch.plans[op.image].stored_size.copy()


@value_op(ops.Boxes)
def boxes(op: ops.Boxes, column: Column, context: OpContext) -> Column:
    def read_boxes(size: list[int], *values: Any) -> Array:
        parts = [
            np.empty(0) if cell is None else as_numbers(cell, repr(name))
            for name, cell in zip(op.columns, values, strict=False)
        ]
        return boxes_in_pixels(op, parts, size, *values[len(parts) :])

    plan = context.batch.plans[op.image]
    stored = (context.batch.columns[name] for name in op.extra_columns())
    per_image = map_rows(read_boxes, plan.stored_size.tolist(), *stored)
    counts = [len(xyxy) for xyxy in per_image]
    image_of_box = np.repeat(np.arange(len(counts)), counts)
    # Boxes are stored as (x, y), so swap the axes: the plan's transforms take (y, x).
    corners = np.concatenate(per_image).reshape(-1, 2, 2)[:, :, ::-1]
    corners = np.clip(corners, 0, plan.stored_size[image_of_box, None])
    for transform in plan.transforms():
        corners = _transform_boxes(corners, transform, image_of_box)

    # Round first, or a sliver could be delivered with no area, which torchvision's models refuse.
    corners = corners.astype(np.float32)
    ends = np.cumsum(counts)[:-1]
    kept = np.split((corners[:, 1] > corners[:, 0]).all(axis=1), ends)
    context.batch.kept_boxes[context.field] = kept
    transformed = np.split(corners[:, :, ::-1].reshape(-1, 4), ends)
    return [xyxy[keep] for xyxy, keep in zip(transformed, kept, strict=True)]


def _transform_boxes(corners: Array, transform: PointTransform, image_of_box: Array) -> Array:
    """The axis-aligned box around each transformed box, clipped to the image."""
    matrix = transform.matrix[image_of_box]
    centre = np.einsum("nij,nj->ni", matrix[:, :, :2], corners.mean(axis=1)) + matrix[:, :, 2]
    extent = np.abs(corners[:, 1] - corners[:, 0])
    has_area = (extent > 0).all(axis=1, keepdims=True)
    half = np.einsum("nij,nj->ni", np.abs(matrix[:, :, :2]), extent * has_area) / 2
    transformed = np.stack([centre - half, centre + half], axis=1)
    return np.asarray(np.clip(transformed, 0, transform.size[image_of_box, None]))


@value_op(ops.PerBox)
def per_box(op: ops.PerBox, column: Column, context: OpContext) -> Column:
    def select_kept(value: Any, kept: Array) -> Any:
        is_array = isinstance(value, np.ndarray | np.generic)
        values = np.atleast_1d(value) if is_array else value if isinstance(value, list) else [value]
        if len(values) != len(kept):
            raise SampleError(f"{context.field!r} has {len(values)} values for {len(kept)} boxes")
        if isinstance(values, np.ndarray):
            return values[kept]
        return [item for item, keep in zip(values, kept, strict=True) if keep]

    return map_rows(select_kept, column, context.batch.kept_boxes[op.boxes])
