"""Presets for images with boxes or masks, which must follow the image's crops and flips."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from feedline.presets._arguments import IMAGENET_MEAN, IMAGENET_STD, ImageType, SourceLike
from feedline.presets._box_sources import as_box_source
from feedline.presets._build import as_source, make_recipe, to_tensor, with_second_folder
from feedline.presets._options import preset
from feedline_protocol import ops
from feedline_protocol.errors import RecipeError
from feedline_protocol.ops.base import Interpolation, Size, height_width
from feedline_protocol.ops.images import ImageLayout, PerChannel
from feedline_protocol.ops.masks import MaskType
from feedline_protocol.recipe import Field, Recipe
from feedline_protocol.sources import BoxTable, Mix

_TFRECORD_CLASSES = "image/object/class/label"


@preset
def detection(
    source: SourceLike,
    *,
    batch_size: int | None,
    size: Size | None = 512,
    keep_ratio: bool = False,
    crop_scale: tuple[float, float] | None = None,
    train: bool = True,
    mean: PerChannel = 0.0,
    std: PerChannel = 1.0,
    interpolation: Interpolation = "bilinear",
    dtype: ImageType = "float32",
    layout: ImageLayout = "CHW",
    box_columns: Sequence[str] = ops.Boxes().columns,
    stored_as: Literal["fractions", "pixels"] = "fractions",
    class_column: str = _TFRECORD_CLASSES,
    label_offset: int = 0,
    exif: bool | None = None,
    **options: Any,
) -> Recipe:
    """Object detection: `image`, with ragged `boxes` (left, top, right, bottom) and `classes`.

    size: The output size, or the shorter side with `keep_ratio`. None keeps the stored size. With
    `keep_ratio` or None, images are padded to the batch's largest, and the added field `image_size`
    holds their sizes before padding.
    crop_scale: The (low, high) share of the area that a random crop keeps. By default, no crop.
    train: Flip at random, shuffle, drop the last short batch and replace bad samples.
    exif: Apply the EXIF orientation. By default only for COCO, VOC, YOLO and BoxTable sources,
    which also give `iscrowd`, `difficult`, `image_id` and `original_size`.
    box_columns, stored_as, class_column: Where the annotations are (see `ops.Boxes`), by default as
    in the records of TensorFlow's Object Detection API. Other arguments: see `imagenet_train`.
    """
    geometry: list[ops.Op] = []
    if crop_scale is not None:
        if size is None or keep_ratio:
            raise RecipeError("crop_scale resizes each crop to size. Set size, but not keep_ratio.")
        geometry.append(ops.RandomResizedCrop(size, crop_scale, interpolation=interpolation))
    elif size is not None:
        checked = ops.Resize(size, interpolation).size  # An int or a tuple, whatever was given.
        if keep_ratio and not isinstance(checked, int):
            raise RecipeError(f"With keep_ratio, size is the shorter side: one number, not {size}.")
        geometry.append(ops.Resize(checked if keep_ratio else height_width(checked), interpolation))
    if train:
        geometry.append(ops.RandomHorizontalFlip())
    padding = [ops.Pad()] if size is None or keep_ratio else []
    boxes = ops.Boxes(tuple(box_columns), stored_as)
    columns = {
        "box_columns": None if boxes.columns == ops.Boxes().columns else boxes.columns,
        "label_column": None if class_column == _TFRECORD_CLASSES else class_column,
    }
    table_options = {name: value for name, value in columns.items() if value}
    extras = []
    if annotated := as_box_source(as_source(source), table_options):
        boxes = ops.Boxes(("boxes",), "pixels", size_column="annotated_size")
        if class_column == _TFRECORD_CLASSES or isinstance(annotated, BoxTable):
            class_column = "label"
        extras = [Field(flag, (ops.PerBox(),)) for flag in ("iscrowd", "difficult")]
        # In a Mix, one source's ids may be numbers and another's text, which cannot share a batch.
        extras.append(Field("image_id", column="path" if isinstance(annotated, Mix) else None))
        extras.append(Field("original_size", (ops.OriginalSize(),)))
    # Labelling tools show an image upright, whereas TFRecord's boxes refer to the stored pixels.
    decode = ops.Decode(exif=bool(annotated) if exif is None else exif)
    offset = [ops.Offset(label_offset)] if label_offset else []
    fields = [
        Field("image", (decode, *geometry, *to_tensor(mean, std, dtype, layout), *padding)),
        Field("boxes", (boxes,)),
        Field("classes", (ops.PerBox(), *offset), column=class_column, default=()),
        *extras,
    ]
    return make_recipe(annotated or source, fields, options, train, batch_size=batch_size)


@preset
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
    """Semantic segmentation: `image`, and a [height, width] `mask` that is padded with `ignore`.

    masks, mask_column: The folder of masks for a folder of images, or the column that holds masks.
    train: Resize the shorter side to a random multiple (`scale`) of `size`, crop at random, flip,
    shuffle and drop the last short batch. If false, images are letterboxed to `size`.
    size: None skips resizing, pads both fields to the batch's largest, and adds `image_size`.
    relabel: Maps stored values to classes, such as {255: 1}. Other arguments: see `imagenet_train`.
    """
    if masks is not None:
        source = with_second_folder(source, "masks", masks)
    geometry: list[ops.Op] = []
    if size is not None and train:
        crop = ops.RandomCrop(size, pad_if_needed=True)
        if np.shape(scale) != (2,) or not 0 < scale[0] <= scale[1] < math.inf:
            raise RecipeError(f"scale must be (low, high) with 0 < low <= high, but is {scale!r}")
        side = min(height_width(crop.size))
        low, high = (max(1, round(float(factor * side))) for factor in scale)
        geometry = [ops.RandomResize(low, high + 1, interpolation), crop]
    elif size is not None:
        geometry = [ops.Letterbox(size, interpolation)]
    if train:
        geometry.append(ops.RandomHorizontalFlip())
    # Masks refer to the stored pixels, so the EXIF orientation must be ignored.
    image = [ops.Decode(exif=False), *geometry, *to_tensor(mean, std, dtype, layout)]
    pairs = tuple(dict(relabel or {}).items())
    mask: list[ops.Op] = [ops.Mask(ignore=ignore, dtype=mask_dtype, relabel=pairs)]
    if size is None:
        image.append(ops.Pad())
        mask.append(ops.Pad(ignore))
    fields = [Field("image", tuple(image)), Field("mask", tuple(mask), column=mask_column)]
    return make_recipe(source, fields, options, train, batch_size=batch_size)
