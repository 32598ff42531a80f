"""Runs an engine directly on arrays, without a server or a decoder."""

import functools

import numpy as np

import feedline_loader.ops  # noqa: F401 (registers the function of every op)
from feedline_loader.engines.cpu.engine import TunedEngine
from feedline_loader.engines.dali.engine import DaliEngine
from feedline_loader.engines.dali.pipelines import DeviceConfig
from feedline_loader.images.prepare import prepare
from feedline_loader.planning.draws import Draws
from feedline_loader.planning.field import IMAGE_OPS
from feedline_loader.planning.image_plan import ImagePlan
from feedline_loader.planning.steps import ImageJob

ENGINES = ("tuned", "dali")


@functools.cache
def _engine(name):
    return TunedEngine(1) if name == "tuned" else DaliEngine(DeviceConfig(1))


def draws_for(rows):
    return Draws(0, np.zeros(rows, np.int64), np.arange(rows))


def plan_for(images, change):
    """`change` is an op, or a function that adds steps to a plan."""
    plan = ImagePlan(np.array([image.shape[:2] for image in images]), images[0].shape[2])
    if callable(change):
        change(plan)
    else:
        IMAGE_OPS[type(change)](change, plan, draws_for(len(images)))
    return plan


def apply_op(engine, images, change):
    """The uint8 HWC images after the change."""
    plan = plan_for(images, change)
    return run_job(engine, ImageJob(images, None, {"": plan.view()}, plan.stored_size))


def crop_job(files, windows_of, op):
    sizes = prepare(files, channels=op.channels, exif=op.exif, max_pixels=10**8).sizes
    windows = np.array([windows_of(size) for size in sizes.tolist()])
    plan = ImagePlan(sizes, op.channels)
    plan.crop(windows[:, :2], windows[:, 2:] - windows[:, :2])
    return ImageJob(files, op, {"": plan.view()}, sizes)


def run_job(engine, job):
    """The images of the job's only view."""
    output = job.views[""].allocate(np.empty)
    _engine(engine).new_runner()(job, {"": output})
    return list(output)
