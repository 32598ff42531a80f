"""Repeating one image's geometry on another image, which may be a whole number of times larger."""

import numpy as np

from feedline_loader.images.pairs import check_sizes
from feedline_loader.ops.affine import warp
from feedline_loader.ops.geometry import pad
from feedline_loader.planning.draws import Draws
from feedline_loader.planning.field import image_op
from feedline_loader.planning.image_plan import ImagePlan, PointTransform
from feedline_protocol import ops


@image_op(ops.SameGeometry)
def same_geometry(op: ops.SameGeometry, plan: ImagePlan, draws: Draws) -> None:
    other = plan.earlier[op.image]
    check_sizes(op, plan.size, other.stored_size)
    # A small image is usually made by rounding down, which drops the last rows and columns.
    plan.crop(plan.broadcast(0), other.stored_size * op.scale)
    for transform in other.transforms():
        _repeat(op, transform, plan)
    plan.min_size = (other.min_size[0] * op.scale, other.min_size[1] * op.scale)
    if other.has_random_crop:
        plan.mark_random_crop()


def _repeat(op: ops.SameGeometry, transform: PointTransform, plan: ImagePlan) -> None:
    size, matrices = transform.size * op.scale, transform.matrix * (1, 1, op.scale)
    shift = np.rint(matrices[:, :, 2]).astype(np.int64)
    match transform.kind:
        case "crop":
            plan.crop(-shift, size)
        case "resize":
            plan.resize(size, op.interpolation or transform.interpolation)
        case "flip":
            for axis in (0, 1):
                plan.flip(matrices[:, axis, axis] < 0, axis)
        case "pad":
            pad(plan, shift, size, op.fill, transform.padding_mode)
        case "warp":
            is_nearest = (op.interpolation or transform.interpolation) == "nearest"
            warp(plan, matrices, "nearest" if is_nearest else "bilinear", op.fill, size)
