"""Crops, resizes and flips, with torchvision's and TensorFlow's arithmetic."""

from typing import Any

import numpy as np
from nvidia.dali import fn

from feedline_loader.planning.candidates import draw_candidates
from feedline_loader.planning.draws import Draws
from feedline_loader.planning.field import image_op
from feedline_loader.planning.image_plan import ImagePlan
from feedline_loader.planning.steps import Padding, Points, Sizes
from feedline_loader.row_errors import reject_rows
from feedline_protocol import ops
from feedline_protocol.errors import RecipeError
from feedline_protocol.ops.base import height_width
from feedline_protocol.ops.geometry import Colour, PaddingMode

_DALI_PAD_MODES = {
    "constant": "pad",
    "edge": "clamp",
    "reflect": "reflect_101",
    "symmetric": "reflect_1001",
}


@image_op(ops.Resize)
def resize(op: ops.Resize, plan: ImagePlan, draws: Draws) -> None:
    size = plan.broadcast(op.size)
    if op.keep_ratio:
        covers = op.keep_ratio == "cover"
        shrink = (np.min if covers else np.max)(plan.size / size, axis=1, keepdims=True)
        plan.resize(np.maximum(np.rint(plan.size / shrink), 1).astype(np.int64), op.interpolation)
        plan.min_size = height_width(op.size) if covers else (1, 1)
        return
    if op.side == "longer":
        plan.resize(_fit_within(plan.size, size), op.interpolation)
        return
    if isinstance(op.size, int):
        size = size * plan.size // _shorter_side(plan.size)
    plan.resize(size, op.interpolation)
    plan.min_size = height_width(op.size)


@image_op(ops.CenterCrop)
def center_crop(op: ops.CenterCrop, plan: ImagePlan, draws: Draws) -> None:
    wanted = height_width(op.size)
    always_fits = _always_fits(wanted, plan)
    size = plan.broadcast(wanted)
    kept = np.minimum(size, plan.size)
    plan.crop(np.rint((plan.size - kept) / 2).astype(np.int64), kept)
    if not always_fits:
        pad(plan, (size - kept) // 2, size, op.fill)
    plan.min_size = wanted


def check_fill(plan: ImagePlan, fill: Colour) -> None:
    if isinstance(fill, tuple) and plan.channels == 1:
        raise RecipeError(f"fill must be one level for an image of one channel, but is {fill}")


def pad(
    plan: ImagePlan, offset: Points, size: Sizes, fill: Colour = 0, mode: PaddingMode = "constant"
) -> None:
    """Place each image on a canvas of `size`, with its top left corner at `offset`."""
    check_fill(plan, fill)

    def build(images: Any, start: Any, shape: Any) -> Any:
        border = {"out_of_bounds_policy": _DALI_PAD_MODES[mode], "fill_values": fill}
        return fn.slice(images, start=start, shape=shape, axes=[0, 1], **border)

    inputs = {"start": (-offset).astype(np.int32), "shape": size.astype(np.int32)}
    plan.pad(Padding(build, inputs, mode=mode, fill=fill), offset, size)


@image_op(ops.CentralAspect)
def central_aspect(op: ops.CentralAspect, plan: ImagePlan, draws: Draws) -> None:
    kept = _fit_within(plan.broadcast(op.aspect), plan.size)
    plan.crop((plan.size - kept) // 2, kept)


@image_op(ops.CentralFraction)
def central_fraction(op: ops.CentralFraction, plan: ImagePlan, draws: Draws) -> None:
    margin = ((plan.size - plan.size * op.fraction) / 2).astype(np.int64)
    margin = np.minimum(margin, (plan.size - 1) // 2)
    plan.crop(margin, plan.size - 2 * margin)


@image_op(ops.RandomResizedCrop)
def random_resized_crop(op: ops.RandomResizedCrop, plan: ImagePlan, draws: Draws) -> None:
    plan.crop(*draw_crop(op, plan.size, draws))
    size = plan.broadcast(op.size)
    if op.interpolation == "random":
        is_bicubic = draws.chance(0.5)
        with plan.only(is_bicubic):
            plan.resize(size, "bicubic")
        with plan.only(~is_bicubic):
            plan.resize(size, "bilinear")
    else:
        plan.resize(size, op.interpolation)
    plan.min_size = height_width(op.size)


def draw_crop(op: ops.RandomResizedCrop, image: Sizes, draws: Draws) -> tuple[Points, Sizes]:
    """Each crop's top left corner and size.

    The size is the first random candidate that fits in the image. If none fits, the crop is the
    largest central crop of an allowed ratio.
    """
    size = draw_candidates(op.scale, op.ratio, draws).first_that_fits(image)
    origin = (draws.uniforms(2) * (image - size + 1)).astype(np.int64)

    if np.count_nonzero(size) < size.size:
        rows = size[:, 0] == 0
        height, width = image[rows].T
        largest = np.stack([width / op.ratio[0], height * op.ratio[1]], axis=-1)
        size[rows] = np.clip(np.rint(largest).astype(np.int64), 1, image[rows])
        origin[rows] = (image[rows] - size[rows]) // 2
    return origin, size


@image_op(ops.RandomHorizontalFlip)
def random_horizontal_flip(op: ops.RandomHorizontalFlip, plan: ImagePlan, draws: Draws) -> None:
    plan.flip(draws.chance(op.p), axis=1)


@image_op(ops.RandomVerticalFlip)
def random_vertical_flip(op: ops.RandomVerticalFlip, plan: ImagePlan, draws: Draws) -> None:
    plan.flip(draws.chance(op.p), axis=0)


@image_op(ops.RandomCrop)
def random_crop(op: ops.RandomCrop, plan: ImagePlan, draws: Draws) -> None:
    wanted = height_width(op.size)
    size, origin = plan.broadcast(wanted), draw_origin(op, plan.size, draws)
    may_be_small = op.pad_if_needed and not _always_fits(wanted, plan)
    if not (may_be_small or any(_padding_sides(op))):
        plan.crop(origin, size)
    elif op.padding_mode == "constant":
        # Crop before padding, so that discarded pixels are neither decoded nor resized.
        start = np.minimum(np.maximum(origin, 0), plan.size - 1)
        stop = np.minimum(np.maximum(origin + size, start + 1), plan.size)
        plan.crop(start, stop - start)
        pad(plan, start - origin, size, op.fill)
    else:
        pad(plan, -origin, size, mode=op.padding_mode)
    plan.min_size = wanted


def draw_origin(op: ops.RandomCrop, image: Sizes, draws: Draws) -> Points:
    """The crop's top left corner in the image. It is negative if it lies in the padding."""
    left, top, right, bottom = _padding_sides(op)
    height, width = height_width(op.size)
    slack = image + np.array([top + bottom - height, left + right - width])
    if not op.pad_if_needed and slack.min() < 0:
        problem = f"too small for RandomCrop({op.size}); resize it first, or set pad_if_needed=True"
        too_small = (slack < 0).any(axis=1)
        reject_rows(too_small, lambda row: f"it is {image[row, 0]} x {image[row, 1]}, {problem}")
    # If the image is smaller than the crop, torchvision pads both sides by the difference, so the
    # image may lie anywhere in the crop.
    offset = (draws.uniforms(2) * (np.abs(slack) + 1)).astype(np.int64) + np.minimum(slack, 0)
    return np.asarray(offset - (top, left))


@image_op(ops.RandomResize)
def random_resize(op: ops.RandomResize, plan: ImagePlan, draws: Draws) -> None:
    shorter = op.min_size + draws.integers(op.max_size - op.min_size)[:, None]
    plan.resize(shorter * plan.size // _shorter_side(plan.size), op.interpolation)
    plan.min_size = (op.min_size, op.min_size)


@image_op(ops.Letterbox)
def letterbox(op: ops.Letterbox, plan: ImagePlan, draws: Draws) -> None:
    size = plan.broadcast(op.size)
    plan.resize(_fit_within(plan.size, size), op.interpolation)
    offset = (size - plan.size) // 2 if op.align == "center" else plan.broadcast(0)
    pad(plan, offset, size, op.fill)
    plan.min_size = height_width(op.size)


def _padding_sides(op: ops.RandomCrop) -> tuple[int, ...]:
    """(left, top, right, bottom), from the one, two or four numbers that the op has."""
    sides = (op.padding,) if isinstance(op.padding, int) else op.padding
    return (sides * 4)[:4]


def _always_fits(size: tuple[int, int], plan: ImagePlan) -> bool:
    return size[0] <= plan.min_size[0] and size[1] <= plan.min_size[1]


def _shorter_side(image: Sizes) -> Sizes:
    return np.minimum(image[:, :1], image[:, 1:])


def _fit_within(image: Sizes, frame: Sizes) -> Sizes:
    """The largest size that has the image's aspect ratio and fits in the frame, rounded down."""
    return np.clip(frame[:, ::-1] * image // image[:, ::-1], 1, frame)
