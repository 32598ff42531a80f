"""Functions that the presets share to build their fields and recipes."""

import math
import os
import warnings
from collections.abc import Sequence
from numbers import Real
from typing import Any, Literal

import numpy as np

from feedline.presets._arguments import ImageType, SourceLike
from feedline_protocol import ops
from feedline_protocol.errors import FeedlineWarning, RecipeError
from feedline_protocol.ops.base import Interpolation, Size, height_width
from feedline_protocol.ops.images import ImageLayout, PerChannel
from feedline_protocol.ops.mixing import Mixing
from feedline_protocol.ops.values import DType
from feedline_protocol.recipe import Field, Recipe
from feedline_protocol.sources import Auto, BaseSource, Folder, Source

_TRAINING_OPTIONS: dict[str, Any] = {"shuffle": True, "last_batch": "drop", "on_error": "replace"}


def as_source(source: SourceLike) -> Source:
    if isinstance(source, str | os.PathLike):
        return Auto(os.fspath(source))
    if not isinstance(source, BaseSource):
        raise RecipeError(
            f"source must be a path or an object from feedline.sources, but is a "
            f"{type(source).__name__}. For a list of image paths use Items(paths, labels), and "
            "for a list of shards TFRecord(paths)."
        )
    return source


def with_second_folder(source: SourceLike, parameter: str, path: str | os.PathLike[str]) -> Folder:
    """The folder `source`, with the files of the same names under `path` as its column `mask`."""
    source = as_source(source)
    if not isinstance(source, Auto | Folder):
        raise RecipeError(
            f"With {parameter}, source must be a folder of images, but is a "
            f"{type(source).__name__}. Set masks= on Items or mask_column= on ListFile, or for "
            f"shards {parameter[:-1]}_column= here."
        )
    suffix = source.mask_suffix if isinstance(source, Folder) else ""
    shared = {name: getattr(source, name) for name in BaseSource.__struct_fields__}
    return Folder(source.path, os.fspath(path), suffix, **shared)


def resize_for_crop(
    size: Size,
    crop_pct: float,
    interpolation: Interpolation,
    mode: Literal["center", "squash", "border"] = "center",
) -> ops.Resize:
    """timm's resize before a central crop of `size`, which is `crop_pct` of the resized frame."""
    if not (isinstance(crop_pct, Real) and 0 < crop_pct <= 2):
        raise RecipeError(f"crop_pct must be a fraction such as 0.875, but is {crop_pct!r}")
    height, width = (math.floor(side / crop_pct) for side in height_width(size))
    if mode == "squash":
        return ops.Resize((height, width), interpolation)
    if mode == "border":
        return ops.Resize((height, width), interpolation, keep_ratio="contain")
    if height == width:
        return ops.Resize(height, interpolation)
    return ops.Resize((height, width), interpolation, keep_ratio="cover")


def color_jitter_op(amounts: Any) -> ops.ColorJitter:
    """One number is for brightness, contrast and saturation alike."""
    if isinstance(amounts, ops.ColorJitter):
        return amounts
    if not isinstance(amounts, list | tuple):
        return ops.ColorJitter(amounts, amounts, amounts)
    if len(amounts) not in (3, 4):
        raise RecipeError(
            "color_jitter must be one number, or (brightness, contrast, saturation) with an "
            f"optional hue, but is {amounts!r}"
        )
    return ops.ColorJitter(*amounts)


def mixing_ops(
    mixup: float, cutmix: float, p: float = 1.0, cutmix_chance: float = 0.5
) -> list[ops.Op]:
    """The op, if any, for these two alphas."""
    if mixup and cutmix:
        return [ops.MixUpOrCutMix(mixup, cutmix, cutmix_chance, p=p)]
    if mixup or cutmix:
        return [ops.MixUp(mixup, p=p) if mixup else ops.CutMix(cutmix, p=p)]
    return []


def to_tensor(
    mean: PerChannel, std: PerChannel, dtype: ImageType, layout: ImageLayout
) -> tuple[ops.Op, ...]:
    """The last ops of an image field. For uint8, normalization is left to the trainer."""
    cast = ops.Cast(dtype)
    normalize = () if cast.dtype == "uint8" else (ops.Normalize(mean, std),)
    if normalize and np.max(normalize[0].mean, initial=0) > 1:
        warnings.warn(
            f"mean={mean} is above the brightest pixel: mean and std are for pixels from 0 to 1. "
            "Divide both by 255.",
            FeedlineWarning,
            stacklevel=4,
        )
    return (*normalize, ops.Layout(layout), cast)


def label_field(offset: int = 0, dtype: DType | None = None) -> Field:
    """The field `label`, which is left out if the data has no labels."""
    steps: list[ops.Op] = [ops.Offset(offset)] if offset else []
    return Field("label", (*steps, ops.Cast(dtype)) if dtype else tuple(steps), optional=True)


def training_label(
    image: Field, smoothing: float, num_classes: int | None, dtype: DType | None, offset: int = 0
) -> Field:
    """The field `label`: soft labels if `image` is mixed or there is smoothing, else plain."""
    if not (image.has(Mixing) or smoothing):
        return label_field(offset, dtype)
    if dtype is not None and ops.Cast(dtype).dtype != "float32":
        raise RecipeError(
            "label_dtype must be 'float32' or None with mixup, cutmix or label_smoothing, which "
            f"make soft labels, but is {dtype!r}"
        )
    return Field("label", (*label_field(offset).ops, ops.SoftLabels(num_classes, smoothing)))


def make_recipe(
    source: SourceLike, fields: Sequence[Field], options: dict[str, Any], train: bool, **named: Any
) -> Recipe:
    """Build a preset's recipe from its `**options` and the `named` arguments that Recipe takes."""
    options = (_TRAINING_OPTIONS if train else {}) | named | options
    return Recipe(as_source(source), tuple(options.pop("fields", fields)), **options)
