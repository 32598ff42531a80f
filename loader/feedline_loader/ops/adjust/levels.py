"""Adjustments that map each of a channel's 256 levels to a new level."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from nvidia.dali import fn, math, types

from feedline_loader.ops.adjust.conversions import floor_to_uint8, per_row, run_kernel
from feedline_loader.planning.image_plan import ImagePlan
from feedline_loader.planning.steps import Array

_PER_CHANNEL = {"axes": [0, 1], "keep_dims": True}


def solarize(plan: ImagePlan, threshold: ArrayLike) -> None:
    def build(images: Any, threshold: Any) -> Any:
        return images ^ ((images >= threshold) * types.Constant(255).uint8())

    def host(image: Array, threshold: np.uint8) -> Array:
        return np.asarray(image ^ -(image >= threshold).view(np.uint8))

    plan.apply(build, host=host, threshold=per_row(plan, np.ceil(threshold), np.uint8))


def brighten_dark_half(plan: ImagePlan, amount: ArrayLike) -> None:
    """Add `amount`, at most 128, to the levels below 128."""

    def add(images: Any, amount: Any) -> Any:
        return images + (images < 128) * amount

    plan.apply(add, host=add, amount=per_row(plan, amount, np.uint8))


def posterize(plan: ImagePlan, bits: ArrayLike) -> None:
    def keep_bits(images: Any, mask: Any) -> Any:
        return images & mask

    masks = 256 - 2 ** (8 - np.asarray(bits))
    plan.apply(keep_bits, host=keep_bits, mask=per_row(plan, masks, np.uint8))


def autocontrast(plan: ImagePlan) -> None:
    def build(images: Any) -> Any:
        low = fn.reductions.min(images, **_PER_CHANNEL)
        span = fn.reductions.max(images, **_PER_CHANNEL) * 1.0 - low
        # A flat channel stays as it is.
        offset, span = low * 1.0 * (span > 0), span + 255.0 * (span == 0)
        return floor_to_uint8((images - offset) * 255.0 / span)

    plan.apply(build, host=lambda image: run_kernel("spread_levels", image, False))


def equalize(plan: ImagePlan) -> None:
    def build(images: Any) -> Any:
        # Pillow's cumulative histogram excludes the level itself and DALI's includes it. Equalizing
        # the inverted image makes the two agree.
        equalized = 255.0 - fn.equalize(images ^ types.Constant(255).uint8())
        top = fn.reductions.max(images, **_PER_CHANNEL)
        is_below_top = fn.cast(images < top, dtype=types.UINT8)
        pixels_per_level = fn.reductions.sum(is_below_top, **_PER_CHANNEL) / 255.0
        # Pillow rounds the pixels per level down, and leaves the channel unchanged if that gives 0.
        step = math.floor(pixels_per_level)
        stretch = pixels_per_level / math.max(step, 1.0) * (step > 0)
        return fn.cast(equalized * stretch + images * (step == 0), dtype=types.UINT8)

    plan.apply(build, host=lambda image: run_kernel("spread_levels", image, True))
