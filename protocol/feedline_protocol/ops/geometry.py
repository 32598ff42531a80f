"""Ops that move an image's pixels."""

from typing import Annotated

import msgspec

from feedline_protocol.ops.base import BaseOp, Interpolation, Size
from feedline_protocol.spec import PositiveFloat, Probability

Fraction = Annotated[float, msgspec.Meta(gt=0, le=1)]


class Resize(BaseOp, frozen=True, tag="resize"):
    """Resize to (height, width) or, given one number, so that the shorter side has that length."""

    size: Size
    interpolation: Interpolation = "bilinear"


class CenterCrop(BaseOp, frozen=True, tag="center_crop"):
    """Keep the centre. A smaller image is padded with black."""

    size: Size


class CentralFraction(BaseOp, frozen=True, tag="central_fraction"):
    """Keep the central `fraction` of each side, as `tf.image.central_crop` does."""

    fraction: Fraction


class RandomResizedCrop(BaseOp, frozen=True, tag="random_resized_crop"):
    """Crop a random share of the area at a random width-to-height ratio, and resize it."""

    size: Size
    scale: tuple[Probability, Fraction] = (0.08, 1.0)
    ratio: tuple[PositiveFloat, PositiveFloat] = (3 / 4, 4 / 3)
    interpolation: Interpolation = "bilinear"

    def check(self) -> None:
        self.check_range("scale")
        self.check_range("ratio")


class RandomHorizontalFlip(BaseOp, frozen=True, tag="random_horizontal_flip"):
    """Mirror left to right with probability `p`."""

    p: Probability = 0.5
