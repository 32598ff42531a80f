"""Presets for image classification."""

import os
import warnings
from typing import Any, Literal

import msgspec

from feedline.presets._arguments import IMAGENET_MEAN, IMAGENET_STD, ImageType, SourceLike
from feedline.presets._build import (
    as_source,
    color_jitter_op,
    label_field,
    make_recipe,
    mixing_ops,
    resize_for_crop,
    to_tensor,
    training_label,
)
from feedline.presets._options import preset
from feedline_protocol import ops
from feedline_protocol.errors import FeedlineWarning, RecipeError
from feedline_protocol.ops.base import Interpolation, Size, height_width
from feedline_protocol.ops.geometry import PaddingMode
from feedline_protocol.ops.images import ImageLayout, PerChannel
from feedline_protocol.ops.values import DType
from feedline_protocol.recipe import Field, Recipe
from feedline_protocol.sources import Auto, Items, ListFile, Source, Split

CIFAR10_MEAN = (0.4914, 0.4822, 0.4465)
CIFAR10_STD = (0.2470, 0.2435, 0.2616)

Augment = Literal["randaugment", "trivialaugment"] | ops.RandAugment | ops.TrivialAugmentWide


@preset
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
    flip: bool | float = True,
    color_jitter: float | tuple[float, ...] | ops.ColorJitter | None = None,
    augment: Augment | None = None,
    erase: float = 0.0,
    mixup: float = 0.0,
    cutmix: float = 0.0,
    label_smoothing: float = 0.0,
    num_classes: int | None = None,
    **options: Any,
) -> Recipe:
    """ImageNet training as in torchvision: random resized crop, flip and normalize.

    Batches hold `image` and `label`. They are shuffled, the last short batch is dropped and bad
    samples are replaced. `source` is a path or a source, and other keywords go to `Recipe`.

    size, scale, ratio, interpolation: As in `ops.RandomResizedCrop`.
    mean, std: For pixels from 0 to 1. With `dtype="uint8"`, nothing is normalized.
    exif, reduced_decode: `exif` and `reduced` of `ops.Decode`.
    label_offset, label_dtype: A number to add to the labels, and a type to cast them to.
    flip: Whether to mirror half of the images left to right, or the probability of doing so.
    color_jitter: The first three or four arguments of `ops.ColorJitter`, or one number for
    brightness, contrast and saturation.
    augment: An augmentation policy to apply after the flip and the jitter.
    erase: The probability that `ops.RandomErasing` overwrites a rectangle of an image.
    mixup, cutmix: The alphas of MixUp and CutMix. If both are set, each batch gets one of the two.
    With mixing or `label_smoothing`, `label` holds one float32 weight per class. `num_classes`
    defaults to the source's number of classes.
    """
    steps = (
        ops.Decode(exif=exif, reduced=reduced_decode),
        ops.RandomResizedCrop(size, scale, ratio, interpolation),
        *_flip_ops(flip),
        *([color_jitter_op(color_jitter)] if color_jitter else []),
        *_augment_ops(augment, interpolation),
        *to_tensor(mean, std, dtype, layout),
        *_erase_and_mix_ops(erase, mixup, cutmix),
    )
    image = Field("image", steps)
    label = training_label(image, label_smoothing, num_classes, label_dtype, label_offset)
    fields = [image, label]
    return make_recipe(source, fields, options, train=True, batch_size=batch_size, seed=seed)


@preset
def imagenet_eval(
    source: SourceLike,
    *,
    batch_size: int | None,
    size: Size = 224,
    resize: Size = 256,
    crop_pct: float | None = None,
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
    """For evaluation: resize the shorter side to `resize`, crop the central `size` and normalize.

    `crop_pct` replaces `resize` by `size / crop_pct`, rounded down, as in timm. Every sample
    appears once, in order. The other arguments are as in `imagenet_train`.
    """
    resize_op, crop = ops.Resize(resize, interpolation), ops.CenterCrop(size)
    if crop_pct is not None:
        if resize != 256:
            raise RecipeError("presets.imagenet_eval: crop_pct sets resize. Give only one of them.")
        resize_op = resize_for_crop(crop.size, crop_pct, interpolation)
    elif min(height_width(crop.size)) > min(height_width(resize_op.size)):
        warnings.warn(
            f"size={size} is larger than resize={resize}, so images get a black border. "
            "Raise resize too.",
            FeedlineWarning,
            stacklevel=3,
        )
    decode = ops.Decode(exif=exif, reduced=reduced_decode)
    image = (decode, resize_op, crop, *to_tensor(mean, std, dtype, layout))
    fields = [Field("image", image), label_field(label_offset, label_dtype)]
    return make_recipe(source, fields, options, train=False, batch_size=batch_size)


@preset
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
    """CIFAR training: pad each side by `padding`, crop `size` at random, flip and normalize.

    Nothing is resized. Shuffling and the other arguments are as in `imagenet_train`.
    """
    steps = (
        ops.Decode(),
        ops.RandomCrop(size, padding, padding_mode=padding_mode),
        ops.RandomHorizontalFlip(),
        *_augment_ops(augment, "bilinear"),
        *to_tensor(mean, std, dtype, layout),
        *_erase_and_mix_ops(erase, mixup, cutmix),
    )
    image = Field("image", steps)
    fields = [image, training_label(image, label_smoothing, num_classes, label_dtype)]
    return make_recipe(source, fields, options, train=True, batch_size=batch_size, seed=seed)


@preset
def convmixer(
    source: SourceLike,
    *,
    batch_size: int | None,
    size: Size = 224,
    seed: int = 0,
    mean: PerChannel = 0.1307,
    std: PerChannel = 0.3081,
    interpolation: Interpolation = "bilinear_opencv",
    scale: tuple[float, float] = (0.08, 1.0),
    ratio: tuple[float, float] = (0.75, 1.333),
    dtype: ImageType = "float32",
    layout: ImageLayout = "CHW",
    exif: bool = False,
    label_offset: int = 0,
    **options: Any,
) -> Recipe:
    """ConvMixer training as in MindSpore: `imagenet_train` with other defaults and int32 labels."""
    image = (
        ops.Decode(exif=exif),
        ops.RandomResizedCrop(size, scale, ratio, interpolation),
        ops.RandomHorizontalFlip(),
        *to_tensor(mean, std, dtype, layout),
    )
    fields = [Field("image", image), label_field(label_offset, "int32")]
    return make_recipe(source, fields, options, train=True, batch_size=batch_size, seed=seed)


@preset
def inception(
    source: SourceLike,
    *,
    batch_size: int | None,
    split: Literal["train", "test"] = "train",
    test_rate: float = 0.2,
    split_seed: int = 0,
    height: int = 299,
    width: int = 299,
    channels: Literal[1, 3] = 3,
    root: str | os.PathLike[str] | None = None,
    seed: int = 0,
    **options: Any,
) -> Recipe:
    """Inception's input: the central 87.5%, resized as in TensorFlow 1, as HWC from -1 to 1.

    Labels are int32. The "test" `split` is `int(test_rate * count)` samples, chosen by
    `split_seed` alone. Both splits are shuffled. If the loader has `repeat=`, batches span epochs.
    The paths in a list file are relative to `root`, by default the file's folder.
    """
    image = (
        ops.Decode(channels, exif=False),
        ops.CentralFraction(0.875),
        ops.Resize((height, width), "bilinear_tf1"),
        ops.Normalize(0.5, 0.5),
    )
    options = {"shuffle": True, "last_batch": "wrap"} | options
    part = _with_split(as_source(source), Split(split, test_rate, split_seed), root)
    fields = [Field("image", image), label_field(dtype="int32")]
    return make_recipe(part, fields, options, split == "train", batch_size=batch_size, seed=seed)


def _with_split(source: Source, split: Split, root: str | os.PathLike[str] | None) -> Source:
    if source.split is not None:
        raise RecipeError(
            "The source has a split already. Leave it out, and pass split=, test_rate= and "
            "split_seed= to presets.inception."
        )
    settings: dict[str, Any] = msgspec.structs.asdict(source) | {"split": split}
    if root is None:
        return type(source)(**settings)
    if not isinstance(source, Auto | ListFile | Items):
        raise RecipeError(
            f"root= is for a list of paths, not for a {type(source).__name__}. Leave it out."
        )
    kind = Items if isinstance(source, Items) else ListFile
    settings["root"] = root
    return kind(**settings)


def _flip_ops(flip: bool | float) -> list[ops.Op]:
    # A configuration file may spell True as 1.
    is_true = flip == 1 and not isinstance(flip, float)
    return [ops.RandomHorizontalFlip(0.5 if is_true else flip)] if flip else []


def _augment_ops(augment: Augment | None, interpolation: Interpolation) -> tuple[ops.Op, ...]:
    if augment is None:
        return ()
    if isinstance(augment, ops.RandAugment | ops.TrivialAugmentWide):
        return (augment,)
    if augment not in ("randaugment", "trivialaugment"):
        raise RecipeError(
            "augment must be 'randaugment', 'trivialaugment', one of those two ops or None, but "
            f"is {augment!r}"
        )
    policy = ops.RandAugment if augment == "randaugment" else ops.TrivialAugmentWide
    return (policy(interpolation="nearest" if interpolation == "nearest" else "bilinear"),)


def _erase_and_mix_ops(erase: float, mixup: float, cutmix: float) -> list[ops.Op]:
    steps: list[ops.Op] = [ops.RandomErasing(erase)] if erase else []
    return [*steps, *mixing_ops(mixup, cutmix)]
