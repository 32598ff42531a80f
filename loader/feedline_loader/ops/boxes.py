"""Bounding boxes, which are cropped, resized and flipped with their image, and per-box values."""

from typing import Any

import numpy as np

from feedline_loader.ops.values import as_numbers
from feedline_loader.planning.field import OpContext, value_op
from feedline_loader.planning.image_plan import PointTransform
from feedline_loader.planning.steps import Array
from feedline_loader.row_errors import map_rows
from feedline_protocol import ops
from feedline_protocol.columns import Column
from feedline_protocol.errors import SampleError

# Coordinates stored as fractions of the image often exceed 1 a little. A value above this limit is
# almost certainly in pixels, and is reported as an error.
_MAX_FRACTION = 2


@value_op(ops.Boxes)
def boxes(op: ops.Boxes, column: Column, context: OpContext) -> Column:
    def read_boxes(*coordinates: Any) -> Array:
        parts = [
            np.empty(0) if values is None else as_numbers(values, repr(name)).ravel()
            for name, values in zip(op.columns, coordinates, strict=True)
        ]
        counts = [len(part) for part in parts]
        if len(set(counts)) > 1 or sum(counts) % 4:
            raise SampleError(f"its box columns hold {counts} values, not four for each box")
        xyxy = np.stack(parts, axis=1).reshape(-1, 4).astype(np.float64)
        if not (is_box := (xyxy[:, :2] <= xyxy[:, 2:]).all(axis=1)).all():
            raise SampleError(
                f"its box {xyxy[~is_box][0].round(4).tolist()} is not (left, top, right, bottom); "
                "check the order of the box columns"
            )
        if op.stored_as == "fractions" and (xyxy > _MAX_FRACTION).any():
            raise SampleError(
                f"a box reaches {xyxy.max():g}, which is not a fraction of the image; "
                'set stored_as="pixels"'
            )
        return xyxy

    plan = context.batch.plans[op.image]
    per_image = map_rows(read_boxes, *(context.batch.columns[name] for name in op.columns))
    counts = [len(xyxy) for xyxy in per_image]
    image_of_box = np.repeat(np.arange(len(counts)), counts)
    # Boxes are stored as (x, y), so swap the axes: the plan's transforms take (y, x).
    corners = np.concatenate(per_image).reshape(-1, 2, 2)[:, :, ::-1]
    size = plan.stored_size[image_of_box, None]
    corners = np.clip(corners * size if op.stored_as == "fractions" else corners, 0, size)
    for transform in plan.transforms():
        corners = _transform_boxes(corners, transform, image_of_box)

    ends = np.cumsum(counts)[:-1]
    kept = np.split((corners[:, 1] > corners[:, 0]).all(axis=1), ends)
    context.batch.kept_boxes[context.field] = kept
    transformed = np.split(corners[:, :, ::-1].reshape(-1, 4).astype(np.float32), ends)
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
