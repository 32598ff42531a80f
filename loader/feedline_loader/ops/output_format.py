"""Normalize, Layout and Cast on images, which all fuse into the plan's OutputFormat."""

from functools import lru_cache

import numpy as np
from msgspec.structs import replace

from feedline_loader.planning.draws import Draws
from feedline_loader.planning.field import image_op
from feedline_loader.planning.image_plan import ImagePlan
from feedline_loader.planning.steps import OutputFormat
from feedline_protocol import ops


@image_op(ops.Normalize)
def normalize(op: ops.Normalize, plan: ImagePlan, draws: Draws) -> None:
    plan.output_format = _normalized(op, plan.output_format)


@lru_cache
def _normalized(op: ops.Normalize, output_format: OutputFormat) -> OutputFormat:
    with np.errstate(all="ignore"):
        scale = np.divide(output_format.scale, op.max_value) / op.std
        shift = (np.divide(output_format.shift, op.max_value) - op.mean) / op.std
        # The C kernel uses scale and shift, and DALI uses 1 / scale and shift / scale, so all four
        # must be finite.
        if not np.isfinite(np.array([scale, shift, 1 / scale, shift / scale], np.float32)).all():
            op.refuse("std", "with this mean and max_value must give values that float32 can hold")
    dtype = "float32" if output_format.dtype == "uint8" else output_format.dtype
    return replace(
        output_format, scale=tuple(scale.tolist()), shift=tuple(shift.tolist()), dtype=dtype
    )


@image_op(ops.Layout)
def layout(op: ops.Layout, plan: ImagePlan, draws: Draws) -> None:
    plan.output_format = replace(plan.output_format, planar=op.layout == "CHW")


@image_op(ops.Cast)
def cast(op: ops.Cast, plan: ImagePlan, draws: Draws) -> None:
    plan.output_format = replace(plan.output_format, dtype=op.dtype)
