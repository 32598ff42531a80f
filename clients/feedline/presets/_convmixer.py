"""ConvMixer's training recipe, as MindSpore's operators run it."""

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
from feedline_protocol import ops
from feedline_protocol.ops.base import Interpolation, Size
from feedline_protocol.recipe import Field, Recipe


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
    """Random resized crop, flip and normalize, with int32 labels; shuffled, last batch dropped."""
    image = (
        ops.Decode(exif=exif),
        ops.RandomResizedCrop(size, scale, ratio, interpolation),
        ops.RandomHorizontalFlip(),
        *to_tensor(mean, std, dtype, layout),
    )
    fields = [Field("image", image), label_field(label_offset, "int32")]
    return recipe(source, fields, batch_size=batch_size, seed=seed, **(TRAINING | options))
