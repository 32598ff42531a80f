"""Ops that resize, crop and flip an image. A `size` is one number or (height, width)."""

from typing import Annotated, Literal

import msgspec

from feedline_protocol.ops.base import BaseOp, Interpolation, Side, Size
from feedline_protocol.spec import PositiveFloat, Probability

Fraction = Annotated[float, msgspec.Meta(gt=0, le=1)]
Fill = Annotated[int, msgspec.Meta(ge=0, le=255)]
Colour = Fill | Annotated[tuple[Fill, ...], msgspec.Meta(min_length=3, max_length=3)]
"""One level for all channels, or (red, green, blue)."""
Margin = Annotated[int, msgspec.Meta(ge=0, le=65535)]
CropInterpolation = Literal[Interpolation, "random"]
PaddingMode = Literal["constant", "edge", "reflect", "symmetric"]


class Resize(BaseOp, frozen=True, tag="resize"):
    """Resize to `size`: (height, width), or the length of `side`, which keeps the aspect ratio.

    With `keep_ratio`, `size` is a frame. The image gets the smallest size that will "cover" the
    frame, or the largest that the frame will "contain", rounded to the nearest pixel.
    """

    size: Size
    interpolation: Interpolation = "bilinear"
    side: Literal["shorter", "longer"] = "shorter"
    keep_ratio: Literal["cover", "contain"] | None = None

    def check(self) -> None:
        if self.side == "longer" and self.keep_ratio:
            self.refuse("keep_ratio", "must be None for the longer side")
        if self.side == "longer" and not isinstance(self.size, int):
            self.refuse("size", "must be one number for the longer side")


class CenterCrop(BaseOp, frozen=True, tag="center_crop"):
    """Crop the centre to `size`, a square or (height, width). Pad smaller images with `fill`."""

    size: Size
    fill: Colour = 0


class CentralAspect(BaseOp, frozen=True, tag="central_aspect"):
    """Keep the largest central part whose sides are in the proportion `aspect`, (height, width)."""

    aspect: tuple[Side, Side]


class CentralFraction(BaseOp, frozen=True, tag="central_fraction"):
    """Keep the central `fraction` of each side, as `tf.image.central_crop` does."""

    fraction: Fraction


class RandomResizedCrop(BaseOp, frozen=True, tag="random_resized_crop"):
    """Crop a random rectangle and resize it to `size`, a square or (height, width).

    `scale` bounds the crop's share of the image's area, and `ratio` its width divided by height.
    A "random" `interpolation` is bilinear for half of the images, and bicubic for the others.
    """

    size: Size
    scale: tuple[Probability, Fraction] = (0.08, 1.0)
    ratio: tuple[PositiveFloat, PositiveFloat] = (3 / 4, 4 / 3)
    interpolation: CropInterpolation = "bilinear"

    def check(self) -> None:
        self.check_range("scale")
        self.check_range("ratio")


class RandomHorizontalFlip(BaseOp, frozen=True, tag="random_horizontal_flip"):
    """Mirror left to right with probability `p`."""

    p: Probability = 0.5


class RandomVerticalFlip(BaseOp, frozen=True, tag="random_vertical_flip"):
    """Mirror top to bottom with probability `p`."""

    p: Probability = 0.5


class RandomCrop(BaseOp, frozen=True, tag="random_crop"):
    """Pad, then crop `size`, a square or (height, width), at a random position.

    `padding` is one number, (left and right, top and bottom) or (left, top, right, bottom). `fill`
    is the pixel value of "constant" padding. An image that is still too small is padded further if
    `pad_if_needed` is set, and is otherwise a bad sample.
    """

    size: Size
    padding: Margin | tuple[Margin, ...] = 0
    pad_if_needed: bool = False
    fill: Colour = 0
    padding_mode: PaddingMode = "constant"

    def check(self) -> None:
        if isinstance(self.padding, tuple) and len(self.padding) not in (1, 2, 4):
            self.refuse("padding", "must be 1, 2 or 4 numbers")


class RandomResize(BaseOp, frozen=True, tag="random_resize"):
    """Resize the shorter side to a random length from `min_size` to `max_size` (exclusive)."""

    min_size: Side
    max_size: Side
    interpolation: Interpolation = "bilinear"

    def check(self) -> None:
        if self.max_size <= self.min_size:
            self.refuse("max_size", f"must be above min_size ({self.min_size})")


class Letterbox(BaseOp, frozen=True, tag="letterbox"):
    """Resize to fit within `size`, keeping the aspect ratio. Pad with the pixel value `fill`."""

    size: Size
    interpolation: Interpolation = "bilinear"
    fill: Colour = 0
    align: Literal["center", "top_left"] = "center"
