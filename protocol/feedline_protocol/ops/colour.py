"""Ops that change an image's colours and leave its pixels where they are."""

from typing import Annotated, Literal

import msgspec

from feedline_protocol.ops.base import BaseOp
from feedline_protocol.spec import PositiveFloat, Probability

Adjustment = Literal["brightness", "contrast", "saturation", "hue"]
ADJUSTMENTS: tuple[Adjustment, ...] = ("brightness", "contrast", "saturation", "hue")
Spread = float | Annotated[tuple[float, ...], msgspec.Meta(min_length=2, max_length=2)]
"""How far to stray either way from no change, or (low, high)."""

_LARGEST_FACTOR = 255


class ColorJitter(BaseOp, frozen=True, tag="color_jitter"):
    """Change brightness, contrast, saturation and hue by random amounts, in a random order.

    The first three are factors around 1. Hue is a share of a full turn, around 0.
    """

    brightness: Spread = 0.0
    contrast: Spread = 0.0
    saturation: Spread = 0.0
    hue: Spread = 0.0

    def check(self) -> None:
        for name in ADJUSTMENTS:
            if isinstance(value := getattr(self, name), tuple):
                self.check_range(name)
            elif value < 0:
                self.refuse(name, "must be at least 0, or (low, high)")
            low, high = self.bounds(name)
            if name == "hue" and (low < -0.5 or high > 0.5):
                self.refuse(name, "must stay within half a turn, from -0.5 to 0.5")
            if name != "hue" and (low < 0 or high > _LARGEST_FACTOR):
                self.refuse(name, f"must give factors from 0 to {_LARGEST_FACTOR}")

    def bounds(self, name: Adjustment) -> tuple[float, float]:
        value: Spread = getattr(self, name)
        if isinstance(value, tuple):
            return value[0], value[1]
        return (-value, value) if name == "hue" else (max(0.0, 1 - value), 1 + value)


class RandomGrayscale(BaseOp, frozen=True, tag="random_grayscale"):
    """Turn grey with probability `p`. The number of channels stays."""

    p: Probability = 0.1


class GaussianBlur(BaseOp, frozen=True, tag="gaussian_blur"):
    """Blur over a square of `kernel_size`, with a `sigma` that is fixed or drawn from a range."""

    kernel_size: Annotated[int, msgspec.Meta(ge=1, le=255)]
    sigma: (
        PositiveFloat
        | Annotated[tuple[PositiveFloat, ...], msgspec.Meta(min_length=2, max_length=2)]
    ) = (0.1, 2.0)

    def check(self) -> None:
        if self.kernel_size % 2 == 0:
            self.refuse("kernel_size", "must be odd")
        if isinstance(self.sigma, tuple):
            self.check_range("sigma")


class RandomSolarize(BaseOp, frozen=True, tag="random_solarize"):
    """With probability `p`, invert every level at or above `threshold`."""

    threshold: Annotated[float, msgspec.Meta(ge=0, le=255)] = 128.0
    p: Probability = 0.5

    def check(self) -> None:
        if 0 < self.threshold < 1:
            self.refuse("threshold", "must be a level from 0 to 255, not a fraction of 1")
