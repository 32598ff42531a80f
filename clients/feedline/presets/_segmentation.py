"""Images with a class for each pixel."""

import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from feedline.presets._imagenet import IMAGENET_MEAN, IMAGENET_STD
from feedline.presets._parts import (
    TRAINING,
    ImageLayout,
    ImageType,
    PerChannel,
    SourceLike,
    as_source,
    recipe,
    to_tensor,
)
from feedline_protocol import ops
from feedline_protocol.errors import RecipeError
from feedline_protocol.ops.base import Interpolation, Size, height_width
from feedline_protocol.ops.masks import MaskType
from feedline_protocol.recipe import Field, Recipe
from feedline_protocol.sources import Auto, Folder, Source


def segmentation(
    source: SourceLike,
    *,
    batch_size: int | None,
    masks: str | os.PathLike[str] | None = None,
    size: Size | None = 512,
    scale: tuple[float, float] = (0.5, 2.0),
    train: bool = True,
    mean: PerChannel = IMAGENET_MEAN,
    std: PerChannel = IMAGENET_STD,
    interpolation: Interpolation = "bilinear",
    dtype: ImageType = "float32",
    layout: ImageLayout = "CHW",
    ignore: int = 255,
    relabel: Mapping[int, int] | None = None,
    mask_dtype: MaskType = "int64",
    mask_column: str | None = None,
    **options: Any,
) -> Recipe:
    """`image`, and `mask` [height, width], which is `ignore` wherever the image is padded.

    `train` resizes the shorter side to a random multiple (`scale`) of `size`'s, crops at random,
    flips, shuffles and drops the last short batch; without it, images are letterboxed. With
    `size=None` nothing is resized or cropped: both fields are padded to the batch's largest, and
    `image_size` holds the true sizes. `masks` is the folder of masks for a folder of images.
    """
    if masks is not None:
        source = _with_masks(as_source(source), os.fspath(masks))
    geometry = [] if size is None else _to_size(size, scale, train, interpolation)
    if train:
        geometry.append(ops.RandomHorizontalFlip())
    # A mask is drawn on the pixels as they are stored, so EXIF must not turn them.
    image = [ops.Decode(exif=False), *geometry, *to_tensor(mean, std, dtype, layout)]
    pairs = tuple(dict(relabel or {}).items())
    mask: list[ops.Op] = [ops.Mask(ignore=ignore, dtype=mask_dtype, relabel=pairs)]
    if size is None:
        image.append(ops.Pad())
        mask.append(ops.Pad(ignore))
    fields = [Field("image", tuple(image)), Field("mask", tuple(mask), column=mask_column)]
    return recipe(source, fields, batch_size=batch_size, **((TRAINING if train else {}) | options))


def _with_masks(source: Source, masks: str) -> Folder:
    if not isinstance(source, Auto | Folder):
        raise RecipeError(
            f"With masks, source must be a folder of images, but is a {type(source).__name__}. "
            "Other sources name their masks themselves."
        )
    suffix = source.mask_suffix if isinstance(source, Folder) else ""
    return Folder(source.path, masks, suffix, split=source.split, classes=source.classes)


def _to_size(
    size: Size, scale: tuple[float, float], train: bool, interpolation: Interpolation
) -> list[ops.Op]:
    if not train:
        return [ops.Letterbox(size, interpolation)]
    crop = ops.RandomCrop(size, pad_if_needed=True)
    if np.shape(scale) != (2,) or not 0 < scale[0] <= scale[1] < math.inf:
        raise RecipeError(f"scale must be (low, high) with 0 < low <= high, but is {scale!r}")
    least, most = (max(1, round(each * min(height_width(crop.size)))) for each in scale)
    return [ops.RandomResize(least, most + 1, interpolation), crop]
