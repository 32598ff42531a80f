"""Normalizing, layout and type, which all fold into an engine's last step."""

from dataclasses import replace

import numpy as np

from feedline_loader.draws import Draws
from feedline_loader.ops.registry import image_op
from feedline_loader.plan import ImagePlan
from feedline_protocol import ops


@image_op(ops.Normalize)
def normalize(op: ops.Normalize, plan: ImagePlan, draws: Draws) -> None:
    finish = plan.finish
    with np.errstate(all="ignore"):
        scale = np.divide(finish.scale, op.max_value) / op.std
        shift = (np.divide(finish.shift, op.max_value) - op.mean) / op.std
        # The kernel takes the first two, and DALI the others.
        if not np.isfinite(np.array([scale, shift, 1 / scale, shift / scale], np.float32)).all():
            op.refuse("std", "with this mean and max_value must give values that float32 can hold")
    dtype = "float32" if finish.dtype == "uint8" else finish.dtype
    plan.finish = replace(
        finish, scale=tuple(scale.tolist()), shift=tuple(shift.tolist()), dtype=dtype
    )


@image_op(ops.Layout)
def layout(op: ops.Layout, plan: ImagePlan, draws: Draws) -> None:
    plan.finish = replace(plan.finish, planar=op.layout == "CHW")


@image_op(ops.Cast)
def cast(op: ops.Cast, plan: ImagePlan, draws: Draws) -> None:
    plan.finish = replace(plan.finish, dtype=op.dtype)
