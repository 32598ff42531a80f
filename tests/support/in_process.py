"""An engine run on arrays, with no server and no decoder in between."""

import functools

import numpy as np

from feedline_loader.draws import Draws
from feedline_loader.engines.dali import DaliEngine
from feedline_loader.engines.pipelines import Placement
from feedline_loader.engines.steps import ImageJob
from feedline_loader.engines.tuned import TunedEngine
from feedline_loader.ops.registry import IMAGE_OPS
from feedline_loader.plan import ImagePlan

ENGINES = ("tuned", "graph")


@functools.cache
def _engine(name):
    return TunedEngine(1) if name == "tuned" else DaliEngine(Placement(1))


def draws_for(rows):
    return Draws(0, np.zeros(rows, np.int64), np.arange(rows))


def planned(images, change):
    """`change` is an op, or a function that adds steps to a plan."""
    plan = ImagePlan(np.array([image.shape[:2] for image in images]), images[0].shape[2])
    if callable(change):
        change(plan)
    else:
        IMAGE_OPS[type(change)](change, plan, draws_for(len(images)))
    return plan


def changed(engine, images, change):
    """The uint8 HWC images after the change."""
    plan = planned(images, change)
    output = plan.view().allocate(np.empty)
    _engine(engine).runner()(
        ImageJob(images, None, {"": plan.view()}, plan.stored_size), {"": output}
    )
    return list(output)
