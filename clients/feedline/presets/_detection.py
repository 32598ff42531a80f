"""Images with their boxes, from records of TensorFlow's Object Detection API."""

from collections.abc import Sequence
from typing import Any, Literal

from feedline.presets._parts import (
    TRAINING,
    ImageLayout,
    ImageType,
    PerChannel,
    SourceLike,
    recipe,
    to_tensor,
)
from feedline_protocol import ops
from feedline_protocol.errors import RecipeError
from feedline_protocol.ops.base import Interpolation, Size, height_width
from feedline_protocol.recipe import Field, Recipe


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
    class_column: str = "image/object/class/label",
    label_offset: int = 0,
    **options: Any,
) -> Recipe:
    """`image`, and ragged `boxes` (left, top, right, bottom, in its pixels) and `classes`.

    With `keep_ratio`, `size` is the shorter side, and with `size=None` nothing is resized; either
    way images are padded to the batch's largest, and `image_size` holds their true sizes.
    `train` flips at random, shuffles and drops the last short batch. `crop_scale` is the range
    of the area that a random crop keeps.
    """
    geometry = _geometry(size, keep_ratio, crop_scale, interpolation)
    if train:
        geometry.append(ops.RandomHorizontalFlip())
    padding = [ops.Pad()] if size is None or keep_ratio else []
    # Boxes refer to the pixels as they are stored, so EXIF must not turn them.
    image = (ops.Decode(exif=False), *geometry, *to_tensor(mean, std, dtype, layout), *padding)
    offset = [ops.Offset(label_offset)] if label_offset else []
    fields = [
        Field("image", image),
        Field("boxes", (ops.Boxes(tuple(box_columns), stored_as),)),
        Field("classes", (ops.PerBox(), *offset), column=class_column, default=()),
    ]
    return recipe(source, fields, batch_size=batch_size, **((TRAINING if train else {}) | options))


def _geometry(
    size: Size | None,
    keep_ratio: bool,
    crop_scale: tuple[float, float] | None,
    interpolation: Interpolation,
) -> list[ops.Op]:
    if crop_scale is not None:
        if size is None or keep_ratio:
            raise RecipeError("crop_scale resizes each crop to size. Set size, and not keep_ratio.")
        return [ops.RandomResizedCrop(size, crop_scale, interpolation=interpolation)]
    if size is None:
        return []
    checked = ops.Resize(size, interpolation).size
    if keep_ratio and not isinstance(checked, int):
        raise RecipeError(f"With keep_ratio, size is the shorter side: one number, not {size}.")
    return [ops.Resize(checked if keep_ratio else height_width(checked), interpolation)]
