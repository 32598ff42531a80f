"""The usual CIFAR recipe."""

from typing import Any

from feedline.presets._parts import (
    TRAINING,
    ImageLayout,
    ImageType,
    PerChannel,
    SourceLike,
    recipe,
    to_tensor,
)
from feedline.presets._regularizers import Augment, augmenting, classified
from feedline_protocol import ops
from feedline_protocol.ops.base import Size
from feedline_protocol.ops.geometry import PaddingMode
from feedline_protocol.ops.values import DType
from feedline_protocol.recipe import Recipe

CIFAR10_MEAN = (0.4914, 0.4822, 0.4465)
CIFAR10_STD = (0.2470, 0.2435, 0.2616)


def cifar_train(
    source: SourceLike,
    *,
    batch_size: int | None,
    size: Size = 32,
    padding: int = 4,
    padding_mode: PaddingMode = "constant",
    seed: int = 0,
    mean: PerChannel = CIFAR10_MEAN,
    std: PerChannel = CIFAR10_STD,
    dtype: ImageType = "float32",
    layout: ImageLayout = "CHW",
    augment: Augment | None = None,
    erase: float = 0.0,
    mixup: float = 0.0,
    cutmix: float = 0.0,
    label_smoothing: float = 0.0,
    num_classes: int | None = None,
    label_dtype: DType | None = None,
    **options: Any,
) -> Recipe:
    """Pad, crop at random, flip and normalize; shuffled, with the last short batch dropped.

    Nothing is resized. The keywords from `augment` on are those of `imagenet_train`.
    """
    image = (
        ops.Decode(),
        ops.RandomCrop(size, padding, padding_mode=padding_mode),
        ops.RandomHorizontalFlip(),
        *augmenting(augment, "bilinear"),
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
    )
    return recipe(source, fields, batch_size=batch_size, seed=seed, **(TRAINING | options))
