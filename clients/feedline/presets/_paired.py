"""A preset for tasks that turn one image into another, such as denoising and super-resolution."""

import os
from typing import Any

from feedline.presets._arguments import ImageType, SourceLike
from feedline.presets._build import make_recipe, to_tensor, with_second_folder
from feedline.presets._options import preset
from feedline_protocol import ops
from feedline_protocol.ops.base import Size
from feedline_protocol.ops.images import ImageLayout, PerChannel
from feedline_protocol.recipe import Field, Recipe


@preset
def paired(
    source: SourceLike,
    *,
    batch_size: int | None,
    targets: str | os.PathLike[str] | None = None,
    size: Size | None = 256,
    scale: int = 1,
    train: bool = True,
    mean: PerChannel = 0.0,
    std: PerChannel = 1.0,
    dtype: ImageType = "float32",
    layout: ImageLayout = "CHW",
    image_column: str = "image",
    target_column: str = "mask",
    **options: Any,
) -> Recipe:
    """`image` and `target`, which are cut from the same place and flipped together.

    targets: For a folder of images, the folder that holds the targets under the same names.
    size: The crop of `image`. None keeps whole images, padded to the batch's largest.
    scale: How many times as high and as wide as its image a target is.
    train: Crop and flip at random, shuffle and drop the last short batch. Else crop the centre.
    image_column, target_column: A source's second file is its column `mask`, whatever it shows.
    """
    if targets is not None:
        source = with_second_folder(source, "targets", targets)
    geometry: list[ops.Op] = []
    if size is not None:
        geometry.append(ops.RandomCrop(size) if train else ops.CenterCrop(size))
    if train:
        geometry.append(ops.RandomHorizontalFlip())
    output = (*to_tensor(mean, std, dtype, layout), *([ops.Pad()] if size is None else []))
    # A target is computed from its image's stored pixels or the reverse, and often loses the EXIF.
    decode = ops.Decode(exif=False)
    fields = [
        Field("image", (decode, *geometry, *output), image_column),
        Field("target", (decode, ops.SameGeometry(scale=scale), *output), target_column),
    ]
    return make_recipe(source, fields, options, train, batch_size=batch_size)
