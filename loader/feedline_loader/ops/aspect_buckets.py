"""Resizing and cropping each image to the size of its aspect-ratio bucket."""

import numpy as np

from feedline_loader.planning.draws import Draws
from feedline_loader.planning.field import image_op
from feedline_loader.planning.image_plan import ImagePlan
from feedline_protocol import ops


@image_op(ops.AspectBuckets)
def aspect_buckets(op: ops.AspectBuckets, plan: ImagePlan, draws: Draws) -> None:
    assert plan.buckets is not None
    size = np.array(op.sizes)[plan.buckets]
    scale = (size / plan.size).max(axis=1, keepdims=True)
    plan.resize(np.rint(plan.size * scale).astype(np.int64), op.interpolation)
    slack = plan.size - size
    origin = draws.uniforms(2) * (slack + 1) if op.random_crop else np.rint(slack / 2)
    plan.crop(origin.astype(np.int64), size)
    height, width = map(min, zip(*op.sizes, strict=True))
    plan.min_size = (height, width)
