"""The usual ImageNet recipes, as torchvision runs them."""

import warnings
from typing import Any

from feedline.presets._parts import (
    TRAINING,
    ImageLayout,
    ImageType,
    PerChannel,
    SourceLike,
    label_field,
    recipe,
    to_tensor,
)
from feedline.presets._regularizers import Augment, augmenting, classified
from feedline_protocol import ops
from feedline_protocol.errors import FeedlineWarning
from feedline_protocol.ops.base import Interpolation, Size, height_width
from feedline_protocol.ops.values import DType
from feedline_protocol.recipe import Field, Recipe

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def imagenet_train(
    source: SourceLike,
    *,
    batch_size: int | None,
    size: Size = 224,
    seed: int = 0,
    mean: PerChannel = IMAGENET_MEAN,
    std: PerChannel = IMAGENET_STD,
    interpolation: Interpolation = "bilinear",
    scale: tuple[float, float] = (0.08, 1.0),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
    dtype: ImageType = "float32",
    layout: ImageLayout = "CHW",
    exif: bool = True,
    reduced_decode: bool = False,
    label_offset: int = 0,
    label_dtype: DType | None = None,
    augment: Augment | None = None,
    erase: float = 0.0,
    mixup: float = 0.0,
    cutmix: float = 0.0,
    label_smoothing: float = 0.0,
    num_classes: int | None = None,
    **options: Any,
) -> Recipe:
    """Random resized crop, flip and normalize; shuffled, with the last short batch dropped.

    `erase` is the probability of random erasing. `mixup` and `cutmix` are alphas, and with both
    each batch gets one or the other. They and `label_smoothing` make `label` one float32 weight
    for each of `num_classes`, which by default is the source's.
    """
    image = (
        ops.Decode(exif=exif, reduced=reduced_decode),
        ops.RandomResizedCrop(size, scale, ratio, interpolation),
        ops.RandomHorizontalFlip(),
        *augmenting(augment, interpolation),
        *to_tensor(mean, std, dtype, layout),
    )
    fields = classified(
        image,
        erase=erase,
        mixup=mixup,
        cutmix=cutmix,
        label_smoothing=label_smoothing,
        num_classes=num_classes,
        label_dtype=label_dtype,
        label_offset=label_offset,
    )
    return recipe(source, fields, batch_size=batch_size, seed=seed, **(TRAINING | options))


def imagenet_eval(
    source: SourceLike,
    *,
    batch_size: int | None,
    size: Size = 224,
    resize: Size = 256,
    mean: PerChannel = IMAGENET_MEAN,
    std: PerChannel = IMAGENET_STD,
    interpolation: Interpolation = "bilinear",
    dtype: ImageType = "float32",
    layout: ImageLayout = "CHW",
    exif: bool = True,
    reduced_decode: bool = False,
    label_offset: int = 0,
    label_dtype: DType | None = None,
    **options: Any,
) -> Recipe:
    """Resize the shorter side, crop the centre and normalize; in order, every sample once."""
    resizing, crop = ops.Resize(resize, interpolation), ops.CenterCrop(size)
    if min(height_width(crop.size)) > min(height_width(resizing.size)):
        warnings.warn(
            f"size={size} is larger than resize={resize}, so images get a black border. "
            "Raise resize too.",
            FeedlineWarning,
            stacklevel=2,
        )
    image = (
        ops.Decode(exif=exif, reduced=reduced_decode),
        resizing,
        crop,
        *to_tensor(mean, std, dtype, layout),
    )
    fields = [Field("image", image), label_field(label_offset, label_dtype)]
    return recipe(source, fields, batch_size=batch_size, **options)
